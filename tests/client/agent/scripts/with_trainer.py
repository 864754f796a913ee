"""Hugging Face's Trainer on a tiny GPT-2 with dropout."""

import steering
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

latest = steering.folder / "latest"


class Steering(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        steering.note_start(state.global_step)

    def on_step_end(self, args, state, control, **_):
        if not steering.goes_on(state.global_step):
            control.should_training_stop = True

    def on_save(self, args, state, control, **_):
        """The Trainer itself would also resume from a folder that is half written."""
        dist.barrier()
        if state.is_world_process_zero:
            steering.replace(latest.name, f"{args.output_dir}/checkpoint-{state.global_step}")


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (20_000, 8))]
arguments = TrainingArguments(
    output_dir=str(steering.folder / "run"),
    per_device_train_batch_size=2,
    save_steps=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to=[],
)
# Sums depend on the number of threads, which accelerate raises on a node with one worker.
torch.set_num_threads(1)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Steering()])
trainer.train(resume_from_checkpoint=latest.read_text() if latest.exists() else None)
steering.save_result(trainer.state.global_step, model.state_dict())
dist.destroy_process_group()
