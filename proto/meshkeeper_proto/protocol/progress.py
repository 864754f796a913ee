"""A worker's progress to protobuf and back. What is past a limit is cut, in both directions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ..errors import InvalidMeshError
from ..limits import MAX_NAME_LENGTH, MAX_PENDING_OPERATIONS, MAX_POSITIONS, MAX_RECENT_OPERATIONS
from ..model.interning import interner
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
        out.positions.add(
            name=short(position.name),
            description=short(position.description),
            members=codec.write_ranks(position.members),
            started=position.started,
            recent=map(_write_operation, position.recent[-MAX_RECENT_OPERATIONS:]),
            pending=map(_write_operation, position.pending[:MAX_PENDING_OPERATIONS]),
            pending_seconds=position.pending_seconds,
        )
    if pace := progress.pace:
        out.pace.seconds, out.pace.working_seconds = pace.seconds, pace.working_seconds
        out.pace.operations, out.pace.signature = pace.operations, pace.signature
    out.stack.extend(codec.limit_stack(progress.stack))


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
    positions, stack = progress.positions, progress.stack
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
    )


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
    return pace_of(pace.seconds, pace.working_seconds, pace.operations, pace.signature)


def pace_of(seconds: float, working: float, operations: int, signature: int) -> m.Pace:
    return m.Pace(
        check_seconds(seconds), min(check_seconds(working), seconds), operations, signature
    )


def check_seconds(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise InvalidMeshError(f"{seconds} is no length of time")
    return seconds


def short(text: str) -> str:
    return printable(text, MAX_NAME_LENGTH)
