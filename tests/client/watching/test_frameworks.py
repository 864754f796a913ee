"""Unchanged Trainer and Lightning scripts get no false verdict, and a hang is named by its line."""

import pytest

from tests.client.watching.jobs import QUICK_THROUGHOUT, await_culprit, await_diagnosis, kinds

SERVER_FLAGS = QUICK_THROUGHOUT

# Each pause is longer than the coordinator's patience. It may be called a stall, as it is one.
COMMON = """
import torch

def is_rank(rank):
    return int(os.environ.get("LOCAL_RANK", 0)) == rank

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        tokens = torch.arange(index, index + 8) % 32
        return {"input_ids": tokens, "labels": tokens}

def on_step(step):
    time.sleep(0.1)
    hang("step", is_rank(1) and step == 20)

def on_save():
    time.sleep(1.5 * is_rank(0))

hang("slow start", is_rank(1))
"""

TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

class Pauses(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        on_step(state.global_step)

    def on_save(self, args, state, control, **_):
        on_save()

config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
arguments = TrainingArguments(
    "saved", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, report_to=[],
    per_device_train_batch_size=1, eval_strategy="epoch", save_strategy="epoch",
    dataloader_num_workers=2, disable_tqdm=True,
)
model, data = GPT2LMHeadModel(config), Samples()
Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Pauses()]).train()
"""

LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Dropout())

    def training_step(self, batch):
        on_step(self.global_step)
        return self.layers(batch["input_ids"]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.layers(batch["input_ids"]).mean(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        on_save()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False
)
trainer.fit(Model(), *(torch.utils.data.DataLoader(Samples(), num_workers=2) for _ in range(2)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        pytest.param(TRAINER, 2, id="trainer"),
        pytest.param(LIGHTNING, 0, id="lightning", marks=pytest.mark.long),
    ],
)
def test_an_unchanged_script(server, script, source, ranks):
    """Lightning is given one process, and starts the other rank itself."""
    script.start(COMMON + source, ranks=ranks)
    for place in ("slow start", "step"):
        await_culprit(server, 1, script.line(f'hang("{place}"'))
        script.mend(place)
    assert not any(script.exit_codes())
    await_diagnosis(server, lambda found: found.ended_at)
    timeline = kinds(server)
    assert not {"mismatch", "lost", "slow", "failed"} & set(timeline)
    assert (timeline.count("started"), timeline[-1]) == (1, "finished")
    assert "meshkeeper: warning" not in script.output()
