"""The rule that follows waits from group to group, to the ranks that wait for nobody or a cycle.

A rank that is stuck in an operation is never blamed for keeping others waiting: the search goes on
to the ranks that it waits for. Where several things are wrong, the first of these is the verdict:

1. `mismatch`: ranks have started different operations at one position of a group.
2. `lost`: an awaited rank is gone.
3. `mismatch`: ranks wait for each other in a cycle.
4. `stalled`: an awaited rank stands still outside any operation, or doesn't answer.
5. `stalled`, only after much longer: the awaited ranks are busy with other operations, or every
   member has started the operation. A pipeline that fills and a huge transfer look like that too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import Cause, Obstacle, OperationWait, Verdict
from ..facts.job_status import SAMPLE_SIZE
from ..steps import Steps, ascending, pieces, those
from . import cycles, waits
from .waits import Scene, WaitGraph, WaitNode

PATIENCE = 6
"""How many times `stall_after` a wait must last for rule 5."""
LONGEST_CHAIN = 6
_MOST_DOUBTED = 256
# Peers can see a connection close a little before the coordinator does.
_NEWS_DELAY = 1.0
_GONE = (Cause.LOST, Cause.LEFT, Cause.PARKED)


@dataclass(frozen=True, slots=True)
class Hang:
    verdict: Verdict
    since: float
    culprits: Mapping[int, Cause | None]
    """By rank, ascending. None for a rank that has yet to be asked, and may be innocent."""
    blocked: tuple[int, ...]
    chain: tuple[OperationWait, ...]
    witnesses: frozenset[int]
    """The ranks on whose word the chain and the first few culprits rest."""
    operations: Mapping[int, tuple[Position, Operation]] = field(default_factory=dict)
    """In a mismatch: what the first few culprits have started."""
    bystanders: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    hang: Hang | None
    due: Sequence[int]
    """Awaited ranks that were never asked, or may have stood still for long enough by now."""
    doubted: Sequence[int]
    """Ranks in an operation that needs nobody: one may have left it, and then frozen."""


def find(scene: Scene, stall_after: float) -> Steps[Finding]:
    search = _Search(scene, (yield from waits.build(scene)), stall_after)
    yield from search.sort_awaited_ranks()
    hang = None
    for rule in (search.difference, search.loss, search.cycle, search.stall, search.long_wait):
        if search.old and (hang := (yield from rule())):
            break
    finding = Finding(hang, search.due, list(search.doubted()))
    yield from search.graph.clear()
    return finding


class _Search:
    def __init__(self, scene: Scene, graph: WaitGraph, stall_after: float) -> None:
        self.scene, self.graph, self.stall_after = scene, graph, stall_after
        self.old = [node for node in graph.nodes if scene.now - node.since >= stall_after]
        self.suspects: dict[int, Cause | None] = {}
        """Awaited ranks that wait for nobody, and don't move."""
        self.due: list[int] = []

    def sort_awaited_ranks(self) -> Steps[None]:
        scene, stall_after = self.scene, self.stall_after
        overdue: dict[int, Cause | None] = {}
        recent: dict[int, Cause | None] = {}
        cut_off: dict[int, Cause | None] = {}
        for rank, nodes in self.graph.needed_by.items():
            yield 1
            if rank in self.graph.inside:
                continue
            yield 3 + len(nodes) // 8
            since = min(node.since for node in nodes)
            is_overdue = scene.now - since >= stall_after
            if absence := scene.absences.get(rank):
                # The job went on without the coordinator hearing from this rank, so it may well be
                # waiting like the others.
                was_away = absence.since < since - stall_after or absence.cause is Cause.UNWATCHED
                if is_overdue:
                    (cut_off if was_away else overdue)[rank] = absence.cause
            elif (sighting := scene.sightings.get(rank)) is None:
                self.due.append(rank)
                if is_overdue:
                    overdue[rank] = None
            elif sighting.still_seconds >= stall_after:
                (overdue if is_overdue else recent)[rank] = Cause.IDLE
            elif sighting.still_seconds + scene.now - sighting.at >= stall_after:
                self.due.append(rank)
        self.suspects = overdue | recent if overdue else cut_off

    def doubted(self) -> Iterable[int]:
        ends = sorted((n for n in self.old if not n.awaited), key=lambda node: len(node.waiting))
        return islice(chain.from_iterable(node.waiting for node in ends), _MOST_DOUBTED)

    # ---- The rules

    def difference(self) -> Steps[Hang | None]:
        node = next((node for node in self.old if node.obstacle is Obstacle.DIFFERENT), None)
        if node is None:
            return None
        culprits = dict.fromkeys(node.awaited, Cause.DIFFERS)
        hang = yield from self._hang(Verdict.MISMATCH, culprits, [node], [node])
        operations = {
            rank: (node.group, operation)
            for rank in islice(hang.culprits, SAMPLE_SIZE)
            if (operation := waits.counterpart(self.scene, node, rank))
        }
        agreeing = yield from those(node.waiting, lambda rank: rank not in culprits)
        usual = waits.counterpart(self.scene, node, agreeing[0]) if agreeing else None
        shown = replace(node, waiting=agreeing, operation=usual) if usual else node
        return replace(hang, chain=((yield from shown.as_wait()),), operations=operations)

    def loss(self) -> Steps[Hang | None]:
        # An operation with a dead peer fails, and the ranks that were in it then stop, leave or
        # park. It is those that the rest of the job is left waiting for.
        scene, suspects = self.scene, self.suspects
        stopped_at = {}
        for rank, cause in suspects.items():
            if cause is Cause.IDLE:
                stopped_at[rank] = scene.sightings[rank].at - scene.sightings[rank].still_seconds
            elif cause in (Cause.LEFT, Cause.PARKED):
                stopped_at[rank] = scene.absences[rank].since
            yield 1
        first_stop = min(stopped_at.values(), default=float("inf"))
        lost: dict[int, Cause | None] = {}
        for rank, absence in scene.absences.items():
            stopped_others = -_NEWS_DELAY <= first_stop - absence.since <= self.stall_after
            if absence.cause is Cause.LOST and (rank in suspects or stopped_others):
                lost[rank] = absence.cause
            yield 1
        away = yield from those(suspects.items(), lambda suspect: suspect[1] in _GONE)
        gone = lost or dict(away)
        if not gone:
            return None
        ends = yield from self._awaiting([*gone, *stopped_at])
        hang = yield from self._hang(Verdict.LOST, gone, ends)
        return replace(hang, bystanders=(yield from ascending(stopped_at.keys() - gone.keys())))

    def cycle(self) -> Steps[Hang | None]:
        # A receive from anyone is part of a deadlock only if no rank at all is free to send.
        nobody_is_free = self.graph.needed_by.keys() <= self.graph.inside.keys()
        nodes = [node for node in self.old if nobody_is_free or not node.takes_anyone]
        cycle = yield from cycles.shortest(self.graph, nodes)
        if not cycle:
            return None
        ranks = [rank for _, rank in cycle]
        # Each operation is entered by the rank that the one before it awaits.
        entered = dict(zip([ranks[-1], *ranks[:-1]], (node for node, _ in cycle), strict=True))
        path = [node for node, _ in cycle]
        culprits = dict.fromkeys(ranks, Cause.IN_CYCLE)
        hang = yield from self._hang(Verdict.MISMATCH, culprits, path, path[:LONGEST_CHAIN])
        operations, links = {}, []
        for rank in islice(hang.culprits, SAMPLE_SIZE):
            node = entered[rank]
            operations[rank] = (
                node.group,
                waits.counterpart(self.scene, node, rank) or node.operation,
            )
        for (rank, node), awaited in islice(
            zip(entered.items(), ranks, strict=True), LONGEST_CHAIN
        ):
            own = waits.counterpart(self.scene, node, rank) or node.operation
            links.append(OperationWait((rank,), (awaited,), node.group, own, node.obstacle))
        return replace(hang, chain=tuple(links), operations=operations)

    def stall(self) -> Steps[Hang | None]:
        if not self.suspects:
            return None
        ends = yield from self._awaiting(self.suspects)
        return (yield from self._hang(Verdict.STALLED, self.suspects, ends))

    def long_wait(self) -> Steps[Hang | None]:
        ancient = [n for n in self.old if self.scene.now - n.since >= PATIENCE * self.stall_after]
        old = set(self.old)
        busy: dict[int, Cause | None] = {}
        for node in ancient:
            for rank in node.awaited:
                if old.isdisjoint(self.graph.inside.get(rank, ())):
                    absence = self.scene.absences.get(rank)
                    busy[rank] = absence.cause if absence else Cause.BUSY
                yield 2
        ends = yield from self._awaiting(busy)
        ends = ends or [n for n in ancient if n.obstacle is Obstacle.NONE]
        return (yield from self._hang(Verdict.STALLED, busy, ends)) if ends else None

    # ---- From the culprits back to all who wait for them

    def _awaiting(self, ranks: Iterable[int]) -> Steps[list[WaitNode]]:
        found: dict[WaitNode, None] = {}
        for rank in ranks:
            nodes = self.graph.needed_by.get(rank, ())
            found |= dict.fromkeys(nodes)
            yield 1 + len(nodes) // 8
        return list(found)

    def _hang(
        self,
        verdict: Verdict,
        culprits: Mapping[int, Cause | None],
        ends: Sequence[WaitNode],
        path: Sequence[WaitNode] = (),
    ) -> Steps[Hang]:
        """`ends` are the operations where the waits end. `path` is by default the longest there."""
        leads_to: dict[WaitNode, WaitNode | None] = dict.fromkeys(ends)
        blocked: set[int] = set()
        queue = deque(ends)
        while queue:
            node = queue.popleft()
            for rank in node.waiting:
                if rank not in blocked:
                    blocked.add(rank)
                    for earlier in self.graph.needed_by.get(rank, ()):
                        if earlier not in leads_to:
                            leads_to[earlier] = node
                            queue.append(earlier)
                yield 2
        for node in self.old:
            if node not in leads_to and node.obstacle is not Obstacle.FOREIGN:
                blocked.update(node.waiting)
            yield 1
        if not path:
            last_few: deque[WaitNode] = deque(maxlen=LONGEST_CHAIN)
            step: WaitNode | None = next(reversed(leads_to))
            while step:
                last_few.append(step)
                step = leads_to[step]
                yield 1
            path = list(last_few)
        links = []
        for node in path:
            links.append((yield from node.as_wait()))
            yield len(node.waiting) // 32
        ranks, all_blocked = (yield from ascending(culprits)), (yield from ascending(blocked))
        since = min(node.since for node in ends)
        overdue = next((n for n in ends if self.scene.now - n.since >= self.stall_after), ends[0])
        witnesses = frozenset([*ranks[:SAMPLE_SIZE], *(node.first for node in (overdue, *path))])
        by_rank: dict[int, Cause | None] = {}
        for piece in pieces(ranks):
            by_rank |= {rank: culprits[rank] for rank in piece}
            yield len(piece) // 4
        return Hang(verdict, since, by_rank, all_blocked, tuple(links), witnesses)
