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

from ..durable import UNKNOWN_WORKER
from ..facts.diagnosis import Cause, Culprit
from ..facts.job_status import SAMPLE_SIZE
from ..facts.lifecycle import Presence
from ..facts.link_status import LinkedCulprit, LinkedHang, LinkedWait
from ..state import Generation, Job, Worker
from ..steps import SEND_COST, TICK_BUDGET, Steps, collect, those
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
    size: int
    shifted: dict[Ranks, Ranks] = field(default_factory=dict)


def follow(
    job: Job,
    scope: Container[str] | None,
    jobs: Callable[[], Directory],
    links: LinkBoard,
    watches: Watches,
) -> Steps[LinkedHang | None]:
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
        if not (yield from self._add_job(self._name)):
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
        return (yield from self._describe(hang, scene)) if hang else None

    # ---- The common world

    def _add_job(self, name: str) -> Steps[bool]:
        if name not in self._parts and (job := self._jobs().find(name)):
            generation = job.generation or (yield from _ended(job))
            if generation and self._size + len(generation.seats) <= MAX_WORLD_SIZE:
                self._parts[name] = _Part(name, generation, self._size, len(generation.seats))
                self._size += len(generation.seats)
        return name in self._parts

    def _add_link(self, job: str, tag: str) -> Steps[None]:
        instance = self._links.instance(tag)
        if tag in self._instances or instance is None or job not in instance.definition.jobs:
            return
        for name in instance.definition.jobs:
            if not (yield from self._add_job(name)):
                return
        parts = self._parts
        if all(rank < parts[of].size for of, rank in instance.places):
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
            own = yield from reports.scene() if reports else _unwatched(self._parts[name], now)
            scenes[name] = own
            for seen in own.sightings.values() if self._may_see(name) else ():
                for position in seen.positions.values() if seen.is_stuck else ():
                    if position.pending:
                        yield from self._add_link(name, position.name)
                yield 3
        sightings: dict[int, Sighting] = {}
        absences: dict[int, Absence] = {}
        for name, own in scenes.items() if self._instances else ():
            part = self._parts[name]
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
        return (yield from self._within_reach(Scene(now, self._size, sightings, absences)))

    def _translate(self, part: _Part, seen: Sighting) -> Sighting:
        is_visible, positions = self._may_see(part.name), {}
        for name, position in seen.positions.items():
            members = self._members.get(name)
            if members and members.size == position.members.size:
                positions[name] = _renumbered(position if is_visible else _bare(position), members)
            elif is_visible and position.members.highest < part.size:
                if position.members not in part.shifted:
                    part.shifted[position.members] = position.members.shifted(part.first)
                positions[name] = _renumbered(position, part.shifted[position.members])
        is_stuck = seen.is_stuck and any(position.pending for position in positions.values())
        stack = seen.stack if is_visible else ()
        return Sighting(seen.at, positions, is_stuck, seen.still_seconds, stack)

    def _within_reach(self, scene: Scene) -> Steps[Scene]:
        """Another job's waits count only if ours lead to them."""
        graph = yield from waits.build(scene)
        queue = yield from those(graph.inside, lambda n: n < self._parts[self._name].size)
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
        yield from graph.clear()
        sightings: dict[int, Sighting] = {}
        for number, seen in scene.sightings.items():
            sightings[number] = seen if number in reached else replace(seen, is_stuck=False)
            yield 2
        away = yield from those(scene.absences, reached.__contains__)
        absences = {number: scene.absences[number] for number in away}
        return replace(scene, sightings=sightings, absences=absences)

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
            awaited = yield from those(awaited, lambda of: not self._has_answered(of, asked_at))

    def _has_answered(self, member: Member, since: float) -> bool:
        reports = self._watches.reports_of(member[0], self._parts[member[0]].generation)
        return reports is not None and reports.has_heard(member[1], since)

    def _describe(self, hang: hangs.Hang, scene: Scene) -> Steps[LinkedHang]:
        def members(numbers: Iterable[int]) -> Steps[tuple[Member, ...]]:
            return collect(map(self._member, numbers))

        def wait(waiting: tuple[Member, ...], group: Position, operation: Operation) -> LinkedWait:
            instance, peer = self._instances.get(group.name), operation.peer
            return LinkedWait(
                waiting,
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
            culprits.append(LinkedCulprit(member, details, started and wait((member,), *started)))
        chain = []
        for step in hang.chain:
            waited = wait((yield from members(step.waiting)), step.group, step.operation)
            awaited = yield from members(step.awaited)
            chain.append(replace(waited, awaited=awaited, obstacle=step.obstacle))
        all_culprits = yield from members(hang.culprits)
        blocked = yield from members(hang.blocked)
        return LinkedHang(
            hang.verdict, hang.since, all_culprits, tuple(culprits), blocked, tuple(chain)
        )


def _ended(job: Job) -> Steps[Generation | None]:
    """Stands for the last generation of a job whose workers are all out of reach."""
    if (roster := job.record.roster) is None:
        return None
    size = len(roster.workers)
    claims = (Claim(job.name, r, size, roster.hosts[r], roster.pids[r]) for r in range(size))
    seats = yield from collect(Worker(UNKNOWN_WORKER, c, job, Presence.LOST) for c in claims)
    return Generation(roster, list(seats), gone=dict(enumerate(seats)))


def _unwatched(part: _Part, now: float) -> Steps[Scene]:
    """Of a job that has reported no progress."""
    gone = part.generation.gone.copy()  # The job goes on between the steps.
    lost = yield from those(gone, lambda rank: gone[rank].presence is Presence.LOST)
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
