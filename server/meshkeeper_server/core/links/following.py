"""Follows a job's waits across its links, when someone asks for its diagnosis.

A job's own watch stops at a link, since an engine that waits for its next weights is no trouble.
Here the jobs that its waits lead to are put side by side, as if they were one world, and the same
rule finds the culprits. Of a job that the reader may not see, only its members' part in the link
is looked at, so the search ends at them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.model.link import Member
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Claim, Operation, Position, Probe

from ..diagnosis import Cause, Culprit
from ..durable import UNKNOWN_WORKER
from ..lifecycle import Presence
from ..link_status import LinkedCulprit, LinkedHang, LinkedWait
from ..state import Generation, Job, Worker
from ..status import SAMPLE_SIZE
from ..steps import SEND_COST, TICK_BUDGET, Steps
from ..watching import hangs, waits
from ..watching.waits import Absence, Scene, Sighting
from ..watching.watches import Watches
from .board import LinkBoard
from .state import Directory, Instance

_ANSWER_SECONDS = 1.5
_MOST_ROUNDS = 4
_PROBE_ID = 2**63


@dataclass(eq=False, slots=True)
class _Part:
    """One job's share of the common world."""

    name: str
    generation: Generation
    first: int
    """The number that its rank 0 has there."""
    shifted: dict[Ranks, Ranks] = field(default_factory=dict)


class Follower:
    def __init__(
        self,
        job: Job,
        scope: Container[str] | None,
        jobs: Callable[[], Directory],
        links: LinkBoard,
        watches: Watches,
    ) -> None:
        self._name, self._stall_after, self._began = job.name, job.timing.stall_after, job.now
        self._scope, self._jobs, self._links, self._watches = scope, jobs, links, watches
        self._parts: dict[str, _Part] = {}
        self._size = 0
        self._instances: dict[str, Instance] = {}
        """By tag."""
        self._members: dict[str, Ranks] = {}
        """Likewise."""
        self._asked: dict[int, tuple[float, bool]] = {}
        """When, and whether for its stack too."""

    def follow(self) -> Steps[LinkedHang | None]:
        """None unless the job has waited on a link for long, and somebody is to blame."""
        if not self._add_job(self._name):
            return None
        for round_ in range(_MOST_ROUNDS + 1):
            scene = yield from self._scene()
            if len(self._parts) == 1:
                return None
            finding = yield from hangs.find(scene, self._stall_after)
            hang = finding.hang
            named = list(islice(hang.culprits, SAMPLE_SIZE)) if hang else []
            unasked = [n for n in (*finding.due, *finding.doubted) if n not in self._asked]
            unasked += (n for n in named if not self._asked.get(n, (0, False))[1])
            if not unasked or round_ == _MOST_ROUNDS:
                break
            yield from self._ask(unasked, with_stack=named)
        return self._describe(hang, scene) if hang else None

    # ---- The common world

    def _add_job(self, name: str) -> bool:
        job = self._jobs().find(name)
        generation = job and (job.generation or _ended(job))
        fits = generation and self._size + len(generation.seats) <= MAX_WORLD_SIZE
        if name not in self._parts and generation and fits:
            self._parts[name] = _Part(name, generation, self._size)
            self._size += len(generation.seats)
        return name in self._parts

    def _add_link(self, job: str, tag: str) -> None:
        instance = self._links.instance(tag)
        if tag in self._instances or instance is None or job not in instance.definition.jobs:
            return
        if all(map(self._add_job, instance.definition.jobs)):
            parts = self._parts
            if all(rank < len(parts[of].generation.seats) for of, rank in instance.places):
                self._instances[tag] = instance
                self._members[tag] = Ranks.of(parts[of].first + r for of, r in instance.places)

    def _may_see(self, job: str) -> bool:
        return self._scope is None or job in self._scope

    def _member(self, number: int) -> Member:
        parts = list(self._parts.values())
        part = parts[bisect_right(parts, number, key=lambda part: part.first) - 1]
        return part.name, number - part.first

    def _scene(self) -> Steps[Scene]:
        now, scenes = self._jobs().now, {}
        while name := next((name for name in self._parts if name not in scenes), None):
            reports = self._watches.reports_of(name, self._parts[name].generation)
            own = (yield from reports.scene()) if reports else _unwatched(self._parts[name], now)
            scenes[name] = own
            for seen in own.sightings.values() if self._may_see(name) else ():
                for position in seen.positions.values() if seen.is_stuck else ():
                    if position.pending:
                        self._add_link(name, position.name)
                yield 3
        sightings: dict[int, Sighting] = {}
        absences: dict[int, Absence] = {}
        for name, own in scenes.items() if self._instances else ():
            part = self._parts[name]
            absences |= {part.first + rank: away for rank, away in own.absences.items()}
            for rank, seen in own.sightings.items():
                # A stuck rank says when it moves on. Any other's word may be long out of date.
                if seen.is_stuck or seen.at >= self._began:
                    sightings[part.first + rank] = self._translate(part, seen)
                    yield 10 * len(seen.positions)
        for number, (asked_at, _) in self._asked.items():
            seen_at = sightings[number].at if number in sightings else float("-inf")
            if seen_at < asked_at and number not in absences:
                job, rank = self._member(number)
                is_watched = self._parts[job].generation.seats[rank].watched
                absences[number] = Absence(Cause.SILENT if is_watched else Cause.UNWATCHED, now)
                sightings.pop(number, None)
        return (yield from self._within_reach(Scene(now, self._size, sightings, absences)))

    def _translate(self, part: _Part, seen: Sighting) -> Sighting:
        is_visible, positions = self._may_see(part.name), {}
        for name, position in seen.positions.items():
            members = self._members.get(name)
            if members and members.size == position.members.size:
                positions[name] = _renumbered(position if is_visible else _bare(position), members)
            elif is_visible and position.members.highest < len(part.generation.seats):
                if position.members not in part.shifted:
                    shifted = Ranks.of(part.first + r for r in position.members.sequence())
                    part.shifted[position.members] = shifted
                positions[name] = _renumbered(position, part.shifted[position.members])
        is_stuck = seen.is_stuck and any(position.pending for position in positions.values())
        stack = seen.stack if is_visible else ()
        return Sighting(seen.at, positions, is_stuck, seen.still_seconds, stack)

    def _within_reach(self, scene: Scene) -> Steps[Scene]:
        """Another job's waits count only if ours lead to them."""
        graph = yield from waits.build(scene)
        size = len(self._parts[self._name].generation.seats)
        queue = [number for number in graph.inside if number < size]
        reached, nodes = set(queue), set()
        while queue:
            for node in graph.inside.get(queue.pop(), ()):
                if node not in nodes:
                    nodes.add(node)
                    new = {*node.awaited, *node.waiting} - reached
                    reached |= new
                    queue += new
                    yield len(node.awaited) + len(node.waiting)
        sightings = {
            number: seen if number in reached else replace(seen, is_stuck=False)
            for number, seen in scene.sightings.items()
        }
        absences = {number: away for number, away in scene.absences.items() if number in reached}
        return replace(scene, sightings=sightings, absences=absences)

    # ---- Asking and answering

    def _ask(self, numbers: Iterable[int], with_stack: Container[int]) -> Steps[None]:
        asked_at, awaited = self._jobs().now, []
        for number in dict.fromkeys(numbers):
            name, rank = self._member(number)
            generation, stack = self._parts[name].generation, number in with_stack
            self._asked[number] = asked_at, stack
            if (seat := generation.seats[rank]).stream and seat.watched:
                probe = Probe(generation.roster.id, _PROBE_ID, stack and self._may_see(name))
                # Changing a job would first do all the rest of its current event, in one step.
                while (job := self._jobs().find(name)) and job.unfinished:
                    yield TICK_BUDGET
                self._jobs().change(name).send(seat, probe)
                awaited.append((name, rank))
            yield SEND_COST
        deadline = self._jobs().now + _ANSWER_SECONDS
        while awaited and self._jobs().now < deadline:
            yield TICK_BUDGET
            awaited = [member for member in awaited if not self._has_answered(member, asked_at)]

    def _has_answered(self, member: Member, since: float) -> bool:
        reports = self._watches.reports_of(member[0], self._parts[member[0]].generation)
        return reports is not None and reports.has_heard(member[1], since)

    def _describe(self, hang: hangs.Hang, scene: Scene) -> LinkedHang:
        def members(numbers: Iterable[int]) -> tuple[Member, ...]:
            return tuple(map(self._member, numbers))

        def wait(waiting: Iterable[int], group: Position, operation: Operation) -> LinkedWait:
            instance, peer = self._instances.get(group.name), operation.peer
            return LinkedWait(
                members(waiting),
                operation,
                instance.definition.name if instance else "",
                group.description,
                None if peer is None else self._member(peer),
            )

        culprits = []
        for number, cause in islice(hang.culprits.items(), SAMPLE_SIZE):
            name, rank = member = self._member(number)
            seen, details = scene.sightings.get(number), None
            if self._may_see(name):
                claim = self._parts[name].generation.seats[rank].claim
                details = Culprit(claim, cause or Cause.SILENT, seen.stack if seen else ())
            started = hang.operations.get(number)
            culprits.append(LinkedCulprit(member, details, started and wait([number], *started)))
        chain = tuple(
            replace(
                wait(step.waiting, step.group, step.operation),
                awaited=members(step.awaited),
                obstacle=step.obstacle,
            )
            for step in hang.chain
        )
        all_culprits, blocked = members(hang.culprits), members(hang.blocked)
        return LinkedHang(hang.verdict, hang.since, all_culprits, tuple(culprits), blocked, chain)


