"""What the guard on merged groups adds to a training step under `--share`.

Two launches differ by more than the cost in question. So the same ranks take turns with the guard
and without, which means without the dispatcher's kernels that call it, too.
"""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshkeeper
from meshkeeper._torch import handles
from meshkeeper._torch.patches import operations
from tests.support.ranks import Rank, Ranks
from tests.support.servers import Server

from .processes import BenchmarkError
from .results import Figure, Row, interleaved

_WORLD_SIZE = 2
_LAYERS, _WIDTH, _BATCH = 4, 512, 256
_STARTS = 20


def measure(folder: Path, repeats: int) -> Iterator[Row]:
    with (
        Server(folder / "server") as server,
        Ranks(folder / "ranks", {"MESHKEEPER_ADDRESS": server.address}) as ranks,
    ):
        run = functools.partial(_rank, repeats=repeats)
        seconds, counts = ranks.start(run, _WORLD_SIZE).results(timeout=900)[0]

    def figures(work: str) -> tuple[Figure, Figure]:
        return Figure(seconds[work, True], "s"), Figure(seconds[work, False], "s")

    guarded, plain = figures("start")
    yield Row("CPU time to start a collective", guarded, "no guard", plain)
    yield Row(
        "A small sum after a change of handle",
        Figure(seconds["change", True], "s"),
        "no guard",
        Figure(seconds["change", False], "s"),
    )
    added = [ours - theirs for ours, theirs in zip(guarded.samples, plain.samples, strict=True)]
    for name, count in counts.items():
        guarded, plain = figures(name)
        yield Row(f"A guarded step of {name}", guarded, "no guard", plain, 1.01)
        # A step's noise can hide a cost this small, so it is also added up from its parts.
        share = Figure([count * each for each in added], "s")
        yield Row(f"The guard's part in its {count} collectives", share, "the step", plain, 0.01)


def _rank(me: Rank, repeats: int) -> tuple[dict[tuple[str, bool], list[float]], dict[str, int]]:
    meshkeeper.share("bench")
    dist.init_process_group("gloo")
    # Without a backend of its own, the mesh would take the default group, and ask for none.
    mesh = init_device_mesh("cpu", (_WORLD_SIZE,), backend_override={0: "gloo"})
    group = mesh.get_group()
    if group is dist.group.WORLD or handles.shared_group(group) is not dist.group.WORLD:
        raise BenchmarkError("the group is not merged and guarded")
    sharded = _model()
    for module in (*sharded[::2], sharded):
        fully_shard(module, mesh=mesh)
    steps = {
        "DDP": _step(DistributedDataParallel(_model(), process_group=group, bucket_cap_mb=1)),
        "FSDP2": _step(sharded),
    }
    counts = {name: _count_operations(group, step) for name, step in steps.items()}
    probes = {"start": _start_collectives, "change": functools.partial(_change_handles, group)}
    seconds = defaultdict(list)
    for guarded in interleaved((True, False), repeats):
        with nullcontext() if guarded else _unguarded():
            for name, work in (steps | probes).items():
                # On the handle that the work goes on with, so that the work has no change.
                dist.barrier(group if name in steps else None)
                seconds[name, guarded].append(work())
    dist.barrier()
    return seconds, counts


def _model() -> nn.Sequential:
    pairs = ((nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(_LAYERS))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def _step(model: nn.Module) -> Callable[[], float]:
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(_BATCH, _WIDTH)

    def step() -> float:
        started = time.perf_counter()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    return step


def _count_operations(group: dist.ProcessGroup, step: Callable[[], float]) -> int:
    for _ in range(3):  # DDP settles its buckets in the first steps.
        step()
    heard: list[operations.IssuedOperation] = []
    operations.listen(group, heard.append)
    step()
    operations.forget(group, heard.append)
    return len(heard)


def _start_collectives() -> float:
    tensor, spent = torch.zeros(1), 0.0
    for _ in range(_STARTS):
        started = time.thread_time()
        work = dist.all_reduce(tensor, async_op=True)
        spent += time.thread_time() - started
        work.wait()
    return spent / _STARTS


def _change_handles(group: dist.ProcessGroup) -> float:
    tensor, started = torch.zeros(1), time.perf_counter()
    for handle in (group, None) * (_STARTS // 2):
        dist.all_reduce(tensor, group=handle)
    return (time.perf_counter() - started) / _STARTS


@contextmanager
def _unguarded() -> Iterator[None]:
    operations._libraries.pop()._destroy()
    try:
        yield
    finally:
        operations._libraries.append(operations._register_kernels())
