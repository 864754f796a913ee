"""The GPU memory and the time that NCCL groups take, with and without reuse."""

from __future__ import annotations

import functools
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper import MeshClient
from meshkeeper.cli.demo.plan import PARTS, WORLD_SIZE
from tests.client.kit import device, init_world
from tests.nccl import devices, log
from tests.support.ranks import Rank, Ranks, start_forkserver
from tests.support.servers import Server

from .results import Figure, Row, interleaved

_BUCKET_ELEMENTS = 1 << 16
_FIGURES = (("GPU memory", "MiB"), ("Communicators", ""), ("Set-up time", "s"))


def measure(folder: Path, repeats: int) -> list[Row]:
    start_forkserver(devices.at_start_up())
    rows = []
    with Server(folder / "server") as server:
        env = {**devices.environment(folder / "nccl"), "MESHKEEPER_ADDRESS": server.address}
        where = " that share one GPU, over sockets" if devices.share_one_gpu() else ""
        with Ranks(folder / "ranks", env) as ranks:
            for world in ("lazy", "eager"):
                results: dict[bool, list[tuple[float, ...]]] = {True: [], False: []}
                for reuse in interleaved((True, False), repeats):
                    run = functools.partial(_rank, eager=world == "eager", reuse=reuse)
                    results[reuse].append(tuple(map(max, *ranks.run(run, WORLD_SIZE))))
                what = f"the demo's {len(PARTS)} meshes, {world} world of {WORLD_SIZE} ranks{where}"
                for at, (figure, unit) in enumerate(_FIGURES):
                    ours, stock = (
                        Figure([result[at] for result in results[reuse]], unit)
                        for reuse in (True, False)
                    )
                    rows.append(Row(f"{figure} of a rank for {what}", ours, "`DeviceMesh`", stock))
    return rows


def _rank(me: Rank, eager: bool, reuse: bool) -> tuple[float, int, float]:
    """What the meshes add to a default group that is already in use."""
    init_world(eager)
    client = MeshClient(job=f"memory-{me.launch}") if reuse else None
    bucket = torch.zeros(_BUCKET_ELEMENTS).to(device())
    dist.all_reduce(bucket)
    memory, communicators = _settled_use(me), len(log.made())
    started = time.perf_counter()
    for part in PARTS:
        if client:
            name = f"memory-{me.launch}/{part.name}"
            mesh = client.get_mesh(name, mesh=part.ranks, mesh_dim_names=part.dim_names)
        else:
            mesh = DeviceMesh("cuda", torch.tensor(part.ranks), mesh_dim_names=part.dim_names)
        for group in mesh.get_all_groups():
            dist.all_reduce(bucket, group=group)  # NCCL allocates at the first operation.
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    sharers = me.world_size if devices.share_one_gpu() else 1
    return (_settled_use(me) - memory) / sharers / 2**20, len(log.made()) - communicators, seconds


def _settled_use(me: Rank) -> int:
    """The whole device's, read while no rank is doing anything."""
    torch.cuda.synchronize()
    me.sync()
    free, total = torch.cuda.mem_get_info()
    me.sync()
    return total - free
