"""Saving and loading 512 MiB of one rank through `meshkeeper://`, beside torch alone.

Three nodes' memories run as processes on this machine. The first takes the saves and the second
their copies, and the third has no copy and so loads from a peer. Each save begins once the last has
reached storage. A stall is the time until the call returns.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import fsspec
import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from meshkeeper.checkpoint import MeshkeeperFileSystem
from tests.client.checkpoint.kills import NodeProcess

from .results import Figure, Row

_TENSORS, _TENSOR_BYTES = 32, 16 << 20
_SLOW_BYTES_PER_SECOND = 100e6
_WARM_UP = 3
_MANY_SAVES = 200


class _SlowFile(LocalFileOpener):
    def write(self, data):
        time.sleep(memoryview(data).nbytes / _SLOW_BYTES_PER_SECOND)
        return super().write(data)


class _SlowStorage(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def _open(self, path, mode="rb", block_size=None, **kwargs):
        return _SlowFile(self._strip_protocol(path), mode, fs=self, **kwargs)


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _broadcasts(rank: int, store: Path, count: int) -> list[float]:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    tensor, seconds = torch.empty(_TENSORS * _TENSOR_BYTES, dtype=torch.uint8).fill_(1), []
    for _ in range(count + 1):
        dist.barrier()
        seconds.append(_timed(lambda: dist.broadcast(tensor, 1)))
    dist.destroy_process_group()
    return seconds[1:]


def _mebibytes_of(node: NodeProcess) -> float:
    """Its own memory, and its buffers, which it doesn't map."""
    descriptors = Path(f"/proc/{node.process.pid}/fd").iterdir()
    buffers = (d for d in descriptors if d.exists() and "memfd" in os.path.realpath(d))
    own = psutil.Process(node.process.pid).memory_info().rss
    return (own + sum(buffer.stat().st_size for buffer in buffers)) / 2**20


def measure(folder: Path, repeats: int) -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(1)
    fsspec.register_implementation("slow", _SlowStorage)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        sender = multiprocessing.get_context("fork").Process(
            target=_broadcasts, args=(1, folder / "store", repeats)
        )
        sender.start()
        broadcast = Figure(_broadcasts(0, folder / "store", repeats), "s")
        sender.join()
        nodes = [NodeProcess(host, folder) for host in "abc"]
        for node in nodes:
            stack.callback(node.kill)
        stack.callback(os.environ.pop, "MESHKEEPER_MEMORY")
        agents = [node.tell("begin_round", "key", 1).answer() for node in nodes]
        nodes[0].tell("lead", 1, [node.own for node in nodes]).answer()
        os.environ["MESHKEEPER_MEMORY"] = agents[0]
        yield from _memory_over_many_saves(folder, nodes[0])
        state = {f"t{index}": torch.rand(_TENSOR_BYTES // 4) for index in range(_TENSORS)}
        yield from _saves(folder, state, repeats)
        os.environ["MESHKEEPER_MEMORY"] = agents[2]
        path, files = f"meshkeeper://{folder}/last", MeshkeeperFileSystem()
        loads = [_timed(lambda: dcp.load(state, checkpoint_id=path)) for _ in range(repeats)]
        yield Row("`dcp.load` from a peer", Figure(loads, "s"), "a Gloo broadcast", broadcast, 1.5)
        target = bytearray(b"1") * files.size(shard := f"{path}/__0_0.distcp")
        reads = [_timed(lambda: files.open(shard).readinto(target)) for _ in range(repeats)]
        yield Row("Its bytes alone, with checksums", Figure(reads, "s"), "the same", broadcast)


def _saves(folder: Path, state: dict[str, torch.Tensor], repeats: int) -> Iterator[Row]:
    def stall(save: Callable[..., object], path: str) -> float:
        began = time.perf_counter()
        outcome = save(state, checkpoint_id=path)
        seconds = time.perf_counter() - began
        if save is dcp.async_save:
            outcome.result()
        MeshkeeperFileSystem().flush()
        return seconds

    warm = [tensor.clone() for tensor in state.values()]
    pairs = list(zip(warm, state.values(), strict=True))
    seconds = [_timed(lambda: [to.copy_(source) for to, source in pairs]) for _ in range(repeats)]
    plain = "a copy into warm buffers", Figure(seconds, "s")
    places = (
        ("memory", f"meshkeeper://{folder}/last", repeats, 2),
        ("memory before storage of 100 MB/s", f"meshkeeper://slow://{folder}/behind", 1, None),
        ("the local disk", f"{folder}/plain", repeats, None),
        ("storage of 100 MB/s", f"slow://{folder}/slow", 1, None),
    )
    for _ in range(_WARM_UP):
        stall(dcp.async_save, places[0][1])
    for place, path, count, limit in places:
        for save in (dcp.save, dcp.async_save):
            ours = Figure([stall(save, path) for _ in range(count)], "s")
            yield Row(f"The stall of `dcp.{save.__name__}` to {place}", ours, *plain, limit)
    for name in ("plain", "slow", "behind"):
        shutil.rmtree(folder / name)


def _memory_over_many_saves(folder: Path, node: NodeProcess) -> Iterator[Row]:
    files, state, sizes = MeshkeeperFileSystem(), {"t": torch.rand(2 << 20)}, []
    for step in range(_MANY_SAVES):
        dcp.save(state, checkpoint_id=f"meshkeeper://{folder}/many/{step}")
        if step:
            files.rm(f"{folder}/many/{step - 1}", recursive=True)
        if step % 10 == 9:
            sizes.append(_mebibytes_of(node))
    late, early = Figure(sizes[-5:], "MiB"), Figure(sizes[2:7], "MiB")
    yield Row("A node's memory after 200 saves of 8 MiB", late, "after 50", early, 1.1)
