"""A plain script that knows nothing of Meshkeeper, and resumes from its own checkpoint.

Usage: train.py FOLDER. It trains until FOLDER/steps exists, and then up to the step that is in it.
A test plants a fault by writing FOLDER/fault-RANK, which that rank carries out once.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
step, weight = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(4))
dist.barrier()
with (folder / "starts").open("a") as starts:
    print(json.dumps({"pid": os.getpid(), "step": step, **os.environ}), file=starts)


def misbehave(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "hang":
        time.sleep(3600)
    else:
        raise ValueError("a bad batch")


while True:
    if (planted := folder / f"fault-{rank}").exists():
        fault = planted.read_text()
        if fault != "always raise":
            planted.unlink()
        misbehave(fault)
    last = torch.tensor(int((folder / "steps").read_text()) if (folder / "steps").exists() else -1)
    dist.all_reduce(last, dist.ReduceOp.MIN)
    if 0 <= last <= step:
        break
    gradient = torch.rand(4, generator=torch.Generator().manual_seed(100 * step + rank))
    dist.all_reduce(gradient)
    step, weight = step + 1, 0.9 * weight + gradient
    if rank == 0:
        torch.save((step, weight), folder / "saving")
        (folder / "saving").replace(checkpoint)
    time.sleep(0.05)
dist.destroy_process_group()
