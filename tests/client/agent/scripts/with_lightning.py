"""Lightning with DDP. It restores neither loaders nor generators, so a step's number seeds both."""

import os

import lightning
import steering
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_start(self):
        steering.note_start(self.global_step)

    def training_step(self, *_):
        torch.manual_seed(100 * self.global_step + self.global_rank)
        return self.layers(torch.rand(2, 8)).square().mean()

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = not steering.goes_on(self.global_step)


torch.manual_seed(0)
model, saved = Model(), sorted(steering.folder.glob("run/*.ckpt"))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=ModelCheckpoint(
        steering.folder / "run", "{step:06}", every_n_train_steps=2, save_top_k=-1
    ),
)
loader = torch.utils.data.DataLoader(range(100_000))
trainer.fit(model, loader, ckpt_path=saved[-1] if saved else None)
steering.save_result(trainer.global_step, model.state_dict())
