"""Measures a framework's set-up on one rank. It knows nothing of Meshkeeper."""

import json
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard


def measure(set_up, train=None):
    """`set_up()` returns the framework's groups by role, and `train()` a list of losses."""
    process = psutil.Process()
    threads_at_start = process.num_threads()
    # Imports take seconds and end unevenly. That wait is no part of the set-up.
    store, rank, world_size = next(dist.rendezvous("env://"))
    if store.add("imported", 1) == world_size:
        store.set("all imported", "")
    store.wait(["all imported"])

    started = time.perf_counter()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    dist.barrier()
    initialised = time.perf_counter()
    groups = set_up()
    dist.barrier()
    finished = time.perf_counter()

    # Objects with one name have one backend, and so count as one group.
    named = {group.group_name: group for group in dist.distributed_c10d._world.pg_names}
    subgroups = [group for name, group in named.items() if name != dist.group.WORLD.group_name]
    findings = {
        "init_ms": (initialised - started) * 1000,
        "groups_ms": (finished - initialised) * 1000,
        "threads": process.num_threads() - threads_at_start,
        "built": len(subgroups),
        "built_fake": sum(dist.get_backend(group) == "fake" for group in subgroups),
        "names": {role: group.group_name for role, group in groups.items()},
        "results": {role: _exercise(group) for role, group in sorted(groups.items())},
        "losses": train() if train else [],
    }
    Path(sys.argv[1], f"probe-{rank}.json").write_text(json.dumps(findings))
    dist.barrier()
    dist.destroy_process_group()


def groups_of(meshes):
    return {
        f"{name}.{dim}": mesh.get_group(dim)
        for name, mesh in meshes.items()
        for dim in mesh.mesh_dim_names
    }


def train_sharded(mesh):
    """A few steps of a small model under FSDP2, with other data on each rank."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train_steps(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.Tensor.backward)


def train_steps(model, optimizer, backward):
    torch.manual_seed(dist.get_rank())
    inputs, targets = torch.randn(4, 16), torch.randn(4, 8)
    losses = []
    for _ in range(5):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _exercise(group):
    mine = torch.tensor([2.0 ** dist.get_rank()])
    total, first = mine.clone(), mine.clone()
    gathered = [torch.zeros(1) for _ in range(group.size())]
    dist.all_reduce(total, group=group)
    dist.broadcast(first, group=group, group_src=0)
    dist.all_gather(gathered, mine, group=group)
    return [group.rank(), total.item(), first.item(), [value.item() for value in gathered]]
