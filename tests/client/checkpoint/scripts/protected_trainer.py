"""Hugging Face's Trainer, of which rank 1 is killed once, before its last file of step 6.

A second argument turns on FSDP2, with that type of state dict.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import DistributedType
from transformers import Trainer, TrainerCallback, TrainingArguments

from meshkeeper.integrations.transformers import protect

folder, *fsdp = Path(sys.argv[1]), *sys.argv[2:]


class Model(torch.nn.Sequential):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Log(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        weight = model[0].weight.full_tensor() if fsdp else model[0].weight
        if state.is_world_process_zero:
            with (folder / "log").open("a") as file:
                print(json.dumps([state.global_step, weight.tolist()]), file=file)


class KilledTrainer(Trainer):
    def _save_rng_state(self, output_dir):
        is_first_start = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_start and (self.state.global_step, self.args.process_index) == (6, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_rng_state(output_dir)


torch.manual_seed(0)
arguments = TrainingArguments(
    output_dir=str(folder / "run"),
    per_device_train_batch_size=2,
    max_steps=10,
    save_steps=2,
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to=[],
    fsdp=bool(fsdp),
    fsdp_config={"version": 2, "state_dict_type": fsdp[0]} if fsdp else None,
)
if fsdp:  # accelerate shards only where it believes that there are GPUs.
    arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
model = Model(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3))
data = [{"x": row} for row in torch.rand(100, 4)]
protect(KilledTrainer(model, arguments, train_dataset=data, callbacks=[Log()])).train()
assert (folder / "run/checkpoint-10/rng_state_1.pth").exists()
torch.distributed.destroy_process_group()
