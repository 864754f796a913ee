"""Plain PyTorch that resumes from its own checkpoint, which is all that `meshkeeper launch` needs.

meshkeeper launch --nproc-per-node 2 examples/resume.py checkpoint.pt
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="a file that every node can read and write")
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
truth = torch.randn(8, 8, device=device)
model = DistributedDataParallel(nn.Linear(8, 8, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)

done = 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks start after step {done}")

for step in range(done + 1, args.steps + 1):
    # The data depends only on the step and the rank, so a restart sees the same batches.
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 8, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs @ truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.1)  # In place of a real model's work, so that there is time to kill a node.
    if step % 10 == 0 and dist.get_rank() == 0:
        # A rename replaces the file whole, so a kill never leaves half a checkpoint.
        partial = args.checkpoint.with_suffix(".partial")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, partial)
        partial.replace(args.checkpoint)
        print(f"step {step}: loss {loss.item():.6f}")

dist.destroy_process_group()
