"""Chooses the ranks of an elastic job's next generation. It only reads, and returns its reason.

A tag is made of rank numbers, so a worker whose rank changes loses all its groups. And a worker
that is left without a rank drops its copy of the state, which may be the last one of its shard. So
as few as possible are moved, and those that are moved keep their place within a slice if they can.
Ranks that shared a host, as a tensor-parallel group does, go to spares that share one.
"""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from meshkeeper_proto.model.slices import Slices

from ..state import Job, Worker


@dataclass(frozen=True, slots=True)
class Candidates:
    survivors: Sequence[Worker]
    """Parked workers of the current generation, by rank."""
    replacements: Sequence[Worker]
    """Newcomers that claim a lost rank, and can take no other."""
    spares: Sequence[Worker]
    """In the order in which they are to be used."""
    world_size: int
    launch_size: int
    slices: Slices | None
    waited: float
    """For how many seconds the survivors have waited."""
    may_grow: bool
    hosts: Sequence[str] = ()
    """Of the current generation, by rank."""
    best_spares: int = 0
    """So many at the start of `spares` are equally good."""


class Reason(enum.Enum):
    FILLED = enum.auto()
    SHRUNK = enum.auto()
    GROWN = enum.auto()
    GROWTH_FAILED = enum.auto()
    """The larger generation failed before its first commit, so the job goes back to its size."""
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


def slices_of(job: Job, workers: Iterable[Worker]) -> Slices | None:
    """The slices of the job's default mesh, which its workers know even if the store doesn't."""
    stored = job.record.pins.get(job.name) or job.record.meshes.get(job.name)
    reported = (worker.terms.slices for worker in workers if worker.terms)
    return next(filter(None, reported), None) or Slices.of(stored.mesh if stored else None)


def choose(candidates: Candidates) -> Seating:
    reason, size = _size(candidates)
    if size not in (0, candidates.world_size) and candidates.replacements:
        return Seating(Reason.CLAIMS_OUTDATED)
    return _seat(candidates, reason, size) if size else Seating(reason)


def _size(c: Candidates) -> tuple[Reason, int]:
    # However many the ranks are, their terms are of a few kinds.
    terms = list(filter(None, {worker.terms for worker in c.survivors}))
    came = len(c.survivors) + len(c.replacements) + len(c.spares)
    unit = c.slices.size if c.slices else 1
    most = min(came - came % unit, c.launch_size)
    last_built = max((t.built_size for t in terms), default=0)
    if c.slices and 0 < last_built < c.world_size and most >= last_built and last_built % unit == 0:
        return Reason.GROWTH_FAILED, last_built
    may_grow = c.may_grow and not any(t.forbids_growth for t in terms)
    if c.slices and may_grow and most > c.world_size:
        return Reason.GROWN, most
    # A job that started without some ranks may have had half a slice.
    if came >= c.world_size and (c.world_size % unit == 0 or c.world_size == c.launch_size):
        return Reason.FILLED, c.world_size
    # Where ranks passed different arguments to `attempts`, the most careful counts.
    if not terms or any(t.shrink_after is None or c.waited < t.shrink_after for t in terms):
        return Reason.AWAITS_REPLACEMENTS, 0
    if c.slices is None:
        return Reason.NO_SLICES, 0
    if most < max(1, *(t.min_world_size for t in terms)):
        return Reason.BELOW_MINIMUM, 0
    return Reason.SHRUNK, min(most, c.world_size - c.world_size % unit)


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
    free = [rank for rank in range(size) if rank not in seats]
    seats.update(zip(free, unseated, strict=False))
    seats.update(_keep_together(c, free[len(unseated) :], slices))
    seated = set(seats.values())
    rest = (spare for spare in c.spares if spare not in seated)
    return Seating(reason, tuple(seats.get(rank) or next(rest) for rank in range(size)))


def _keep_together(c: Candidates, free: Sequence[int], slices: Slices) -> dict[int, Worker]:
    """Seats for the sets of ranks that the spares of one host can fill.

    A set is the free ranks that were on one host, or new ranks within the mesh's inner dims.
    """
    sets: defaultdict[str | int, list[int]] = defaultdict(list)
    for rank in free:
        sets[c.hosts[rank] if rank < len(c.hosts) else rank // slices.inner].append(rank)
    by_host: defaultdict[str | int, deque[Worker]] = defaultdict(deque)
    for spare in c.spares[: c.best_spares]:
        by_host[spare.claim.host].append(spare)
    with_survivors = {worker.claim.host for worker in c.survivors}
    seats: dict[int, Worker] = {}
    for former, ranks in sorted(sets.items(), key=lambda item: -len(item[1])):
        hosts = chain([former] * (former in with_survivors), by_host)
        host = next((host for host in hosts if len(by_host.get(host, ())) >= len(ranks)), None)
        if host is not None:
            seats.update((rank, by_host[host].popleft()) for rank in ranks)
            if not by_host[host]:
                del by_host[host]
    return seats


def _has_state(worker: Worker) -> bool:
    return worker.terms is not None and worker.terms.has_state
