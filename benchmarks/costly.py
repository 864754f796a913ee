"""What a small job feels while another job sends what is cheap to say and dear to do."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from pathlib import Path

from meshkeeper_proto.limits import MAX_MESSAGE_BYTES, MAX_WORLD_SIZE
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.servers import Server
from tests.support.streams import Raw, identity

from .neighbour import small_job, watch_calls
from .processes import BenchmarkError
from .results import Figure, Row, interleaved
from .scale import coordinator

_GOAL_SECONDS = 0.25
_TRANSPOSED = (0, [2, MAX_WORLD_SIZE // 2], [1, 2])


def measure(folder: Path, repeats: int) -> list[Row]:
    slowest: dict[str, list[float]] = {name: [] for name in _TROUBLES}
    with coordinator(folder, "SQLite") as server, small_job(server.address) as request:
        for start in range(0, 10_000, 1000):
            names = (f"sweep-{at}/layout" for at in range(start, start + 1000))
            server.apply(*(Mesh(name, (Dim("dp", -1),)) for name in names))
        for number, name in enumerate(interleaved(list(_TROUBLES), repeats)):
            trouble = functools.partial(_TROUBLES[name], server, f"other-{number}")
            slowest[name].append(max(watch_calls({"request": request}, trouble)["request"]))
    idle = Figure(slowest.pop("nothing happens"), "s")
    return [
        Row("A small job's slowest request while nothing happens", idle),
        *(
            Row(f"The same while {name}", Figure(samples, "s"), limit=_GOAL_SECONDS)
            for name, samples in slowest.items()
        ),
        _take_over(folder, repeats),
    ]


def _misspell(server: Server, job: str) -> None:
    with Raw(server) as raw:
        for rank in range(32):
            join = pb.Join(request=1, mesh=f"{job}/layuot")
            hello = pb.Hello(epoch=1, job=job, rank=rank, world_size=32, join=join)
            raw.send(pb.WorkerMessage(worker=rank + 1, hello=hello))
        _expect_failures(raw, 32)


def _ask_without_hello(server: Server, job: str) -> None:
    with Raw(server) as raw:
        raw.acquire(*(identity(_TRANSPOSED, lane=f"{job}-{at}") for at in range(32)))
        _expect_failures(raw, 1)


def _apply_transposed(server: Server, job: str) -> None:
    ranks = identity(_TRANSPOSED).ranks
    meshes = [pb.Mesh(name=f"{job}/{at}", dims=[pb.Dim(size=-1)], ranks=ranks) for at in range(32)]
    server.call("Apply", pb.ApplyRequest(meshes=meshes))


def _send_huge_lists(server: Server, job: str) -> None:
    with Raw(server).join(job) as raw:
        for request in range(2, 22):
            lanes = (f"{request}-{at}" for at in range(32))
            raw.acquire(*(identity(_TRANSPOSED, lane=lane) for lane in lanes), request=request)
        _expect_failures(raw, 20)


def _send_longest_messages(server: Server, job: str) -> None:
    """An empty block takes two bytes, so no message of this size has more parts to parse."""
    blocks = pb.RankList.FromString(b"\x0a\x00" * (MAX_MESSAGE_BYTES // 2 - 100))
    with Raw(server).join(job) as raw:
        for request in range(2, 7):
            raw.acquire(pb.Identity(ranks=blocks, backend="gloo"), request=request)
        _expect_failures(raw, 5)


_TROUBLES: dict[str, Callable[[Server, str], None]] = {
    "nothing happens": lambda server, job: time.sleep(0.2),
    "32 ranks misspell a name, with 10,000 meshes stored": _misspell,
    "32 transposed groups of 524,288 ranks are asked for without a Hello": _ask_without_hello,
    "32 such meshes are applied": _apply_transposed,
    "a job of one rank sends 20 such requests": _send_huge_lists,
    "it sends 5 messages of 4 MiB, with two million parts each": _send_longest_messages,
}


def _expect_failures(raw: Raw, count: int) -> None:
    if not all(raw.read().HasField("failure") for _ in range(count)):
        raise BenchmarkError("a request that should have been refused was not")


def _take_over(folder: Path, repeats: int) -> Row:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for has_meshes in interleaved((True, False), repeats):
        with coordinator(folder, "SQLite") as server:
            if has_meshes:
                _apply_transposed(server, "other")
            server.kill()
            started = time.perf_counter()
            server.start()
            seconds[has_meshes].append(time.perf_counter() - started)
    ours, empty = (Figure(seconds[has_meshes], "s") for has_meshes in (True, False))
    return Row("A coordinator's start with those meshes stored", ours, "none stored", empty)
