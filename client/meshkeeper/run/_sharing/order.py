"""The order in which one member starts operations on the handles of a shared backend.

The backend matches operations by their position alone. So all is well as long as, at each position,
all members use the same handle. A member that needs to know states a claim, and waits until the
others have vouched for it. One that has passed that position looks at what it did there. One that
hasn't promises to stop there if its handle differs, so an asynchronous operation needs no slow
peer to arrive.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_HISTORY = 1024


@dataclass(eq=False)
class Holder:
    """What the guard knows of one handle, or of the shared group itself."""

    number: int
    """Counts the requests for the group, and so is the same on all members."""
    timeout: float | None = None
    """None unless it has asked for one."""


class OrderClaim(NamedTuple):
    """Which handle one member uses at one position."""

    order: str
    position: int
    handle: int
    rank: int
    text: str = "an operation"

    def agrees_with(self, other: OrderClaim) -> bool:
        return self[:3] == other[:3]


class Run(NamedTuple):
    """Operations in a row with one handle and one thread."""

    position: int
    holder: Holder
    thread: threading.Thread | None = None


class Order:
    """Of a backend's collectives, or of its transfers between this member and one other."""

    def __init__(self, name: str, first: Run, peer: int | None = None) -> None:
        """It follows threads only if `first` has one."""
        self.name, self.peer = name, peer
        self.lock = threading.RLock()
        """Held from when an operation gets its position until the backend has it."""
        self.position = 0
        self.started = 0
        """How many operations the guard has let through."""
        self.runs = deque([first], maxlen=_HISTORY)
        self.promises: dict[int, OrderClaim] = {}
        self.last_agreed = -1
        """The position of the latest claim from a peer that this member's own use has matched."""

    def vouch(self, claim: OrderClaim) -> Holder | None:
        """Check a peer's claim now or later. Returns the holder that contradicts it, if any."""
        # An operation moves the position and then looks for a promise. In the opposite order here,
        # one of the two sees the other, and no lock is needed.
        self.promises[claim.position] = claim
        return self.settle(claim) if claim.position < self.position else None

    def settle(self, claim: OrderClaim) -> Holder | None:
        """Check a claim whose position this member has reached."""
        self.promises.pop(claim.position, None)
        earlier = [run.holder for run in list(self.runs) if run.position <= claim.position]
        if earlier and earlier[-1].number != claim.handle:
            return earlier[-1]
        self.last_agreed = claim.position
        return None

    def started_from(self, position: int) -> list[Run]:
        """The runs that have an operation in the backend at this position or later."""
        started, runs = self.started, list(self.runs)
        ends = [min(run.position, started) for run in runs[1:]] + [started]
        return [
            run for run, end in zip(runs, ends, strict=True) if end > max(run.position, position)
        ]
