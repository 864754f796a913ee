"""What it costs to watch a huge healthy job, and how soon one stuck rank among them is named.

The ranks are simulated. They report and answer as a worker's sampler does, a node at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshkeeper_proto.limits import MAX_RECENT_OPERATIONS, MAX_SHARED_WORLD_SIZE
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import codec, wire
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.transport.dialing import Credentials, Dialer
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.support.servers import Server

from .crowd import CONNECTING, SERVICE
from .processes import BenchmarkError, Child, Pipe, allow_connections, cpu_seconds, peak_mebibytes
from .results import Figure, Row
from .scale import coordinator
from .script import GENERATION, JOB, MESH, Wiring

_PACES_MEASURED = 2
_GIVE_UP_SECONDS = 300
_STACK = ("train.py:84 in main", "data.py:31 in read_shard")
_ORDER = ("tp", "cp", "pp", "dp")
"""In which a step uses the mesh's dims."""


def measure(folder: Path, size: int, wiring: Wiring, repeats: int) -> list[Row]:
    allow_connections(wiring.connections(size))
    cores, verdicts, work, probes, pauses, peaks = zip(
        *(_run(folder, size, wiring) for _ in range(repeats)), strict=True
    )
    ranks, is_shared = f"{size:,} simulated ranks", size <= MAX_SHARED_WORLD_SIZE
    return [
        Row(f"Watching {ranks} that are healthy", Figure(cores, "cores")),
        Row(
            f"From one stuck rank among {ranks} to its verdict",
            Figure(verdicts, "s"),
            limit=10 if is_shared else None,
        ),
        Row("The coordinator's CPU until then", Figure(work, "s")),
        Row("Probes until every rank is told", Figure(probes, "probes")),
        Row("The slowest other call meanwhile", Figure(pauses, "s")),
        Row("The coordinator's peak memory", Figure(peaks, "MiB")),
    ]


def _run(folder: Path, size: int, wiring: Wiring) -> tuple[float, ...]:
    culprit = size // 3
    with (
        coordinator(folder, "SQLite") as server,
        Child(_simulate, server.address, size, wiring, culprit) as ranks,
    ):
        pid, window = server.process.pid, max(_PACES_MEASURED * _pace_seconds(size), 4)
        ranks.receive()
        before = cpu_seconds(pid)
        time.sleep(window)
        cores = (cpu_seconds(pid) - before) / window
        if (verdict := server.get("jobs")[0].verdict) != "healthy":
            raise BenchmarkError(f"the healthy job is {verdict}")
        with _timing_calls(server) as calls:
            stuck_at, before = time.monotonic(), cpu_seconds(pid)
            ranks.send(stuck_at)
            # Asking for the verdict over and over would cost the coordinator CPU time.
            while "has been" not in server.log.read_text():
                if time.monotonic() > stuck_at + _GIVE_UP_SECONDS:
                    raise BenchmarkError(f"no verdict within {_GIVE_UP_SECONDS} s")
                time.sleep(0.05)
            seconds, work = time.monotonic() - stuck_at, cpu_seconds(pid) - before
            probes = ranks.receive()
        first = next(line for line in server.log.read_text().splitlines() if "has been" in line)
        if f"wait for rank {culprit} " not in first:
            raise BenchmarkError(f"rank {culprit} is stuck, but the first verdict was: {first}")
        found = server.call("Diagnose", pb.NameRequest(name=JOB))
        named = [(c.rank, tuple(c.stack)) for c in found.culprits]
        blocked = len(codec.read_some_ranks(found.blocked))
        if (found.verdict, named, blocked) != ("stalled", [(culprit, _STACK)], size - 1):
            raise BenchmarkError(f"rank {culprit} is stuck, but the coordinator says:\n{found}")
        return cores, seconds, work, probes, max(calls), peak_mebibytes(pid)


@contextlib.contextmanager
def _timing_calls(server: Server) -> Iterator[list[float]]:
    """Of a call that takes no work, but waits for the event loop."""
    seconds: list[float] = []
    over = threading.Event()

    def repeat() -> None:
        with Dialer((server.address,), Credentials()).channel() as channel:
            list_meshes = CoordinatorStub(channel).ListMeshes
            list(list_meshes(pb.ListRequest(job=JOB)))
            while not over.wait(0.02):
                started = time.perf_counter()
                list(list_meshes(pb.ListRequest(job=JOB)))
                seconds.append(time.perf_counter() - started)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield seconds
    finally:
        over.set()
        thread.join()


def _pace_seconds(size: int) -> float:
    return max(2.0, size / 4000)


# ---- The simulated ranks


def _simulate(pipe: Pipe, address: str, size: int, wiring: Wiring, culprit: int) -> None:
    gc.disable()
    asyncio.run(_HangingJob(size, culprit).run(pipe, address, wiring))


