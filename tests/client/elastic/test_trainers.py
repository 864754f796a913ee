"""Hugging Face's and Lightning's trainers train at the rank that a worker has, or raise."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from meshkeeper import MeshkeeperError
from tests.client.elastic.kit import SPARE
from tests.client.kit import join, refusal

SAMPLES = [{"x": torch.tensor([float(number)])} for number in range(8)]


def hugging_face(folder, seen):
    """Returns what trains for an epoch, and then gives the trainer's rank and the weight."""
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x):
            seen.extend(x.flatten().tolist())
            return {"loss": super().forward(x).square().mean()}

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model := Model(1, 1), arguments, train_dataset=SAMPLES)

    def train():
        trainer.train()
        return trainer.args.process_index, model.weight.item()

    return train


def lightning(folder, seen):
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch, index):
            seen.extend(batch["x"].flatten().tolist())
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True)

    def train():
        trainer.fit(model := Model(), torch.utils.data.DataLoader(SAMPLES, batch_size=2))
        return trainer.global_rank, model.layer.weight.item()

    return train


@pytest.mark.slow
@pytest.mark.parametrize("make", [hugging_face, lightning])
def test_a_spare_trains_at_its_rank_unless_its_trainer_was_made_without_one(server, ranks, make):
    def run(me):
        with join() as client:
            made_too_early = make(me.folder, []) if me.launch == 1 else None
            for attempt in client.attempts():
                with attempt:
                    if (me.launch, me.rank) == (0, 1):
                        me.die()
                    if made_too_early:
                        assert "as rank 0 of" in refusal(MeshkeeperError, made_too_early)
                    train = make(me.folder, seen := [])
                    attempt.commit()
                    rank, weight = train()
                    assert rank == dist.get_rank()
        return rank, weight, seen

    first = ranks.start(run, 2)
    spare = ranks.start(run, 1, env={**SPARE, "LOCAL_RANK": None})
    (survivors, _), (spares,) = first.results([1]), spare.results()
    assert (survivors[0], spares[0]) == (0, 1)
    assert survivors[1] == spares[1]
    assert sorted(survivors[2] + spares[2]) == list(range(8))
