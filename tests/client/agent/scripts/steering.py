"""How a test steers a script: through files in the folder that is the script's first argument.

A script trains until `steps` exists, and then up to the step that is in it. A test plants a fault
by writing `fault-RANK`, which that rank carries out once, or `slow-HOST`, which lasts.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])


def replace(name, text):
    (writing := folder / f"writing-{os.getpid()}").write_text(str(text))
    writing.replace(folder / name)


def note_start(step=0):
    with (folder / "starts").open("a") as starts:
        starts.write(json.dumps({"pid": os.getpid(), "step": step, **os.environ}) + "\n")


def misbehave(when="fault"):
    planted = folder / f"{when}-{os.environ['RANK']}"
    if not planted.exists():
        return
    if (fault := planted.read_text()) not in ("always raise", "pause"):
        planted.unlink()
    if fault == "pause":
        while planted.exists():
            time.sleep(0.05)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "hold the GIL":
        ctypes.PyDLL(None).sleep(3600)
    else:
        raise ValueError("a bad batch")


def goes_on(step):
    """Every rank calls it after each step."""
    import torch
    import torch.distributed as dist

    if dist.get_rank() == 0:
        replace("step", step)
    misbehave()
    if (folder / f"slow-{os.environ['MESHKEEPER_NODE_NAME']}").exists():
        time.sleep(0.2)
    has_end = (folder / "steps").exists()
    last = torch.tensor(int((folder / "steps").read_text()) if has_end else -1)
    dist.all_reduce(last, dist.ReduceOp.MIN)
    if not has_end:
        time.sleep(0.05)
    return not 0 <= last <= step


def save_result(step, weights):
    import torch

    if os.environ["RANK"] == "0":
        torch.save((step, weights), folder / "result.pt")


misbehave("fault-at-start")
