"""The script of benchmarks/launch.py: Hugging Face's Trainer, with nothing of Meshkeeper.

Its callback logs each step, and waits before a step that the benchmark has not allowed yet.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

folder, rank = Path(sys.argv[1]), os.environ["RANK"]


class Steps(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step >= int((folder / "allowed").read_text()):
            (folder / f"waiting-{rank}-{os.getpid()}-{state.global_step}").touch()
        while state.global_step >= int((folder / "allowed").read_text()):
            time.sleep(0.02)
        if rank == "1" and (folder / "hang").exists():
            (folder / "hang").unlink()
            time.sleep(3600)
        self.began = time.monotonic()

    def on_step_end(self, args, state, control, **_):
        step = {"pid": os.getpid(), "began": self.began, "ended": time.monotonic()}
        with (folder / f"rank-{rank}").open("a") as steps:
            steps.write(json.dumps(step) + "\n")


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_positions=64, n_embd=128, n_layer=2, n_head=4))
data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (4096, 64))]
arguments = TrainingArguments(
    output_dir=str(folder / "run"),
    per_device_train_batch_size=4,
    num_train_epochs=100,
    save_steps=int(sys.argv[2]),
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Steps()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
