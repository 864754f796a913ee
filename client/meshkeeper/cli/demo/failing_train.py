"""The script of `demo --failures`: plain PyTorch that resumes, and fails twice on the way.

Its one argument is the group's timeout, in seconds. The demo runs a copy, as a user's script.
"""

from __future__ import annotations

import hashlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

KILL_STEP, HANG_STEP, LAST_STEP = 70, 90, 100
CHECKPOINT = Path("checkpoint.pt")


def say(text: str) -> None:
    print(f"train: {text}\n", end="", flush=True)


def is_time_for(fault: str, step: int, its_step: int) -> bool:
    """Rank 1 has each fault once. A file remembers that across restarts."""
    if (dist.get_rank(), step) != (1, its_step) or Path(fault).exists():
        return False
    Path(fault).touch()
    say(f"{fault} {step}")
    return True


def load_batch(step: int) -> torch.Tensor:
    time.sleep(0.1)
    if is_time_for("kill", step, KILL_STEP):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_time_for("hang", step, HANG_STEP):
        time.sleep(120)
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    return torch.randn(32, 16)


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    done = 0
    if CHECKPOINT.exists():
        done, weights = torch.load(CHECKPOINT)
        model.load_state_dict(weights)

    # Ranks finish their imports at different times, so only the steps get the short timeout.
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds=float(sys.argv[1])))
    replica = DistributedDataParallel(model, process_group=group)
    for step in range(done + 1, LAST_STEP + 1):
        batch = load_batch(step)
        optimizer.zero_grad()
        nn.functional.mse_loss(replica(batch), batch).backward()
        optimizer.step()
        if dist.get_rank() == 0:
            torch.save((step, model.state_dict()), "partial.pt")
            os.replace("partial.pt", CHECKPOINT)
            say(f"step {step}")
    if dist.get_rank() == 0:
        values = [parameter.tolist() for parameter in model.parameters()]
        say(f"weights {hashlib.sha256(repr(values).encode()).hexdigest()[:12]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
