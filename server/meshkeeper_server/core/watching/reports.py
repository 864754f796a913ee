"""What one generation's workers have said of their progress, and the probes that ask for more.

A healthy worker sends only its pace. One that has been in an operation for a while says where it
is on all of its groups. So finding one stuck rank among thousands takes only a few probes.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from itertools import islice

from meshkeeper_proto.protocol.messages import Probe, Progress

from ..facts.diagnosis import Cause, Location
from ..facts.lifecycle import Presence
from ..state import Generation, Job
from . import known_waits, paces
from .steps import SEND_COST, TICK_BUDGET, Steps
from .wait_graph import Absence, Scene, Sighting

MAX_REPORTS_PER_SECOND = 20
"""From one worker. The rest are dropped."""

_FLOOD = 200
"""With more reports than this in one tick, others are probably queued behind them."""
_LONGEST_TICK = 0.2
_STACK_SECONDS = 1.0
_NEIGHBOURHOOD = 64
_ABSENCES = {
    Presence.CONNECTED: Cause.PARKED,
    Presence.DISCONNECTED: Cause.DISCONNECTED,
    Presence.LOST: Cause.LOST,
    Presence.LEFT: Cause.LEFT,
}


def location_of(progress: Progress) -> Location | None:
    return Location(progress.stack, progress.user_frame, progress.child) if progress.stack else None


class Reports:
    def __init__(self, job: Job, generation: Generation) -> None:
        self.stuck: dict[int, float] = {}
        """The ranks that are in an operation that stands still, and since when."""
        self.last_operation_at: float | None = None
        """When any rank last started or finished an operation. None if none is known to have."""
        self.paces: dict[int, paces.PaceRecord] = {}
        self._job, self._generation = job, generation
        self._paces_from = float("-inf")
        self._sightings: dict[int, Sighting] = {}
        """Oldest first."""
        self._silent: dict[int, Absence] = {}
        self._located_by_neighbours: dict[int, Location] = {}
        """Of ranks that don't answer. Each is fetched once."""
        self._probes = 0
        self._unanswered: set[int] = set()
        self._unanswered_neighbours: dict[tuple[int, int], int] = {}
        """By the rank that was asked and the pid: whose stack that is."""
        self._second = 0
        self._this_second: dict[int, int] = {}
        self._this_tick = 0

    # ---- Taking them in

    def add(self, rank: int, progress: Progress) -> None:
        now = self._job.now
        if int(now) != self._second:
            self._second, self._this_second = int(now), {}
        count = self._this_second[rank] = self._this_second.get(rank, 0) + 1
        if count > MAX_REPORTS_PER_SECOND:
            return
        if self._silent:
            self._silent.pop(rank, None)
        pace = progress.pace
        if progress.has_operated or (pace and pace.operations):
            self.note_operation(now - progress.still_seconds)
        if pace and now - pace.seconds >= self._paces_from:
            window = self._job.timing.slow_after
            self.paces[rank] = paces.extended(self.paces.get(rank), pace, now, window)
        if progress.replaces_positions:
            self._add_positions(rank, progress)
        elif (about := self._unanswered_neighbours.pop((rank, progress.pid), None)) is not None:
            self._located_by_neighbours[about] = location_of(progress) or Location()

    def note_operation(self, at: float) -> None:
        if self.last_operation_at is None or at > self.last_operation_at:
            self.last_operation_at = at

    def _add_positions(self, rank: int, progress: Progress) -> None:
        now, stall_after = self._job.now, self._job.timing.stall_after
        self._this_tick += 1
        self._located_by_neighbours.pop(rank, None)
        if progress.probe:
            self._unanswered.discard(rank)
        self._forget(rank)
        waited = max((p.pending_seconds for p in progress.positions if p.pending), default=None)
        # A probe finds a healthy rank inside some operation half of the time.
        if waited is not None and (not progress.probe or waited >= min(stall_after / 5, 1.0)):
            self.stuck[rank] = now - waited
        if progress.probe or progress.positions:
            positions = {position.name: position for position in progress.positions}
            self._sightings[rank] = Sighting(
                now, positions, rank in self.stuck, progress.still_seconds, location_of(progress)
            )

    def _forget(self, rank: int) -> None:
        self._sightings.pop(rank, None)
        self.stuck.pop(rank, None)

    def end_tick(self) -> None:
        self._this_tick = 0

    def keep_only_the_stuck(self) -> None:
        self._sightings = {rank: self._sightings[rank] for rank in self.stuck}
        self._located_by_neighbours = {}

    def restart_paces(self) -> None:
        self.paces, self._paces_from = {}, self._job.now

    # ---- Reading them

    def location(self, rank: int) -> Location:
        seen = self._sightings.get(rank)
        return (seen.location if seen else self._located_by_neighbours.get(rank)) or Location()

    def sighting(self, rank: int, not_before: float = float("-inf")) -> Sighting | None:
        seen = self._sightings.get(rank)
        return seen if seen and seen.at >= not_before else None

    def oldest(self, count: int) -> list[int]:
        return list(islice(self._sightings, count))

    def scene(self) -> Steps[Scene]:
        generation = self._generation
        absences = dict(self._silent)
        for rank in [*generation.disconnected, *generation.gone]:
            if absence := self._absence(rank):
                absences[rank] = absence
                self._forget(rank)
            yield 3
        sightings = dict(self._sightings)
        yield len(sightings) // 20
        known = known_waits.of_generation(
            self._job, generation, self.last_operation_at, bool(self.stuck)
        )
        yield sum(wait.group.members.size for wait in known)
        return Scene(self._job.now, len(generation.seats), sightings, absences, known)

    def _absence(self, rank: int) -> Absence | None:
        worker = self._generation.seats[rank]
        if worker.presence is Presence.CONNECTED and not worker.stage.is_parked:
            return None
        return Absence(_ABSENCES[worker.presence], worker.changed_at)

    # ---- Asking for more

    def probe(self, rank: int, stack: bool = False, pid: int = 0) -> None:
        self._probes += 1
        generation = self._generation
        self._job.send(
            generation.seats[rank], Probe(generation.roster.id, self._probes, stack, pid)
        )

    def ask(self, ranks: Iterable[int], with_stack: Container[int]) -> Steps[None]:
        """Probe ranks, and wait until each has answered or counts as silent."""
        job, asked_at = self._job, self._job.now
        self._unanswered, self._unanswered_neighbours = set(), {}
        for rank in dict.fromkeys(ranks):
            if rank in self._silent or self._absence(rank):
                if rank in with_stack and rank not in self._located_by_neighbours:
                    self._ask_a_neighbour(rank)
            elif self._generation.seats[rank].watched:
                self._unanswered.add(rank)
                self.probe(rank, stack=rank in with_stack)
            else:
                self._silent[rank] = Absence(Cause.UNWATCHED, asked_at)
            yield SEND_COST
        yield from self._await_answers(max(job.timing.stall_after / 2, 1.0))
        for rank in list(self._unanswered):
            if rank in self._unanswered:
                self._forget(rank)
                self._silent[rank] = Absence(Cause.SILENT, asked_at)
                if rank in with_stack:
                    self._ask_a_neighbour(rank)
            yield 2
        self._unanswered = set()
        if self._unanswered_neighbours:
            yield from self._await_answers(_STACK_SECONDS)

    def _await_answers(self, seconds: float) -> Steps[None]:
        """Time in which the coordinator was held up, or had a backlog, is no rank's silence."""
        while True:
            before = self._job.now
            yield TICK_BUDGET
            elapsed = min(self._job.now - before, _LONGEST_TICK)
            seconds -= elapsed / 10 if self._this_tick > _FLOOD else elapsed
            if seconds <= 0 or not (self._unanswered or self._unanswered_neighbours):
                return

    def _ask_a_neighbour(self, rank: int) -> None:
        """A worker on the same host can read the stack of one whose interpreter doesn't answer."""
        seats = self._generation.seats
        silent = seats[rank]
        self._located_by_neighbours[rank] = Location()
        if silent.presence is Presence.LEFT or silent.stage.is_parked or not silent.watched:
            return
        for other in range(max(rank - _NEIGHBOURHOOD, 0), min(rank + _NEIGHBOURHOOD, len(seats))):
            answers = other in self._sightings and not self._absence(other)
            if answers and seats[other].claim.host == silent.claim.host:
                self._unanswered_neighbours[other, silent.claim.pid] = rank
                self.probe(other, stack=True, pid=silent.claim.pid)
                return
