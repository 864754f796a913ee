"""How soon a hang is named, and what watching adds to a training step.

Two launches differ by more than the cost in question. So the same ranks take turns at training
with the sampling thread and the notes of transfers, and without.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from meshkeeper import MeshClient
from meshkeeper._runtime import process
from meshkeeper._runtime.watching import Watching
from tests.client.watching.jobs import await_verdict
from tests.support.ranks import Rank, Ranks
from tests.support.servers import Server

from .results import Figure, Row, interleaved

_LAYERS, _WIDTH, _BATCH = 4, 512, 128
_STEPS = 100
"""In a turn, which has to be long enough for many samples and a report."""
_MOST_HANGS = 3
_PATCHED = [(dist.Work, "wait"), (dist.ProcessGroup, "send"), (dist.ProcessGroup, "recv")]


def measure(folder: Path, repeats: int) -> Iterator[Row]:
    with (
        Server(folder / "server") as server,
        Ranks(folder / "ranks", {"MESHKEEPER_ADDRESS": server.address}) as ranks,
    ):
        hangs = min(repeats, _MOST_HANGS)
        launch = ranks.start(functools.partial(_hang, hangs=hangs), 4)
        delays = []
        for number in range(hangs):
            ranks.wait_for(f"hang {number}")
            began = time.monotonic()
            await_verdict(server, "stalled", [3])
            delays.append(time.monotonic() - began)
            ranks.signal(f"named {number}")
            await_verdict(server, "healthy")
            ranks.signal(f"moved {number}")
        launch.results()
        train = functools.partial(_train, repeats=repeats)
        seconds, sampling = ranks.start(train, 2).results(timeout=1800)[0]
    yield Row("From a hang to its verdict", Figure(delays, "s"), limit=10.0)
    plain = Figure(seconds[False], "s")
    yield Row("A watched step", Figure(seconds[True], "s"), "unwatched", plain, 1.01)
    # A step's noise can hide a cost this small, so the thread's own time is shown too.
    yield Row(
        "The sampling thread's CPU time in it", Figure(sampling, "s"), "the step", plain, 0.01
    )


def _hang(me: Rank, hangs: int) -> None:
    mesh = MeshClient(job="job", device="cpu").get_mesh("job", (2, 2), ("dp", "tp"))
    for number in range(hangs):
        for step in range(1100):  # Enough to fill the recorder, which makes it dearest to read.
            if (me.rank, step) == (3, 1090):
                me.signal(f"hang {number}")
                me.wait_for(f"named {number}")
            for group in mesh.get_all_groups():
                dist.all_reduce(torch.ones(1), group=group)
        me.wait_for(f"moved {number}")


def _train(me: Rank, repeats: int) -> tuple[dict[bool, list[float]], list[float]]:
    dist.init_process_group("gloo")
    stock = [vars(owner)[name] for owner, name in _PATCHED]
    MeshClient(job="steps", device="cpu")
    model = DistributedDataParallel(
        nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))), bucket_cap_mb=1
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(_BATCH, _WIDTH)

    def turn() -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(_STEPS):
            (dist.recv if me.rank else dist.send)(batch, 1 - me.rank)
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - began) / _STEPS

    turn()
    seconds, sampling = defaultdict(list), []
    for watched in interleaved((True, False), repeats):
        before = _sampling_seconds()
        with nullcontext() if watched else _unwatched(stock):
            seconds[watched].append(turn())
        if watched:
            sampling.append((_sampling_seconds() - before) / _STEPS)
    return seconds, sampling


def _sampling_seconds() -> float:
    (ident,) = (
        t.ident for t in threading.enumerate() if t.name == "meshkeeper-monitor" and t.ident
    )
    return time.clock_gettime(time.pthread_getcpuclockid(ident))


@contextmanager
def _unwatched(stock: list[object]) -> Iterator[None]:
    membership = process.current().membership
    assert membership
    patched = [vars(owner)[name] for owner, name in _PATCHED]
    membership.watching.stop()
    for (owner, name), method in zip(_PATCHED, stock, strict=True):
        setattr(owner, name, method)
    yield
    for (owner, name), method in zip(_PATCHED, patched, strict=True):
        setattr(owner, name, method)
    membership.watching = Watching(membership.driver)
