"""Follows a job's waits across its links, when someone asks for its diagnosis.

A job's own watch probes no other job, and stops at an operation on a link, since an engine that
waits for its next weights is no trouble.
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

from ..durable import UNKNOWN_WORKER
from ..facts.diagnosis import Cause, Culprit, Diagnosis, Location, Numbering
from ..facts.job_status import SAMPLE_SIZE
from ..facts.lifecycle import Presence
from ..links.board import LinkBoard
from ..links.state import Directory, Instance
from ..state import Generation, Job, Worker
from . import hangs, link_requests, wait_graph
from .steps import SEND_COST, TICK_BUDGET, Steps
from .wait_graph import Absence, KnownWait, Scene, Sighting
from .watches import Watches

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
    size: int
    shifted: dict[Ranks, Ranks] = field(default_factory=dict)


def follow(
    job: Job,
    scope: Container[str] | None,
    jobs: Callable[[], Directory],
    links: LinkBoard,
    watches: Watches,
) -> Steps[Diagnosis | None]:
    """None unless the job has waited on a link for long, and somebody is to blame."""
    return _Follower(job, scope, jobs, links, watches).follow()


class _Follower:
    def __init__(
        self,
        job: Job,
        scope: Container[str] | None,
        jobs: Callable[[], Directory],
        links: LinkBoard,
        watches: Watches,
    ) -> None:
        self._name, self._timing, self._began = job.name, job.timing, job.now
        self._scope, self._jobs, self._links, self._watches = scope, jobs, links, watches
        self._parts: dict[str, _Part] = {}
        self._size = 0
        self._instances: dict[str, Instance] = {}
        """The links that the waits cross, by tag."""
        self._members: dict[str, Ranks] = {}
        """The members of each of those links."""
        self._asked: dict[int, tuple[float, bool]] = {}
        """When each rank was probed, and whether for its stack too."""

    def follow(self) -> Steps[Diagnosis | None]:
        if not self._add_job(self._name):
            return None
        for round_ in range(_MOST_ROUNDS + 1):
            scene, numbering = yield from self._scene()
            if not numbering.firsts:
                return None
            finding = yield from hangs.find(scene, self._timing)
            hang = finding.hang
            named = list(islice(hang.culprits, SAMPLE_SIZE)) if hang else []
            unasked = [n for n in (*finding.due, *finding.doubted) if n not in self._asked]
            unasked += (
                n for n in named if n < self._size and not self._asked.get(n, (0, False))[1]
            )
            if not unasked or round_ == _MOST_ROUNDS:
                break
            yield from self._ask(unasked, with_stack=named)
        if hang is None:
            return None
        return hang.diagnosis((self._culprit(hang, number, scene) for number in named), numbering)

    # ---- The common world

    def _add_job(self, name: str) -> bool:
        if name not in self._parts and (job := self._jobs().find(name)):
            generation = job.generation or _ended(job)
            if generation and self._size + len(generation.seats) <= MAX_WORLD_SIZE:
                self._parts[name] = _Part(name, generation, self._size, len(generation.seats))
                self._size += len(generation.seats)
        return name in self._parts

    def _add_link(self, job: str, tag: str) -> None:
        instance = self._links.instance(tag)
        if tag in self._instances or instance is None or job not in instance.definition.jobs:
            return
        for name in instance.definition.jobs:
            if not self._add_job(name):
                return
        parts = self._parts
        if all(rank < parts[of].size for of, rank in instance.places):
            self._instances[tag] = instance
            self._members[tag] = Ranks.of(parts[of].first + r for of, r in instance.places)

    def _add_asked_jobs(self, name: str) -> None:
        """Add the running jobs that are named by the links which a job asks for."""
        for link in self._links.awaited_by(name):
            for other in link.definition.jobs if link.definition else ():
                if self._may_see(other) and self._jobs().world_size(other):
                    self._add_job(other)

    def _may_see(self, job: str) -> bool:
        return self._scope is None or job in self._scope

    def _member(self, number: int) -> Member:
        parts = list(self._parts.values())
        part = parts[bisect_right(parts, number, key=lambda part: part.first) - 1]
        return part.name, number - part.first

    def _scene(self) -> Steps[tuple[Scene, Numbering]]:
        now, scenes = self._jobs().now, {}
        while name := next((name for name in self._parts if name not in scenes), None):
            reports = self._watches.reports_of(name, self._parts[name].generation)
            own = (yield from reports.scene()) if reports else _unwatched(self._parts[name], now)
            scenes[name] = own
            if self._may_see(name):
                self._add_asked_jobs(name)
            for seen in own.sightings.values() if self._may_see(name) else ():
                for position in seen.positions.values() if seen.is_stuck else ():
                    if position.pending:
                        self._add_link(name, position.name)
                yield 3
        sightings: dict[int, Sighting] = {}
        absences: dict[int, Absence] = {}
        known: list[KnownWait] = []
        for name, own in scenes.items():
            part = self._parts[name]
            if self._may_see(name):
                known += (_shifted(wait, part.first) for wait in own.known_waits)
            for rank, away in own.absences.items():
                absences[part.first + rank] = away
                yield 1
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
            yield 2
        scene = Scene(now, self._size, sightings, absences, known)
        sizes = {name: part.size for name, part in self._parts.items()}
        scene, numbering = link_requests.add_to(
            scene, sizes, self._jobs(), self._links, self._scope
        )
        return (yield from self._within_reach(scene)), numbering

    def _translate(self, part: _Part, seen: Sighting) -> Sighting:
        is_visible, positions = self._may_see(part.name), {}
        for name, position in seen.positions.items():
            members = self._members.get(name)
            if members and members.size == position.members.size:
                named = replace(
                    position, description=f"link {self._instances[name].definition.name}"
                )
                positions[name] = _renumbered(named if is_visible else _bare(named), members)
            elif is_visible and position.members.highest < part.size:
                if position.members not in part.shifted:
                    part.shifted[position.members] = position.members.shifted(part.first)
                positions[name] = _renumbered(position, part.shifted[position.members])
        is_stuck = seen.is_stuck and any(position.pending for position in positions.values())
        location = seen.location if is_visible else None
        return Sighting(seen.at, positions, is_stuck, seen.still_seconds, location)

    def _within_reach(self, scene: Scene) -> Steps[Scene]:
        """Another job's waits count only if ours lead to them."""
        graph = yield from wait_graph.build(scene)
        queue = [number for number in graph.inside if number < self._parts[self._name].size]
        reached, nodes = set(queue), set()
        while queue:
            yield 1
            for node in graph.inside.get(queue.pop(), ()):
                if node not in nodes:
                    nodes.add(node)
                    new = {*node.awaited, *node.waiting} - reached
                    reached |= new
                    queue += new
                    yield len(node.awaited) + len(node.waiting)
        sightings: dict[int, Sighting] = {}
        for number, seen in scene.sightings.items():
            sightings[number] = seen if number in reached else replace(seen, is_stuck=False)
            yield 2
        absences = {number: away for number, away in scene.absences.items() if number in reached}
        known = [wait for wait in scene.known_waits if not reached.isdisjoint(wait.waiting)]
        return replace(scene, sightings=sightings, absences=absences, known_waits=known)

    # ---- Asking and answering

    def _ask(self, numbers: Iterable[int], with_stack: Container[int]) -> Steps[None]:
        asked_at, awaited = self._jobs().now, list[Member]()
        for number in dict.fromkeys(numbers):
            name, rank = self._member(number)
            generation, stack = self._parts[name].generation, number in with_stack
            self._asked[number] = asked_at, stack
            if (seat := generation.seats[rank]).stream and seat.watched:
                probe = Probe(generation.roster.id, _PROBE_ID, stack and self._may_see(name))
                self._jobs().change(name).send(seat, probe)
                awaited.append((name, rank))
            yield SEND_COST
        deadline = self._jobs().now + _ANSWER_SECONDS
        while awaited and self._jobs().now < deadline:
            yield TICK_BUDGET
            awaited = [member for member in awaited if not self._has_answered(member, asked_at)]

    def _has_answered(self, member: Member, since: float) -> bool:
        reports = self._watches.reports_of(member[0], self._parts[member[0]].generation)
        return reports is not None and reports.sighting(member[1], since) is not None

    def _culprit(self, hang: hangs.Hang, number: int, scene: Scene) -> Culprit:
        cause, operation = hang.culprits[number] or Cause.SILENT, hang.operations.get(number)
        if number >= self._size:
            return Culprit(number, cause, operation=operation)
        name, rank = self._member(number)
        if not self._may_see(name):
            return Culprit(number, cause if operation else Cause.FOREIGN, operation=operation)
        seen, worker = scene.sightings.get(number), self._parts[name].generation.seats[rank].claim
        return Culprit(number, cause, worker, (seen and seen.location) or Location(), operation)


def _ended(job: Job) -> Generation | None:
    """Stands for the last generation of a job whose workers are all out of reach."""
    if (roster := job.record.roster) is None:
        return None
    size = len(roster.workers)
    claims = (Claim(job.name, r, size, roster.hosts[r], roster.pids[r]) for r in range(size))
    seats = [Worker(UNKNOWN_WORKER, claim, job, Presence.LOST) for claim in claims]
    return Generation(roster, seats, gone=dict(enumerate(seats)))


def _unwatched(part: _Part, now: float) -> Scene:
    """The scene of a job that has no watch, because it has ended."""
    lost = [rank for rank, seat in part.generation.gone.items() if seat.presence is Presence.LOST]
    return Scene(now, 0, {}, dict.fromkeys(lost, Absence(Cause.LOST, now)))


def _shifted(wait: KnownWait, first: int) -> KnownWait:
    waiting, awaited = ([first + rank for rank in some] for some in (wait.waiting, wait.awaited))
    return replace(wait, waiting=waiting, awaited=awaited)


def _bare(position: Position) -> Position:
    """A position without its call sites, for a reader who may not see its job."""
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
