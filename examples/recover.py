"""Trains on a 2-D mesh, and goes on when a worker dies. See docs/guides/elastic-jobs.md.

The layers are split over "tp" and the batches over "dp". Whichever workers die, and whenever, the
last loss is the same.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from meshkeeper import MeshClient, MeshkeeperError

JOB = os.environ.get("MESHKEEPER_JOB") or "recover-example"
MAX_RECOVERIES = 10


def main():
    args = parse_arguments()
    args.checkpoint.mkdir(parents=True, exist_ok=True)
    with MeshClient(job=JOB, device=args.device, group_timeout=120) as client:
        for recoveries in range(MAX_RECOVERIES + 1):
            try:
                train(client, args)
                return
            except (RuntimeError, MeshkeeperError) as error:
                if recoveries == MAX_RECOVERIES:
                    raise
                say(f"recovering after: {str(error)[:120]!r}")
            client.recover()


def train(client, args):
    """Everything from the set-up on. A survivor and a replacement run it alike."""
    mesh = client.get_mesh(JOB, mesh_shape=(-1, 2), mesh_dim_names=("dp", "tp"))
    dp, tp = mesh["dp"], mesh["tp"]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(args.device)
    parallelize_module(model, tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    done, loss = load(model, args.checkpoint)
    say(f"starting after step {done}")

    for step in range(done + 1, args.steps + 1):
        seed = step * dp.size() + dp.get_local_rank()
        inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(seed))
        inputs = inputs.to(args.device)
        local_loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(1, keepdim=True).sin())
        local_loss.backward()
        maybe_die(args, step)
        with torch.no_grad():
            for parameter in model.parameters():
                gradient = parameter.grad.to_local()
                dist.all_reduce(gradient, group=dp.get_group())
                parameter.to_local().sub_(gradient, alpha=0.05 / dp.size())
                parameter.grad = None
        total = local_loss.detach().clone()
        dist.all_reduce(total)
        loss = total.item() / dist.get_world_size()
        if step % 10 == 0 or step == args.steps:
            save(client, model, step, loss, args.checkpoint)

    # Nobody leaves while another rank may still need a recovery.
    client.check(all_ranks=True)
    if dist.get_rank() == 0:
        say(f"final loss {loss!r}")


def save(client, model, step, loss, folder):
    weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
    # On NCCL, an operation that was aborted has raised nothing, and left rubbish in the weights.
    client.check(all_ranks=True)
    if dist.get_rank() == 0:
        # The rename means that a death can't leave half a checkpoint.
        torch.save({"step": step, "loss": loss, "weights": weights}, folder / "partial.pt")
        (folder / "partial.pt").replace(folder / "latest.pt")


def load(model, folder):
    """Returns the checkpoint's step and loss."""
    if not (folder / "latest.pt").exists():
        return 0, float("nan")
    saved = torch.load(folder / "latest.pt", map_location="cpu")
    model.load_state_dict(
        {
            name: distribute_tensor(saved["weights"][name], value.device_mesh, value.placements)
            for name, value in model.state_dict().items()
        }
    )
    return saved["step"], saved["loss"]


def maybe_die(args, step):
    marker = args.checkpoint / "died"
    if (dist.get_rank(), step) == (args.kill_rank, args.kill_step) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def say(text):
    print(f"rank {dist.get_rank()} (pid {os.getpid()}): {text}\n", end="", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that all share")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kill-rank", type=int, help="kill this rank, once")
    parser.add_argument("--kill-step", type=int, default=25, help="in the middle of this step")
    return parser.parse_args()


if __name__ == "__main__":
    main()
