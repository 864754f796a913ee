"""FSDP2 with distributed checkpoints, dropout, and a loader that has a worker process."""

import steering
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 8))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
latest = steering.folder / "latest"


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if step := int(latest.read_text()) if latest.exists() else 0:
    dcp.load(loaded := state(), checkpoint_id=steering.folder / f"run/{step}")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
steering.note_start(step)
for step in torch.utils.data.DataLoader(range(step + 1, 100_000), None, num_workers=1):  # noqa: B020
    torch.manual_seed(100 * step + dist.get_rank())
    model(torch.rand(2, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        dcp.save(state(), checkpoint_id=steering.folder / f"run/{step}")
        if dist.get_rank() == 0:
            steering.replace(latest.name, step)
    if not steering.goes_on(step):
        break
steering.save_result(step, {name: p.full_tensor() for name, p in model.state_dict().items()})
# Stock torch aborts if Gloo's thread lets go of the last gather's tensors while Python exits.
dist.barrier()
dist.destroy_process_group()
