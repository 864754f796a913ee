"""Works out what the other workers of a bundle say, from what its first worker was read to say.

This is only a short cut. Where it would be costly, or anything is amiss, it gives up, and the
worker's own message is put together and read as any other.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import InvalidMeshError
from ..model.identity import Identity
from ..model.ranks import Ranks
from ..model.text import printable
from . import messages as m
from . import progress
from .bundles import Other
from .reader import QUICK_RANKS

_MOST_KEPT = 1 << 17


class _GiveUp(Exception):
    pass


class BundleReader:
    """A group's members are on many nodes, so each shifted list is worked out once and kept."""

    def __init__(self) -> None:
        self._identities: dict[tuple[str, int], Identity] = {}
        self._members: dict[tuple[object, int], Ranks] = {}
        self._hashed = 0

    def read(self, first: m.FromWorker, other: Other) -> m.FromWorker | None:
        self._hashed = 0
        try:
            if isinstance(first, m.Report):
                return self._report(first, other.shifts)
            if isinstance(first, m.Progress):
                return self._progress(first, other)
            if isinstance(first, m.MeshRequest):
                head = first.request, first.name, first.definition, first.site, first.turn
                return m.MeshRequest(*head, self._wants(first.wants, other.shifts), first.template)
            if isinstance(first, m.Acquire):
                wants = self._wants(first.wants, other.shifts)
                return m.Acquire(first.request, wants, first.mesh, first.site, first.turn)
            if isinstance(first, m.Hello):
                return self._hello(first, other)
        # `zip` raises the last if some of the first worker's groups were left unread.
        except (_GiveUp, InvalidMeshError, ValueError):
            pass
        return None

    def _hello(self, first: m.Hello, other: Other) -> m.Hello:
        c, (rank, pid) = first.claim, other.numbers
        if rank >= c.world_size or pid >= 2**32:
            raise _GiveUp
        launch = c.run_id, c.launch_id, c.node, c.release, None if c.launch_rank is None else rank
        return m.Hello(
            first.epoch,
            m.Claim(c.job, rank, c.world_size, c.host, pid, *launch, c.spare, c.watch_only),
            first.generation,
            first.parked,
            first.recovering,
            first.join,
            first.report and self._report(first.report, other.shifts),
            first.generation_number,
            first.watched,
            first.terms,
            printable(other.texts[0]),
        )

    def _wants(self, wants: m.Wants, shifts: Sequence[int]) -> m.Wants:
        pairs = zip(wants, shifts, strict=True)
        return tuple([(self._identity(w[0], shift), w[1]) if shift else w for w, shift in pairs])

    def _report(self, first: m.Report, shifts: Sequence[int]) -> m.Report:
        if not any(shifts):
            return first
        pairs = zip(first.groups, shifts, strict=True)
        states = [self._state(state, shift) if shift else state for state, shift in pairs]
        return m.Report(tuple(states), first.standing, first.hits)

    def _state(self, first: m.GroupState, shift: int) -> m.GroupState:
        rest = first.reason, first.traffic, first.culprits, first.connected
        return m.GroupState(
            self._identity(first.identity, shift), first.consumed, first.phase, *rest
        )

    def _identity(self, first: Identity, shift: int) -> Identity:
        identity = self._identities.get((first.key, shift))
        if identity is None:
            self._hashed += first.ranks.size
            if self._hashed > QUICK_RANKS:
                raise _GiveUp
            if len(self._identities) >= _MOST_KEPT:
                self._identities.clear()
            identity = Identity(
                _shifted(first.ranks, shift), first.backend, first.options, first.lane
            )
            self._identities[first.key, shift] = identity
        return identity

    def _progress(self, first: m.Progress, other: Other) -> m.Progress:
        probe, operations = other.numbers
        still, seconds, working, *pending = other.seconds
        pace = first.pace and progress.pace_of(
            seconds, working, operations, first.pace.signature, first.pace.laps
        )
        rows = zip(first.positions, other.texts, other.shifts, pending, strict=True)
        positions = tuple([self._position(*row) for row in rows]) if pending else ()
        own = probe, positions, pace, first.stack, progress.check_seconds(still), first.pid
        rest = first.has_operated, first.exiting, first.meshes
        return m.Progress(first.generation, *own, first.user_frame, first.child, *rest)

    def _position(self, first: m.Position, name: str, shift: int, waited: float) -> m.Position:
        if not shift and name == first.name and waited == first.pending_seconds:
            return first
        return m.Position(
            progress.short(name),
            first.description,
            self._shifted_members(first.members, shift) if shift else first.members,
            first.started,
            first.recent,
            first.pending,
            progress.check_seconds(waited),
        )

    def _shifted_members(self, first: Ranks, shift: int) -> Ranks:
        members = self._members.get((first.blocks, shift))
        if members is None:
            if len(self._members) >= _MOST_KEPT // 8:
                self._members.clear()
            members = self._members[first.blocks, shift] = _shifted(first, shift)
        return members


def _shifted(ranks: Ranks, shift: int) -> Ranks:
    if len(ranks.blocks) > 1:
        raise _GiveUp
    return ranks.shifted(shift)
