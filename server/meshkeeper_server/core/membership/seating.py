"""Chooses the ranks of an elastic job's next generation. It only reads, and returns its reason.

A tag is made of rank numbers, so a worker whose rank changes loses all its groups. And a worker
that is left without a rank drops its copy of the state, which may be the last one of its shard. So
as few as possible are moved, and those that are moved keep their place within a slice if they can.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from meshkeeper_proto.model.mesh import Mesh

from ..state import Worker


@dataclass(frozen=True, slots=True)
class Slices:
    """How a mesh divides along its -1 dim."""

    outer: int
    """The product of the sizes before that dim."""
    inner: int

    @staticmethod
    def of(mesh: Mesh | None) -> Slices | None:
        if mesh is None or mesh.ranks is not None or -1 not in mesh.shape:
            return None
        at = mesh.shape.index(-1)
        return Slices(math.prod(mesh.shape[:at]), math.prod(mesh.shape[at + 1 :]))

    @property
    def size(self) -> int:
        return self.outer * self.inner

    def place(self, rank: int, world_size: int) -> int:
        """A rank's place within its slice."""
        return rank // (world_size // self.outer) * self.inner + rank % self.inner


@dataclass(frozen=True, slots=True)
class Candidates:
    survivors: Sequence[Worker]
    """Parked workers of the current generation, by rank."""
    replacements: Sequence[Worker]
    """Newcomers that claim a lost rank, and can take no other."""
    spares: Sequence[Worker]
    world_size: int
    launch_size: int
    slices: Slices | None
    waited: float
    """For how long the survivors have."""
    may_grow: bool


class Reason(enum.Enum):
    FILLED = enum.auto()
    SHRUNK = enum.auto()
    GROWN = enum.auto()
    GROWTH_FAILED = enum.auto()
    """The larger generation could not be built, so the job goes back to its old size."""
    # With each of the rest, there is no roster yet.
    AWAITS_REPLACEMENTS = enum.auto()
    CLAIMS_OUTDATED = enum.auto()
    """The size is to change, so the replacements that have come must first become spares."""
    BELOW_MINIMUM = enum.auto()
    NO_SLICES = enum.auto()


@dataclass(frozen=True, slots=True)
class Seating:
    reason: Reason
    workers: Sequence[Worker] = ()
    """By their new rank."""
    left_over: Sequence[Worker] = ()
    """Survivors without one."""


def choose(candidates: Candidates) -> Seating:
    reason, size = _size(candidates)
    if size not in (0, candidates.world_size) and candidates.replacements:
        return Seating(Reason.CLAIMS_OUTDATED)
    return _seat(candidates, reason, size) if size else Seating(reason)


def _size(c: Candidates) -> tuple[Reason, int]:
    # However many the ranks are, their terms are of a few kinds.
    terms = list(filter(None, {worker.terms for worker in c.survivors}))
    came = len(c.survivors) + len(c.replacements) + len(c.spares)
    most = min(came - came % c.slices.size if c.slices else came, c.launch_size)
    last_built = max((t.built_size for t in terms), default=0)
    if c.slices and 0 < last_built < c.world_size and most >= last_built:
        return Reason.GROWTH_FAILED, last_built
    if c.slices and c.may_grow and most > c.world_size:
        return Reason.GROWN, most
    if came >= c.world_size:
        return Reason.FILLED, c.world_size
    # Where ranks passed different arguments to `attempts`, the most careful counts.
    if not terms or any(t.shrink_after is None or c.waited < t.shrink_after for t in terms):
        return Reason.AWAITS_REPLACEMENTS, 0
    if c.slices is None:
        return Reason.NO_SLICES, 0
    if most < max(t.min_world_size for t in terms):
        return Reason.BELOW_MINIMUM, 0
    return Reason.SHRUNK, most


def _seat(c: Candidates, reason: Reason, size: int) -> Seating:
    slices = c.slices or Slices(1, 1)
    seats: dict[int, Worker] = {}
    for worker in c.replacements:
        seats[worker.claim.rank] = worker
    holders = list(filter(_has_state, c.survivors))
    others = [worker for worker in c.survivors if not _has_state(worker)]
    # Seats that a survivor without a copy could keep are given away last.
    kept = {worker.claim.rank for worker in others}
    unseated: list[Worker] = []
    for workers in (holders, others):
        to_move: defaultdict[int, deque[Worker]] = defaultdict(deque)
        for worker in workers:
            rank = worker.claim.rank
            place = slices.place(rank, c.world_size)
            if rank < size and rank not in seats and slices.place(rank, size) == place:
                seats[rank] = worker
            else:
                to_move[place].append(worker)
        free = [rank for rank in range(size) if rank not in seats]
        for rank in sorted(free, key=lambda rank: rank in kept):
            if movers := to_move.get(slices.place(rank, size)):
                seats[rank] = movers.popleft()
        unseated += sorted(chain.from_iterable(to_move.values()), key=lambda w: w.claim.rank)
    # The spares of one host get neighbouring ranks, as those of a launch have.
    by_host = sorted(c.spares, key=lambda w: (w.claim.host, w.claim.pid))
    rest = chain(unseated, by_host)
    seated = tuple(seats.get(rank) or next(rest) for rank in range(size))
    return Seating(reason, seated, [w for w in rest if not w.claim.spare])


def _has_state(worker: Worker) -> bool:
    return worker.terms is not None and worker.terms.has_state
