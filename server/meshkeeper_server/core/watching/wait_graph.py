"""The graph of who waits for whom.

Its nodes are unfinished operations, each with the ranks that are in it and the ranks that it needs.
With an edge for each pair of ranks, one collective of a huge job would have billions. The waits
that the coordinator itself knows of, such as a join or a recovery, are nodes like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshkeeper_proto.model.values import value
from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import INIT_PROCESS_GROUP, RECOVERY, Cause, Location, Obstacle, OperationWait
from .steps import Steps


@value
class Sighting:
    """What one rank last said of itself."""

    at: float
    positions: Mapping[str, Position]
    """By name. Those with pending operations are in the order in which it started them."""
    is_stuck: bool
    """False if it is in no operation, or only passing through one."""
    still_seconds: float
    location: Location | None = None

    @property
    def moved_at(self) -> float:
        """When it last started or finished an operation."""
        return self.at - self.still_seconds


@dataclass(frozen=True, slots=True)
class Absence:
    cause: Cause
    since: float


@dataclass(frozen=True, slots=True)
class KnownWait:
    """A wait that the coordinator knows of without any report. Its ranks are ascending."""

    group: Position
    operation: Operation
    since: float
    waiting: Sequence[int]
    awaited: Sequence[int]
    is_at_start_or_exit: bool = False


@dataclass(frozen=True, slots=True)
class Scene:
    """All that is known of a job. A rank that is in neither mapping has yet to be asked."""

    now: float
    world_size: int
    """A group's members from this number up belong to other jobs."""
    sightings: Mapping[int, Sighting]
    absences: Mapping[int, Absence]
    known_waits: Sequence[KnownWait] = ()


@dataclass(eq=False, slots=True)
class WaitNode:
    group: Position
    operation: Operation
    since: float
    first: int | None
    """The rank that has reported the longest wait in it, or None in a `KnownWait`.

    `group` and `operation` are as that rank reported them.
    """
    is_at_start_or_exit: bool = False
    waiting: list[int] = field(default_factory=list)
    """Ascending."""
    awaited: list[int] = field(default_factory=list)
    obstacle: Obstacle = Obstacle.NONE

    @property
    def takes_anyone(self) -> bool:
        return self.operation.is_transfer and self.operation.peer is None

    def as_wait(self) -> OperationWait:
        waiting, awaited = tuple(self.waiting), tuple(sorted(self.awaited))
        return OperationWait(waiting, awaited, self.group, self.operation, self.obstacle)


@dataclass(slots=True)
class WaitGraph:
    nodes: list[WaitNode] = field(default_factory=list)
    inside: dict[int, list[WaitNode]] = field(default_factory=dict)
    """For each stuck rank, the operations that it is in, oldest first."""
    needed_by: dict[int, list[WaitNode]] = field(default_factory=dict)
    """For each awaited rank, the operations that await it."""

    def holding_up(self, node: WaitNode, rank: int) -> Sequence[WaitNode]:
        """The operations that keep one of a node's awaited ranks from doing its part."""
        inside = self.inside.get(rank, [])
        return inside[:1] if node.obstacle is Obstacle.QUEUED else inside


def build(scene: Scene) -> Steps[WaitGraph]:
    graph = WaitGraph()
    nodes: dict[object, WaitNode] = {}
    # In the order of the ranks, so that the same hang always gives the same chain.
    for rank in range(scene.world_size):
        if (sighting := scene.sightings.get(rank)) and sighting.is_stuck:
            graph.inside[rank] = _enter(nodes, rank, sighting)
            yield 4 * len(graph.inside[rank])
        yield 1
    recovering: set[int] = set()
    for known in scene.known_waits:
        recovering.update(known.waiting if known.operation.kind == RECOVERY else ())
    for node in nodes.values():
        if not node.operation.is_transfer:
            yield from _resolve_collective(scene, graph, node)
        elif node.operation.peer is None:
            yield from _resolve_open_receive(scene, node)
        else:
            _resolve_transfer(scene, graph, node, node.operation.peer)
        yield 5
        if recovering and node.awaited and recovering.issuperset(node.awaited):
            _abandon(graph, node)
        else:
            node.awaited = [rank for rank in node.awaited if rank not in recovering]
            graph.nodes.append(node)
    for known in scene.known_waits:
        yield from _add_known_wait(graph, known)
    for node in graph.nodes:
        for rank in node.awaited:
            graph.needed_by.setdefault(rank, []).append(node)
            yield 1
    return graph


def _abandon(graph: WaitGraph, node: WaitNode) -> None:
    """The ranks in an operation whose other members are recovering hold up that recovery."""
    for rank in node.waiting:
        graph.inside[rank].remove(node)
        if not graph.inside[rank]:
            del graph.inside[rank]


def _add_known_wait(graph: WaitGraph, known: KnownWait) -> Steps[None]:
    node = WaitNode(known.group, known.operation, known.since, None, known.is_at_start_or_exit)
    node.waiting, node.awaited = list(known.waiting), list(known.awaited)
    node.obstacle = Obstacle.NOT_STARTED if node.awaited else Obstacle.NONE
    graph.nodes.append(node)
    for rank in node.waiting:
        graph.inside.setdefault(rank, []).append(node)
        yield 2


