"""This process's sends and receives, as `patches.transfer_log` notes them, and how to end a wait.

When a connection breaks, Gloo forgets the transfer whose message was under way, and any receive
from anyone. Such a wait can't be made in steps, since a wait that times out closes the whole group,
and making every wait on a helper thread nearly doubles the time of a small message. So the waits
are listed here, and another thread ends them through `gloo_internals`.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import struct
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from torch.distributed import ProcessGroup, Work

from . import gloo_internals, handles


@dataclass(eq=False, slots=True)
class Route:
    """The transfers in one direction between this process and one member of a group."""

    group: weakref.ref[ProcessGroup]
    kind: str
    peer: int | None
    """A rank of the group. None for receives from anyone."""
    on_cpu: bool
    started: int = 0
    awaited: int = 0
    """The latest that the program has asked to wait for. Later ones hold up nothing yet."""


@dataclass(eq=False, slots=True)
class GroupLog:
    rank: int
    routes: dict[tuple[str, int | None, bool], Route] = field(default_factory=dict)
    balance: int = 0
    """The `mark` of each send, less that of each receive from a named rank."""
    refused: bool = False
    """Whether a transfer has raised at its start, so that the counts may be wrong."""


Started = tuple[Callable[[], Work | None] | None, Route, int]
"""A weak reference to a transfer's Work, once it has one, and its number on its route."""

# Every message passes through these three, so they are plain dictionaries, by `id`: a weak one
# costs microseconds. Copy one before a loop, since other threads change it without a lock.
logs: dict[int, GroupLog] = {}
"""By the group."""
unawaited: dict[int, Started] = {}
"""By the Work. The entry of one that nobody waits for stays until its `id` is used again."""
waiting: dict[int, Started] = {}
"""The transfers that a thread waits for, by the Work, or that it is starting on a GPU."""
os.register_at_fork(after_in_child=waiting.clear)


def log_of(group: ProcessGroup) -> GroupLog:
    if id(group) not in logs:
        shared = handles.shared_group(group)  # All of a group's handles write into its log.
        logs.setdefault(id(group), GroupLog(group.rank()) if shared is group else log_of(shared))
        weakref.finalize(group, logs.pop, id(group), None)
    return logs[id(group)]


@functools.lru_cache(maxsize=4096)
def mark(source: int, destination: int, tag: int) -> int:
    """A message's share of a checksum, which both of its ends compute alike."""
    packed = struct.pack("<3q", *map(operator.index, (source, destination, tag)))
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def interrupt_all(groups: Container[ProcessGroup | None]) -> None:
    # In this order, one that moves from the first to the second meanwhile isn't missed.
    for started in [*unawaited.copy().values(), *waiting.copy().values()]:
        if started[1].group() in groups:
            interrupt(started)


def interrupt(started: Started) -> None:
    """Make the wait for a transfer on Gloo return False, now or when it starts."""
    if work := started[0]() if started[0] else None:
        gloo_internals.abort_transfer(work)
