"""torchtitan's own checkpoint manager over FSDP2. Rank 1 is killed once, in step 6.

Only the `folder` of its configuration knows of Meshkeeper.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

folder, mode = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
adam = AdamW.Config(pattern=".*", fused=False)
optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
schedulers = LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=10)
progress = {"step": torch.tensor(0)}
manager = CheckpointManager.Config(
    folder=f"meshkeeper://{folder}/run",
    interval=2,
    keep_latest_k=2,
    async_mode=mode,
    last_save_model_only=False,
).build(
    model_parts=[model],
    optimizers=optimizers,
    lr_schedulers=schedulers,
    ema=None,
    extra_states={"progress": progress},
    sd_adapter=None,
)
manager.load()
for step in range(int(progress["step"]) + 1, 11):
    if step == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        manager.maybe_wait_for_saving()
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    torch.manual_seed(100 * step + dist.get_rank())
    model(torch.rand(2, 4)).square().mean().backward()
    optimizers.step()
    schedulers.step()
    optimizers.zero_grad()
    weight = model.weight.full_tensor()
    if dist.get_rank() == 0:
        with (folder / "log").open("a") as file:
            print(json.dumps([step, weight.tolist()]), file=file)
    progress["step"].fill_(step)
    manager.save(step, last_step=step == 10)
manager.close()
dist.barrier()
dist.destroy_process_group()
