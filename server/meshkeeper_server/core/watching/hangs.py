"""The rule that follows waits from group to group, to the ranks that wait for nobody or a cycle.

A rank that is stuck in an operation is never blamed for keeping others waiting: the search goes on
to the ranks that it waits for. A wait counts after `stall_after`, or after `start_exit_after` at
start-up and at exit. Where several things are wrong, the first of these is the verdict:

1. `mismatch`: ranks have started different operations at one position of a group.
2. `lost`: an awaited rank is gone.
3. `mismatch`: ranks wait for each other in a cycle.
4. `stalled`: an awaited rank stands still outside any operation, doesn't answer or hasn't come.
5. `stalled`, only after much longer: the awaited ranks are busy with other operations, or every
   member has started the operation. A pipeline that fills and a huge transfer look like that too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import Cause, Culprit, Diagnosis, Numbering, Obstacle, OperationWait, Verdict
from ..facts.job_status import SAMPLE_SIZE
from ..state import Timing
from . import cycles, wait_graph
from .steps import Steps
from .wait_graph import Scene, WaitGraph, WaitNode

PATIENCE = 6
"""How many times `stall_after` a wait must last for rule 5."""
LONGEST_CHAIN = 6
_MOST_DOUBTED = 256
# Peers can see a connection close a little before the coordinator does.
_NEWS_DELAY = 1.0
_GONE = (Cause.LOST, Cause.LEFT)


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

    def diagnosis(self, culprits: Iterable[Culprit], numbering: Numbering) -> Diagnosis:
        head = self.verdict, self.since, tuple(self.culprits), tuple(culprits)
        return Diagnosis(*head, self.blocked, self.chain, self.bystanders, numbering)


@dataclass(frozen=True, slots=True)
class Finding:
    hang: Hang | None
    due: Sequence[int]
    """Awaited ranks that were never asked, or may have stood still for long enough by now."""
    doubted: Sequence[int]
    """Ranks in an operation that needs nobody: one may have left it, and then frozen."""


def find(scene: Scene, timing: Timing) -> Steps[Finding]:
    search = _Search(scene, (yield from wait_graph.build(scene)), timing)
    yield from search.sort_awaited_ranks()
    hang = None
    for rule in (search.difference, search.loss, search.cycle, search.stall, search.long_wait):
        if search.old and (hang := (yield from rule())):
            break
    return Finding(hang, search.due, list(search.doubted()))


class _Search:
    def __init__(self, scene: Scene, graph: WaitGraph, timing: Timing) -> None:
        self.scene, self.graph, self.stall_after = scene, graph, timing.stall_after
        self._start_exit_after = timing.start_exit_after
        self.old = list(filter(self._is_overdue, graph.nodes))
        self.suspects: dict[int, Cause | None] = {}
        """Awaited ranks that wait for nobody, and don't move."""
        self.due: list[int] = []

    def _is_overdue(self, node: WaitNode) -> bool:
        limit = self._start_exit_after if node.is_at_start_or_exit else self.stall_after
        return self.scene.now - node.since >= limit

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
            is_overdue = any(map(self._is_overdue, nodes))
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
                cause = Cause.ABANDONED if sighting.is_stuck else Cause.IDLE
                (overdue if is_overdue else recent)[rank] = cause
            elif sighting.still_seconds + scene.now - sighting.at >= stall_after:
                self.due.append(rank)
        self.suspects = overdue | recent if overdue else cut_off

    def doubted(self) -> Iterable[int]:
        reported = (node for node in self.old if not node.awaited and node.first is not None)
        ends = sorted(reported, key=lambda node: len(node.waiting))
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
            if (operation := wait_graph.counterpart(self.scene, node, rank))
        }
        agreeing = [rank for rank in node.waiting if rank not in culprits]
        usual = wait_graph.counterpart(self.scene, node, agreeing[0]) if agreeing else None
        shown = replace(node, waiting=agreeing, operation=usual) if usual else node
        return replace(hang, chain=(shown.as_wait(),), operations=operations)

    def loss(self) -> Steps[Hang | None]:
        # An operation with a dead peer fails, and the ranks that were in it then stop, leave or
        # park. It is those that the rest of the job is left waiting for.
        scene, suspects = self.scene, self.suspects
        stopped_at = {}
        for rank, cause in suspects.items():
            if cause is Cause.IDLE:
                stopped_at[rank] = scene.sightings[rank].moved_at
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
        gone = lost or {rank: cause for rank, cause in suspects.items() if cause in _GONE}
        if not gone:
            return None
        ends = yield from self._awaiting([*gone, *stopped_at])
        hang = yield from self._hang(Verdict.LOST, gone, ends)
        return replace(hang, bystanders=tuple(sorted(stopped_at.keys() - gone.keys())))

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
                wait_graph.counterpart(self.scene, node, rank) or node.operation,
            )
        for (rank, node), awaited in islice(
            zip(entered.items(), ranks, strict=True), LONGEST_CHAIN
        ):
            own = wait_graph.counterpart(self.scene, node, rank) or node.operation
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

    def _nearest(self, ends: Sequence[WaitNode]) -> Steps[list[WaitNode]]:
        """The operations that lack only ranks which wait for nobody, the smallest group last.

        A collective of the whole world also awaits the culprit, but says least about it.
        """
        nearest = []
        for node in ends:
            if self.graph.inside.keys().isdisjoint(node.awaited):
                nearest.append(node)
            yield 1 + len(node.awaited) // 16
        return sorted(nearest or ends, key=lambda node: -node.group.members.size)

    def _trace_back(
        self, ends: Sequence[WaitNode], leads_to: dict[WaitNode, WaitNode | None], blocked: set[int]
    ) -> Steps[None]:
        """Add all operations and ranks that wait for `ends`, the farthest last."""
        leads_to |= dict.fromkeys(ends)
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

    def _hang(
        self,
        verdict: Verdict,
        culprits: Mapping[int, Cause | None],
        ends: Sequence[WaitNode],
        path: Sequence[WaitNode] = (),
    ) -> Steps[Hang]:
        """`ends` are the operations where the waits end. `path` is by default the longest there."""
        leads_to: dict[WaitNode, WaitNode | None] = {}
        blocked: set[int] = set()
        yield from self._trace_back((yield from self._nearest(ends)), leads_to, blocked)
        farthest = next(reversed(leads_to))
        yield from self._trace_back([n for n in ends if n not in leads_to], leads_to, blocked)
        for node in self.old:
            if node not in leads_to and node.obstacle is not Obstacle.FOREIGN:
                blocked.update(node.waiting)
            yield 1
        if not path:
            last_few: deque[WaitNode] = deque(maxlen=LONGEST_CHAIN)
            step: WaitNode | None = farthest
            while step:
                last_few.append(step)
                step = leads_to[step]
                yield 1
            path = list(last_few)
        links = tuple(node.as_wait() for node in path)
        ranks = sorted(culprits)
        since = min(node.since for node in ends)
        overdue = next(filter(self._is_overdue, ends), ends[0])
        reporters = (node.first for node in (overdue, *path) if node.first is not None)
        witnesses = frozenset([*ranks[:SAMPLE_SIZE], *reporters])
        by_rank = {rank: culprits[rank] for rank in ranks}
        return Hang(verdict, since, by_rank, tuple(sorted(blocked)), links, witnesses)