def counterpart(scene: Scene, node: WaitNode, rank: int) -> Operation | None:
    """What a rank has started as its part of a node's operation, if that is known."""
    sighting, ours = scene.sightings.get(rank), node.operation
    position = sighting.positions.get(node.group.name) if sighting else None
    if position is None:
        return None
    if not ours.is_transfer:
        return _collective_at(position, ours.number)
    if rank == node.first:
        return ours
    for theirs in position.pending:
        if theirs.is_transfer and theirs.kind != ours.kind and theirs.peer in (node.first, None):
            return theirs
    return None


def _enter(nodes: dict[object, WaitNode], rank: int, sighting: Sighting) -> list[WaitNode]:
    entered: list[WaitNode] = []
    for group in sighting.positions.values():
        for operation in group.pending:
            which: object = operation.number
            if operation.is_transfer:
                which = None if operation.peer is None else (rank, operation.kind, operation.peer)
            key = group.name, group.members.blocks[0], which
            since = sighting.at - group.pending_seconds
            node = nodes.get(key)
            if node is None:
                is_at_start = operation.kind == INIT_PROCESS_GROUP
                node = nodes[key] = WaitNode(group, operation, since, rank, is_at_start)
            elif node.waiting[-1] == rank:
                continue
            elif group.pending_seconds > node.group.pending_seconds:
                node.group, node.operation, node.first = group, operation, rank
            node.since = min(node.since, since)
            node.waiting.append(rank)
            entered.append(node)
    return entered


def _collective_at(position: Position, number: int) -> Operation | None:
    for operation in (*position.pending, *position.recent):
        if operation.number == number and not operation.is_transfer:
            return operation
    return None


def _resolve_collective(scene: Scene, graph: WaitGraph, node: WaitNode) -> Steps[None]:
    name, number = node.group.name, node.operation.number
    variants: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    missing, queued = [], []
    all_asked = True
    for rank in node.group.members.walk():
        yield 3
        if rank >= scene.world_size:
            continue
        sighting = scene.sightings.get(rank)
        position = sighting.positions.get(name) if sighting else None
        theirs = _collective_at(position, number) if position else None
        if theirs:
            if theirs.kind != "connect":  # It stands for any operation.
                variants[theirs.kind, theirs.size].append(rank)
            inside = graph.inside.get(rank)
            if inside and inside[0] is not node and node in inside:
                queued.append(rank)
        elif position is None or position.started < number:
            missing.append(rank)
            all_asked &= sighting is not None or rank in scene.absences
    if all_asked and (odd := _odd_ones_out(variants)):
        node.awaited, node.obstacle = odd, Obstacle.DIFFERENT
    elif missing:
        node.awaited, node.obstacle = missing, Obstacle.NOT_STARTED
    elif queued:
        node.awaited, node.obstacle = queued, Obstacle.QUEUED
    elif node.group.members.highest >= scene.world_size:
        node.obstacle = Obstacle.FOREIGN


def _odd_ones_out(variants: Mapping[tuple[str, str], list[int]]) -> list[int]:
    """The ranks outside the largest camp that agrees, or all of them if no camp is largest."""
    if len(variants) < 2:
        return []
    kinds_differ = len({kind for kind, _ in variants}) > 1
    camps: defaultdict[str, list[int]] = defaultdict(list)
    for (kind, size), ranks in variants.items():
        if kinds_differ or size:  # An empty size is unknown, and agrees with any.
            camps[kind if kinds_differ else size] += ranks
    if len(camps) < 2:
        return []
    largest, *others = sorted(camps.values(), key=len, reverse=True)
    odd = others if len(largest) > len(others[0]) else [largest, *others]
    return [rank for camp in odd for rank in camp]


def _resolve_transfer(scene: Scene, graph: WaitGraph, node: WaitNode, peer: int) -> None:
    ours = node.operation
    if peer >= scene.world_size:
        node.obstacle = Obstacle.FOREIGN
    elif peer == node.first or (theirs := counterpart(scene, node, peer)) is None:
        node.awaited, node.obstacle = [peer], Obstacle.NOT_STARTED
    elif len({ours.size, theirs.size} - {""}) > 1:
        node.awaited, node.obstacle = [*node.waiting, peer], Obstacle.DIFFERENT
    elif (inside := graph.inside.get(peer)) and _is_queued_behind(inside[0], node):
        node.awaited, node.obstacle = [peer], Obstacle.QUEUED


def _is_queued_behind(oldest: WaitNode, transfer: WaitNode) -> bool:
    """A rank's transfers on one group are usually a batch, in which none waits for another."""
    return not (oldest.operation.is_transfer and oldest.group.name == transfer.group.name)


def _resolve_open_receive(scene: Scene, node: WaitNode) -> Steps[None]:
    receivers = set(node.waiting)
    if node.group.members.highest >= scene.world_size:
        node.obstacle = Obstacle.FOREIGN
        return
    for rank in node.group.members.walk():
        if rank not in receivers:
            node.awaited.append(rank)
            node.obstacle = Obstacle.NOT_STARTED
        yield 1
