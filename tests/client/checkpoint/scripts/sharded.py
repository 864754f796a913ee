"""A model with no replica, as FSDP2 or as a pipeline, that saves after every step.

`python sharded.py FOLDER KIND [STORAGE]` trains until FOLDER/stop exists. It logs a digest of
the whole state as it saves and loads.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

folder, kind = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
if kind == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
else:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    if world == 2:
        model[1 - rank] = torch.nn.Identity()
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters())


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "moments": moments["state"]}


def log(event, step):
    def whole(tensor):
        return (tensor.full_tensor() if kind == "fsdp" and tensor.dim() else tensor).tolist()

    own = {
        name: [
            whole(weight),
            {key: whole(value) for key, value in state()["moments"][name].items()},
        ]
        for name, weight in state()["model"].items()
    }
    dist.all_gather_object(parts := [None] * world, own)
    merged = json.dumps({k: v for part in parts for k, v in part.items()}, sort_keys=True)
    line = {"event": event, "step": step, "world": world}
    if rank == 0:
        with (folder / "log").open("a") as file:
            print(
                json.dumps(line | {"digest": hashlib.sha256(merged.encode()).hexdigest()}),
                file=file,
            )


files, run = fsspec.url_to_fs(f"meshkeeper://{sys.argv[3] if sys.argv[3:] else folder}/run")


def saved_steps():
    return sorted(
        int(path.split("-")[-1].split("/")[0]) for path in files.glob(f"{run}/*/.metadata")
    )


step = max(saved_steps(), default=0)
if step:
    weights, moments = get_state_dict(model, optimizer)
    dcp.load(
        {"model": weights, "moments": moments["state"]},
        checkpoint_id=f"meshkeeper://{run}/step-{step}",
    )
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    log("loaded", step)
stop = torch.zeros(1)
while not stop:
    step += 1
    torch.manual_seed(step)
    batch = torch.rand(4, 64)
    if kind == "fsdp":
        model(batch).square().mean().backward()
    else:
        schedule.step(*[batch][: rank == 0], target=batch if rank == world - 1 else None)
    optimizer.step()
    optimizer.zero_grad()
    log("saving", step)
    if kind == "fsdp":
        dcp.save(state(), checkpoint_id=f"meshkeeper://{run}/step-{step}")
    else:
        dcp.async_save(state(), checkpoint_id=f"meshkeeper://{run}/step-{step}").result()
    for old in saved_steps()[:-2] if rank == 0 else ():
        files.rm(f"{run}/step-{old}", recursive=True)
    time.sleep(0.2)
    stop[0] = os.path.exists(folder / "stop")
    dist.all_reduce(stop)
dist.destroy_process_group()