def _ended(job: Job) -> Generation | None:
    """Stands for the last generation of a job whose workers are all out of reach."""
    if (roster := job.record.roster) is None:
        return None
    size = len(roster.workers)
    claims = (Claim(job.name, r, size, roster.hosts[r], roster.pids[r]) for r in range(size))
    seats = [Worker(UNKNOWN_WORKER, claim, job, Presence.LOST) for claim in claims]
    return Generation(roster, seats, gone=dict(enumerate(seats)))


def _unwatched(part: _Part, now: float) -> Scene:
    """Of a job that has reported no progress."""
    lost = (rank for rank, seat in part.generation.gone.items() if seat.presence is Presence.LOST)
    return Scene(now, 0, {}, dict.fromkeys(lost, Absence(Cause.LOST, now)))


def _bare(position: Position) -> Position:
    """Without what it says of the job's code."""
    pending = tuple(replace(operation, site="") for operation in position.pending)
    recent = tuple(replace(operation, site="") for operation in position.recent)
    return replace(position, pending=pending, recent=recent)


def _renumbered(position: Position, members: Ranks) -> Position:
    def renumber(operation: Operation) -> Operation:
        before = position.members.sequence() if operation.peer is not None else ()
        if operation.peer not in before:
            return replace(operation, peer=None)
        return replace(operation, peer=members.sequence()[before.index(operation.peer)])

    return replace(position, members=members, pending=tuple(map(renumber, position.pending)))