class _HangingJob:
    """A step is one all_reduce along each dim. The culprit never starts it."""

    def __init__(self, size: int, culprit: int) -> None:
        self._size, self._culprit = size, culprit
        self._mesh = MESH.fit(size)
        self._patience = min(1 + size / 4000, 4.0)
        """How long a worker of a job this size waits before it reports."""
        self._generation = ""
        self._stuck_at = 0.0
        self._probes = 0
        self._untold = size - 1
        self._all_told = asyncio.Event()
        self._culprits_place = self._place(culprit)

    async def run(self, pipe: Pipe, address: str, wiring: Wiring) -> None:
        dialer = Dialer((address,), Credentials())
        channel = functools.cache(lambda number: dialer.aio_channel())
        connecting = asyncio.Semaphore(CONNECTING)
        step = wiring.ranks_per_stream
        nodes = [range(r, min(r + step, self._size)) for r in range(0, self._size, step)]
        # Encoding them takes longer than the coordinator may take to read them.
        reports = [self._reports(node) for node in nodes]
        paces = [self._paces(node) for node in nodes]

        async def join(number: int, node: range) -> _Stream:
            async with connecting:
                shared: Any = channel(number // wiring.streams_per_connection)
                call = shared.stream_stream(f"/{SERVICE}/Work")(wait_for_ready=True)
                await call.initial_metadata()
            await call.write(_batch({rank: self._hello(rank) for rank in node}))
            heard: list[pb.CoordinatorMessage] = []
            while len(heard) < len(node):
                heard += pb.CoordinatorBatch.FromString(await call.read()).messages
            self._generation = heard[0].joined.generation
            return _Stream(call)

        streams = await asyncio.gather(*(join(*numbered) for numbered in enumerate(nodes)))
        tasks = [asyncio.create_task(self._answer(stream)) for stream in streams]
        tasks += (
            asyncio.create_task(self._send_paces(stream, node, self._current(batch)))
            for stream, node, batch in zip(streams, nodes, paces, strict=True)
        )
        pipe.send(None)
        self._stuck_at = await asyncio.to_thread(pipe.recv)
        await asyncio.sleep(self._patience)
        for stream, report in zip(streams, reports, strict=True):
            await stream.write(self._current(report))
        await self._all_told.wait()
        pipe.send(self._probes)
        await asyncio.gather(*tasks)

    def _hello(self, rank: int) -> m.Hello:
        claim = m.Claim(JOB, rank, self._size, f"trainer-{rank // 8}", 100 + rank % 8)
        return m.Hello(1, claim, join=m.Join(1), watched=True)

    def _current(self, batch: bytes) -> bytes:
        return batch.replace(GENERATION.encode(), self._generation.encode())

    def _paces(self, node: range) -> bytes:
        period = _pace_seconds(self._size)
        pace = m.Progress(GENERATION, pace=m.Pace(period, period / 2, 100, 1))
        return _batch(dict.fromkeys(node, pace))

    async def _send_paces(self, stream: _Stream, node: range, batch: bytes) -> None:
        period = _pace_seconds(self._size)
        await asyncio.sleep(period * node[0] / self._size)
        while True:
            await asyncio.gather(stream.write(batch), asyncio.sleep(period))

    async def _answer(self, stream: _Stream) -> None:
        while isinstance(data := await stream.call.read(), bytes):
            answers = {}
            for message in pb.CoordinatorBatch.FromString(data).messages:
                if message.HasField("probe"):
                    rank, seconds = message.worker - 1, time.monotonic() - self._stuck_at
                    positions, probe = self._positions(rank, seconds), message.probe
                    stack = _STACK if probe.stack else ()
                    answers[rank] = m.Progress(
                        self._generation, probe.id, positions, None, stack, seconds
                    )
                self._untold -= message.HasField("blame")
            self._probes += len(answers)
            if answers:
                await stream.write(_batch(answers))
            if not self._untold:
                self._all_told.set()
        raise BenchmarkError("a stream ended")

    def _reports(self, node: range) -> bytes:
        return _batch(
            {
                rank: m.Progress(
                    GENERATION,
                    positions=self._positions(rank, self._patience),
                    still_seconds=self._patience,
                )
                for rank in node
                if rank != self._culprit
            }
        )

    def _place(self, rank: int) -> dict[str, int]:
        place = {}
        for dim, size in reversed(list(zip(self._mesh.dims, self._mesh.shape, strict=True))):
            rank, place[dim.name] = divmod(rank, size)
        return place

    def _positions(self, rank: int, seconds: float) -> tuple[m.Position, ...]:
        """A rank is stuck along the last dim in which its place is not the culprit's."""
        place = self._place(rank)
        differing = (i for i, dim in enumerate(_ORDER) if place[dim] != self._culprits_place[dim])
        stuck = max(differing, default=-1)
        groups: dict[str, Ranks] = {dim.name: ranks for dim, ranks in self._mesh.groups_of(rank)}
        positions = []
        for index, dim in enumerate(_ORDER):
            recent = _operations(100 + (index <= stuck))
            pending = recent[-1:] if index == stuck else ()
            name, waited = f"{dim}-{groups[dim].blocks[0][0]}", seconds if pending else 0
            positions.append(
                m.Position(name, dim, groups[dim], recent[-1].number, recent, pending, waited)
            )
        return tuple(sorted(positions, key=lambda position: not position.pending))


class _Stream:
    """gRPC allows one write at a time."""

    def __init__(self, call: Any) -> None:
        self.call = call
        self._writing = asyncio.Lock()

    async def write(self, batch: bytes) -> None:
        async with self._writing:
            await self.call.write(batch)


@functools.cache
def _operations(last: int) -> tuple[m.Operation, ...]:
    numbers = range(last - MAX_RECENT_OPERATIONS + 1, last + 1)
    return tuple(
        m.Operation("all_reduce", n, "bfloat16[4096]", None, "model.py:88") for n in numbers
    )


def _batch(messages: Mapping[int, m.FromWorker]) -> bytes:
    """By rank. A worker's id is its rank plus one."""
    batch = pb.WorkerBatch()
    for rank, message in messages.items():
        wire.write_from_worker(rank + 1, message, batch.messages.add())
    return batch.SerializeToString()
