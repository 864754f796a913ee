"""What watching says of a running job, as immutable data. Its lists of ranks are ascending."""

from __future__ import annotations

import enum
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from meshkeeper_proto.model.link import Member
from meshkeeper_proto.protocol.messages import Child, Claim, Crash, Operation, Position

# The kinds of the waits that are no operation of torch's. They are put in an `Operation` all the
# same, so that one rule follows all waits.
JOIN, RECOVERY, REQUEST, BUILD, LINK, EXIT = "join", "recovery", "request", "build", "link", "exit"
INIT_PROCESS_GROUP = "init_process_group"


class Verdict(enum.Enum):
    HEALTHY = "healthy"
    SLOW = "slow"
    QUIET = "quiet"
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
    ABANDONED = enum.auto()
    """It is in an operation whose other members have gone to recover."""
    EXITING = enum.auto()
    """Its script has ended, but its process has not."""
    ABSENT = enum.auto()
    """No process has come for it."""
    CONTESTED = enum.auto()
    """Several processes have."""
    NOT_RUNNING = enum.auto()
    """It is a rank of another job, which doesn't run."""
    FOREIGN = enum.auto()
    """It is a rank of another job, and what it does may not be shown."""
    RAISED = enum.auto()
    UNWATCHED = enum.auto()
    DISCONNECTED = enum.auto()
    LOST = enum.auto()
    LEFT = enum.auto()
    PARKED = enum.auto()
    DIFFERS = enum.auto()
    IN_CYCLE = enum.auto()
    SLOW = enum.auto()
    STRAGGLER = enum.auto()
    """It is one of several ranks that take turns at being late."""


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
class Location:
    """Where a rank's training thread is. `Progress` in the API documents the fields."""

    stack: tuple[str, ...] = ()
    user_frame: str = ""
    child: Child | None = None


@dataclass(frozen=True, slots=True)
class RankFailure:
    at: float
    worker: Claim
    crash: Crash


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    cause: Cause
    worker: Claim | None = None
    """None if no process has the rank, or if it is of a job that the reader may not see."""
    location: Location = Location()
    operation: tuple[Position, Operation] | None = None
    """In a mismatch: what it has started."""
    slowdown: float = 0.0
    """For a slow rank: how many times as long as its peers it takes."""


@dataclass(frozen=True, slots=True)
class Numbering:
    """Where waits cross links, the ranks of other jobs are numbered on after the job's own."""

    firsts: tuple[tuple[str, int], ...] = ()
    """Each job, with the number of its rank 0. Empty if no other job is involved."""

    def member(self, number: int) -> Member:
        """Its job is "" if no other job is involved."""
        index = bisect_right(self.firsts, number, key=itemgetter(1))
        job, first = self.firsts[index - 1] if index else ("", 0)
        return job, number - first

    def is_own(self, number: int) -> bool:
        return len(self.firsts) < 2 or number < self.firsts[1][1]

    def own(self, numbers: Sequence[int]) -> Sequence[int]:
        """Of ascending numbers."""
        is_linked = len(self.firsts) > 1
        return numbers[: bisect_left(numbers, self.firsts[1][1])] if is_linked else numbers


@dataclass(frozen=True, slots=True)
class Diagnosis:
    verdict: Verdict
    since: float = 0.0
    """When the wait began. It stays the same while one hang passes from wait to wait."""
    culprit_ranks: tuple[int, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    """The first few of them."""
    blocked: tuple[int, ...] = ()
    chain: tuple[OperationWait, ...] = ()
    """The last few waits on the way to the culprits, or the first few of a cycle."""
    bystanders: tuple[int, ...] = ()
    """Awaited ranks that stopped when a culprit was lost, as they do after an operation fails."""
    numbering: Numbering = Numbering()
    stacks: tuple[tuple[tuple[int, ...], Location], ...] = ()
    """Of a quiet job: the ranks that are at each line, the commonest first."""
    failure: RankFailure | None = None
    """The first exception of the run that another rank's failure didn't cause."""
    notes: tuple[str, ...] = ()
    wait_is_over: bool = False
    """The ranks have stopped waiting, as after a timeout, but the job has not moved on."""
    timed_out: bool = False
    """An operation that the hang blocked has failed on a live rank, as it does at its timeout."""
    original: Diagnosis | None = None
    """What this hang was before its ranks began to give up and die."""

    @property
    def last_wait(self) -> str:
        """The kind of operation that the chain ends in."""
        return self.chain[-1].operation.kind if self.chain else ""


class Ending(enum.Enum):
    """What a run ended of."""

    HANG = enum.auto()
    """Or while it was quiet."""
    EXCEPTION = enum.auto()
    LOSS = enum.auto()
    ALL_LOST = enum.auto()
    COMMUNICATION = enum.auto()
    """An operation failed, and no rank is known to have caused that."""
    UNSEEN = enum.auto()


@dataclass(frozen=True, slots=True)
class PostMortem:
    ending: Ending
    diagnosis: Diagnosis
