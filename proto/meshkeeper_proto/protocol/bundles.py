"""Bundles: one message that speaks for several workers.

A node's workers say nearly the same at nearly the same time, and reading it once for each is a
large part of what a rank costs the coordinator. Their Hellos differ only in who sends them. Their
groups differ only in where they start: rank 1's is rank 0's, moved by one. So a sidecar sends the
first worker's message whole, and of each other's only what differs. Nothing is lost.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import InvalidMeshError
from ..limits import MAX_BUNDLE_BYTES, MAX_BUNDLE_WORKERS, MAX_WORLD_SIZE
from ..v1 import meshkeeper_pb2 as pb

_KINDS = ("hello", "mesh", "acquire", "report", "progress")
_FRAMING_BYTES = 16


class Other(NamedTuple):
    """One worker's part of `Others`, which the proto file documents."""

    worker: int
    shifts: Sequence[int]
    numbers: Sequence[int]
    seconds: Sequence[float]
    texts: Sequence[str]


def bundle(messages: Iterable[pb.WorkerMessage]) -> list[pb.WorkerMessage]:
    """Each worker's messages keep their order. The first of each bundle is changed in place."""
    said: Counter[int] = Counter()
    alike: dict[tuple[int, bytes | int], list[pb.WorkerMessage]] = {}
    for place, message in enumerate(messages):
        key = said[message.worker], _likeness(message) or place
        alike.setdefault(key, []).append(message)
        said[message.worker] += 1
    in_turn = sorted(alike, key=lambda key: key[0])
    return [merged for key in in_turn for merged in _merge(alike[key])]


def others_of(envelope: pb.WorkerMessage, is_too_long: bool = False) -> list[Other]:
    others, count = envelope.others, len(envelope.others.workers)
    if is_too_long or count >= MAX_BUNDLE_WORKERS:
        raise InvalidMeshError(
            f"a bundle is limited to {MAX_BUNDLE_WORKERS} workers and {MAX_BUNDLE_BYTES} bytes"
        )
    columns: list[list[Any]] = [
        field[:] for field in (others.shifts, others.numbers, others.seconds, others.texts)
    ]
    rows = []
    for column, width in zip(columns, _widths(envelope), strict=True):
        if len(column) != count * width:
            raise InvalidMeshError("a bundle has too much or too little for its workers")
        rows.append([column[at * width : (at + 1) * width] for at in range(count)])
    return list(map(Other._make, zip(others.workers, *rows, strict=True)))


def message_of(other: Other, envelope: pb.WorkerMessage) -> pb.WorkerMessage:
    """As the worker sent it."""
    message = pb.WorkerMessage()
    message.CopyFrom(envelope)
    message.ClearField("others")
    _put(other, message)
    return message


def _likeness(message: pb.WorkerMessage) -> bytes | None:
    """All that a bundle's workers must have in common. None if the message must go alone."""
    if message.WhichOneof("body") not in _KINDS or message.HasField("others"):
        return None
    if message.ByteSize() > MAX_BUNDLE_BYTES // 2:
        return None
    hello, lists = message.hello, _rank_lists(message)
    if hello.HasField("launch_rank") and hello.launch_rank != hello.rank:
        return None
    starts = [_start(ranks) if len(ranks.blocks) == 1 else 0 for ranks in lists]
    if max(starts, default=0) >= MAX_WORLD_SIZE:
        return None
    _, numbers, seconds, texts = _widths(message)
    blank = Other(0, [-start for start in starts], [0] * numbers, [0] * seconds, [""] * texts)
    return message_of(blank, message).SerializeToString()


def _merge(messages: list[pb.WorkerMessage]) -> Iterator[pb.WorkerMessage]:
    first, *rest = messages
    size = first.ByteSize()
    for message in rest:
        worker, shifts, numbers, seconds, texts = _difference(message, first)
        part = pb.Others(
            workers=[worker], shifts=shifts, numbers=numbers, seconds=seconds, texts=texts
        )
        size += part.ByteSize()
        is_full = len(first.others.workers) + 1 == MAX_BUNDLE_WORKERS
        if is_full or size + _FRAMING_BYTES > MAX_BUNDLE_BYTES:
            yield first
            first, size = message, message.ByteSize()
        else:
            first.others.MergeFrom(part)
    yield first


# ---- What may differ. The next three functions go through the same fields, in the same order.


def _widths(message: pb.WorkerMessage) -> tuple[int, int, int, int]:
    """How many shifts, numbers, seconds and texts each worker has."""
    groups = len(_rank_lists(message))
    if message.HasField("hello"):
        return groups, 2, 0, 1
    if message.HasField("progress"):
        return groups, 2, 3 + groups, groups
    return groups, 0, 0, 0


def _difference(message: pb.WorkerMessage, first: pb.WorkerMessage) -> Other:
    pairs = zip(_rank_lists(message), _rank_lists(first), strict=True)
    shifts = [_start(own) - _start(theirs) for own, theirs in pairs]
    if message.HasField("hello"):
        hello = message.hello
        return Other(message.worker, shifts, (hello.rank, hello.pid), (), (hello.beacon,))
    if message.HasField("progress"):
        progress, pace = message.progress, message.progress.pace
        seconds = [progress.still_seconds, pace.seconds, pace.working_seconds]
        seconds += (position.pending_seconds for position in progress.positions)
        names = [position.name for position in progress.positions]
        return Other(message.worker, shifts, (progress.probe, pace.operations), seconds, names)
    return Other(message.worker, shifts, (), (), ())


def _put(other: Other, message: pb.WorkerMessage) -> None:
    """A number that doesn't fit its field wraps around, and is judged as any other then."""
    message.worker = other.worker
    # The coordinator may have dropped a Hello's groups.
    for ranks, shift in zip(_rank_lists(message), other.shifts, strict=False):
        for block in ranks.blocks if shift else ():
            block.start = (block.start + shift) % 2**32
    if message.HasField("hello"):
        hello = message.hello
        hello.rank, hello.pid = (number % 2**32 for number in other.numbers)
        (hello.beacon,) = other.texts
        if hello.HasField("launch_rank"):
            hello.launch_rank = hello.rank
    elif message.HasField("progress"):
        progress = message.progress
        progress.probe, operations = other.numbers
        progress.still_seconds, seconds, working, *pending = other.seconds
        if progress.HasField("pace"):
            pace = progress.pace
            pace.seconds, pace.working_seconds, pace.operations = seconds, working, operations
        for position, name, waited in zip(progress.positions, other.texts, pending, strict=True):
            position.name, position.pending_seconds = name, waited


def _rank_lists(message: pb.WorkerMessage) -> list[pb.RankList]:
    match message.WhichOneof("body"):
        case "hello":
            return [state.identity.ranks for state in message.hello.report.groups]
        case "mesh":
            return [want.identity.ranks for want in message.mesh.wants]
        case "acquire":
            return [want.identity.ranks for want in message.acquire.wants]
        case "report":
            return [state.identity.ranks for state in message.report.groups]
        case "progress":
            return [position.members for position in message.progress.positions]
    return []


def _start(ranks: pb.RankList) -> int:
    return ranks.blocks[0].start if ranks.blocks else 0
