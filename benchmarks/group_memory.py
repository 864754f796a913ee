"""The memory that a group takes each time that it is asked for, with and without reuse."""

from __future__ import annotations

import functools
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from meshkeeper import MeshClient
from tests.support.ranks import Rank, Ranks
from tests.support.servers import Server

from .results import Figure, Row, interleaved

_REQUESTS = 4


def measure(folder: Path, device: str, world_size: int, repeats: int) -> list[Row]:
    mebibytes: dict[bool, list[float]] = {True: [], False: []}
    with (
        Server(folder / "server") as server,
        Ranks(folder / "ranks", {"MESHKEEPER_ADDRESS": server.address}) as ranks,
    ):
        for turn, reuse in enumerate(interleaved((True, False), repeats)):
            run = functools.partial(_rank, job=f"memory-{turn}", kind=device, reuse=reuse)
            mebibytes[reuse].append(max(ranks.run(run, world_size)))
    backend = dist.Backend.default_device_backend_map[device]
    return [
        Row(
            f"Memory on {device} for one {backend} group of {world_size}, "
            f"asked for {_REQUESTS} times",
            Figure(mebibytes[True], "MiB"),
            "`new_group`",
            Figure(mebibytes[False], "MiB"),
        )
    ]


def _rank(me: Rank, job: str, kind: str, reuse: bool) -> float:
    device = torch.device(kind, me.rank) if kind == "cuda" else torch.device(kind)
    with MeshClient(job=job, device=device) as client:
        tensor = torch.ones(1 << 18, device=device)
        dist.all_reduce(tensor)
        before = _used(device)
        for _ in range(_REQUESTS):
            # Without a lane it would be the default group. NCCL allocates at the first operation.
            group = client.new_group(lane="memory") if reuse else dist.new_group()
            dist.all_reduce(tensor, group=group)
        grown = _used(device) - before
        me.sync()
    return grown / 2**20


def _used(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    torch.cuda.synchronize(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free
