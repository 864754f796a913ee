"""A worker's progress and crash to protobuf and back. Both ways cut what is past a limit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import suppress

from ..errors import InvalidMeshError
from ..limits import (
    MAX_DIMS,
    MAX_EXCEPTION_LENGTH,
    MAX_LAPS,
    MAX_NAME_LENGTH,
    MAX_PENDING_OPERATIONS,
    MAX_POSITIONS,
    MAX_RECENT_OPERATIONS,
    MAX_WATCHED_MESHES,
)
from ..model.interning import interner
from ..model.mesh import Dim, Mesh
from ..model.ranks import Ranks
from ..model.text import printable
from ..v1 import meshkeeper_pb2 as pb
from . import codec
from . import messages as m

_LONGEST_CACHED = 4096

_intern = interner()


def write_progress(progress: m.Progress, out: pb.Progress) -> None:
    out.generation, out.probe = progress.generation, progress.probe
    out.still_seconds, out.pid = progress.still_seconds, progress.pid
    for position in progress.positions[:MAX_POSITIONS]:
        _write_position(position, out.positions.add())
    if pace := progress.pace:
        out.pace.seconds, out.pace.working_seconds = pace.seconds, pace.working_seconds
        out.pace.operations, out.pace.signature = pace.operations, pace.signature
        for lap in pace.laps[:MAX_LAPS]:
            out.pace.lap_finished.append(lap.finished)
            out.pace.lap_working_seconds.append(lap.working)
            out.pace.lap_waiting_seconds.append(lap.waiting)
    out.stack.extend(codec.limit_stack(progress.stack))
    out.user_frame = printable(progress.user_frame)
    out.has_operated, out.exiting = progress.has_operated, progress.exiting
    if child := progress.child:
        out.child.pid, out.child.name = child.pid, short(child.name)
        out.child.stack.extend(codec.limit_stack(child.stack))
        out.child.user_frame = printable(child.user_frame)
    out.meshes.extend(map(codec.write_mesh, progress.meshes[:MAX_WATCHED_MESHES]))


def write_crash(crash: m.Crash, out: pb.Crash) -> None:
    out.exception, out.user_frame = _lines(crash.exception), printable(crash.user_frame)
    out.stack.extend(codec.limit_stack(crash.stack))
    out.secondary, out.tentative = crash.secondary, crash.tentative
    if crash.last:
        _write_position(crash.last, out.last)
    if crash.rank is not None:
        out.rank = crash.rank


def _write_position(position: m.Position, out: pb.Position) -> None:
    out.name, out.description = short(position.name), short(position.description)
    codec.write_ranks(position.members, out.members)
    out.started, out.pending_seconds = position.started, position.pending_seconds
    out.recent.extend(map(_write_operation, position.recent[-MAX_RECENT_OPERATIONS:]))
    out.pending.extend(map(_write_operation, position.pending[:MAX_PENDING_OPERATIONS]))


def _write_operation(operation: m.Operation) -> pb.Operation:
    return pb.Operation(
        kind=short(operation.kind),
        number=operation.number,
        size=short(operation.size),
        peer=operation.peer,
        site=printable(operation.site),
    )


def read_progress(
    progress: pb.Progress, read_members: Callable[[pb.RankList], Ranks]
) -> m.Progress:
    positions, stack, meshes = progress.positions, progress.stack, progress.meshes
    return m.Progress(
        progress.generation,
        progress.probe,
        tuple(_read_position(p, read_members) for p in positions[:MAX_POSITIONS])
        if positions
        else (),
        _read_pace(progress.pace) if progress.HasField("pace") else None,
        codec.limit_stack(stack) if stack else (),
        check_seconds(progress.still_seconds),
        progress.pid,
        printable(progress.user_frame),
        _read_child(progress.child) if progress.HasField("child") else None,
        progress.has_operated,
        progress.exiting,
        tuple(_read_mesh(x, read_members) for x in meshes[:MAX_WATCHED_MESHES]) if meshes else (),
    )


def read_crash(crash: pb.Crash, read_members: Callable[[pb.RankList], Ranks]) -> m.Crash:
    last = None
    if crash.HasField("last"):
        with suppress(InvalidMeshError):  # The exception matters more than the last operation.
            last = _read_position(crash.last, read_members)
    return m.Crash(
        _lines(crash.exception),
        codec.limit_stack(crash.stack),
        printable(crash.user_frame),
        crash.secondary,
        crash.tentative,
        last,
        crash.rank if crash.HasField("rank") else None,
    )


def _read_child(child: pb.Child) -> m.Child:
    stack = codec.limit_stack(child.stack)
    return m.Child(child.pid, short(child.name), stack, printable(child.user_frame))


def _read_mesh(mesh: pb.Mesh, read_members: Callable[[pb.RankList], Ranks]) -> Mesh:
    dims = tuple(Dim(dim.name, dim.size) for dim in mesh.dims[: MAX_DIMS + 1])
    return Mesh(mesh.name, dims, read_members(mesh.ranks))


def _read_position(
    position: pb.Position, read_members: Callable[[pb.RankList], Ranks]
) -> m.Position:
    # When a huge job hangs, all of its ranks report at once, and mostly the same operations.
    # Reading those anew for each rank would take most of the time until the verdict.
    common = pb.Position()
    common.CopyFrom(position)
    common.name, common.pending_seconds = "", 0
    common.ClearField("members")
    encoded = common.SerializeToString()
    read = _read_common_cached if len(encoded) <= _LONGEST_CACHED else _read_common
    description, started, recent, pending = read(encoded)
    name, members = short(position.name), read_members(position.members)
    seconds = check_seconds(position.pending_seconds)
    return m.Position(name, description, members, started, recent, pending, seconds)


def _read_common(
    encoded: bytes,
) -> tuple[str, int, tuple[m.Operation, ...], tuple[m.Operation, ...]]:
    position = pb.Position.FromString(encoded)
    return (
        short(position.description),
        position.started,
        tuple(map(_read_operation, position.recent[-MAX_RECENT_OPERATIONS:])),
        tuple(map(_read_operation, position.pending[:MAX_PENDING_OPERATIONS])),
    )


_read_common_cached = functools.lru_cache(maxsize=1024)(_read_common)


def _read_operation(operation: pb.Operation) -> m.Operation:
    peer = operation.peer if operation.HasField("peer") else None
    kind, size, site = short(operation.kind), short(operation.size), printable(operation.site)
    return _intern(m.Operation(kind, operation.number, size, peer, site))


def _read_pace(pace: pb.Pace) -> m.Pace:
    laps: tuple[m.Lap, ...] = ()
    if finished := pace.lap_finished[:MAX_LAPS]:
        rows = zip(finished, pace.lap_working_seconds, pace.lap_waiting_seconds, strict=False)
        laps = tuple(m.Lap(n, check_seconds(work), check_seconds(wait)) for n, work, wait in rows)
    return pace_of(pace.seconds, pace.working_seconds, pace.operations, pace.signature, laps)


def pace_of(
    seconds: float, working: float, operations: int, signature: int, laps: tuple[m.Lap, ...] = ()
) -> m.Pace:
    return m.Pace(
        check_seconds(seconds), min(check_seconds(working), seconds), operations, signature, laps
    )


def check_seconds(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise InvalidMeshError(f"{seconds} is no length of time")
    return seconds


def short(text: str) -> str:
    return printable(text, MAX_NAME_LENGTH)


def _lines(text: str) -> str:
    """Shorten an exception's text, and escape all of its control characters but line breaks."""
    lines = text[: MAX_EXCEPTION_LENGTH + 1].split("\n")
    text = "\n".join(printable(line, len(line)) for line in lines)
    return text if len(text) <= MAX_EXCEPTION_LENGTH else text[: MAX_EXCEPTION_LENGTH - 3] + "..."
