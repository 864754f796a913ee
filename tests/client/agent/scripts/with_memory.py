"""The sums of train.py, with a checkpoint in memory after every fifth step."""

import time

import fsspec
import steering
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

files, run = fsspec.url_to_fs(f"meshkeeper://{steering.folder}/run")


def saved_steps():
    return sorted(int(path.split("/")[-2]) for path in files.glob(f"{run}/*/.metadata"))


dist.init_process_group("gloo")
rank, step, state = dist.get_rank(), max(saved_steps(), default=0), {"weight": torch.zeros(4)}
if step:
    dcp.load(state, checkpoint_id=f"meshkeeper://{run}/{step}")
dist.barrier()
steering.note_start(step)
while steering.goes_on(step):
    gradient = torch.rand(4, generator=torch.Generator().manual_seed(100 * step + rank))
    dist.all_reduce(gradient)
    step, state["weight"] = step + 1, 0.9 * state["weight"] + gradient
    if step % 5 == 0:
        dcp.save(state, checkpoint_id=f"meshkeeper://{run}/{step}")
        for old in saved_steps()[:-2] if rank == 0 else ():
            files.rm(f"{run}/{old}", recursive=True)
    if rank == 0:
        with (steering.folder / "history").open("a") as history:
            print(step, time.time(), state["weight"].sum().item(), file=history)
    time.sleep(0.15)
steering.save_result(step, state["weight"])
dist.destroy_process_group()
