"""Lightning with DDP, FSDP2 or FSDP, of which rank 1 is killed once, in step 6."""

import json
import os
import signal
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from meshkeeper.integrations.lightning import protect

folder, kind = Path(sys.argv[1]), sys.argv[2]
is_sharded = kind == "sharded"


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses the CPU for its own class, and passes FSDP no device there."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def strategy():
    if kind == "FSDPStrategy":
        return FSDPOnCPU(state_dict_type="sharded")
    return ModelParallelStrategy(2, 1) if is_sharded else "ddp"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def configure_model(self):
        if is_sharded:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def training_step(self, *_):
        is_first_start = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_start and (self.global_step, self.global_rank) == (5, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.manual_seed(100 * self.global_step + self.global_rank)
        return self.layer(torch.rand(2, 4)).square().mean()

    def on_train_batch_end(self, *_):
        weight = self.layer.weight.full_tensor() if is_sharded else self.layer.weight
        if self.global_rank == 0:
            with (folder / "log").open("a") as file:
                print(json.dumps([self.global_step, weight.tolist()]), file=file)
        self.trainer.strategy.barrier()


torch.manual_seed(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy=strategy(),
    devices=2,
    max_steps=10,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    default_root_dir=folder,
    callbacks=ModelCheckpoint(filename="{step}", every_n_train_steps=2, save_last=True),
)
protect(trainer).fit(Model(), torch.utils.data.DataLoader(range(1000)))
assert (folder / "checkpoints/step=10.ckpt").exists()
