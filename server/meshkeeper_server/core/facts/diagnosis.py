"""What watching says of a running job, as immutable data. Its lists of ranks are ascending."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from meshkeeper_proto.protocol.messages import Claim, Operation, Position


class Verdict(enum.Enum):
    HEALTHY = "healthy"
    SLOW = "slow"
    STALLED = "stalled"
    MISMATCH = "mismatch"
    LOST = "lost"
    UNKNOWN = "unknown"

    @property
    def is_hang(self) -> bool:
        return self in (Verdict.STALLED, Verdict.MISMATCH, Verdict.LOST)


class Cause(enum.Enum):
    """Why a rank is a culprit."""

    IDLE = enum.auto()
    """It answers, and is in no operation."""
    BUSY = enum.auto()
    """It keeps doing other operations."""
    SILENT = enum.auto()
    """It is connected, but its interpreter doesn't answer."""
    UNWATCHED = enum.auto()
    DISCONNECTED = enum.auto()
    LOST = enum.auto()
    LEFT = enum.auto()
    PARKED = enum.auto()
    DIFFERS = enum.auto()
    IN_CYCLE = enum.auto()
    SLOW = enum.auto()


class Obstacle(enum.Enum):
    """Why an operation doesn't finish."""

    NOT_STARTED = enum.auto()
    """The awaited ranks haven't started their part."""
    QUEUED = enum.auto()
    """They have, but behind an earlier operation that is unfinished, as on one CUDA stream."""
    DIFFERENT = enum.auto()
    """They have started another operation in its place, or the same with another size."""
    FOREIGN = enum.auto()
    """All that it may be waiting for are members from other jobs."""
    NONE = enum.auto()
    """Every member has started it."""


@dataclass(frozen=True, slots=True)
class OperationWait:
    """Some ranks are in one operation, which needs others."""

    waiting: tuple[int, ...]
    awaited: tuple[int, ...]
    group: Position
    """As one of the waiting ranks reported it."""
    operation: Operation
    obstacle: Obstacle


@dataclass(frozen=True, slots=True)
class Culprit:
    worker: Claim
    cause: Cause
    stack: tuple[str, ...] = ()
    operation: tuple[Position, Operation] | None = None
    """In a mismatch: what it has started."""
    slowdown: float = 0.0
    """For a slow rank: how many times as long as its peers it takes."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    verdict: Verdict
    since: float = 0.0
    culprit_ranks: tuple[int, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    """The first few of them."""
    blocked: tuple[int, ...] = ()
    chain: tuple[OperationWait, ...] = ()
    """The last few waits on the way to the culprits, or the first few of a cycle."""
    bystanders: tuple[int, ...] = ()
    """Awaited ranks that stopped when a culprit was lost, as they do after an operation fails."""
