"""Finds the shortest cycle among operations that wait for each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from .steps import Steps
from .wait_graph import WaitGraph, WaitNode

Cycle = list[tuple[WaitNode, int]]
"""Each operation, with the rank that it awaits and that is in the next."""

# The exact search is quadratic, so in a large graph it settles for the best cycle so far.
_MOST_EDGES_SEARCHED = 500_000


def shortest(graph: WaitGraph, nodes: Sequence[WaitNode]) -> Steps[Cycle]:
    """The shortest cycle among `nodes`, which is empty if there is none."""
    candidates = _Candidates()
    yield from candidates.fill(graph, nodes)
    best: Cycle = []
    for start in nodes:
        if len(best) in (1, 2) or (best and candidates.searched > _MOST_EDGES_SEARCHED):
            break
        if start in candidates.after:
            best = (yield from candidates.cycle_through(start, len(best) or len(nodes) + 1)) or best
            yield from candidates.remove([start])
    return best


class _Candidates:
    """The nodes that may yet be on a cycle: each has an edge to one of them, and from one."""

    def __init__(self) -> None:
        self.after: dict[WaitNode, dict[WaitNode, int]] = {}
        self.before: dict[WaitNode, dict[WaitNode, int]] = {}
        self.searched = 0

    def fill(self, graph: WaitGraph, nodes: Sequence[WaitNode]) -> Steps[None]:
        for node in nodes:
            self.after[node], self.before[node] = {}, {}
            yield 1
        for node, after in self.after.items():
            for rank in node.awaited:
                for other in graph.holding_up(node, rank):
                    if other in self.after and other not in after:
                        after[other] = self.before[other][node] = rank
                yield 2
        yield from self.remove(n for n in nodes if not (self.after[n] and self.before[n]))

    def remove(self, nodes: Iterable[WaitNode]) -> Steps[None]:
        """Remove these nodes, and all others that can then be on no cycle."""
        to_remove = list(nodes)
        while to_remove:
            node = to_remove.pop()
            for ours, theirs in ((self.after, self.before), (self.before, self.after)):
                for other in ours.pop(node, ()):
                    if edges := theirs.get(other):
                        del edges[node]
                        if not edges:
                            to_remove.append(other)
                    yield 1
            yield 2

    def cycle_through(self, start: WaitNode, shorter_than: int) -> Steps[Cycle]:
        came_from: dict[WaitNode, WaitNode] = {}
        queue = deque([(start, 1)])
        while queue and queue[0][1] < shorter_than:
            node, length = queue.popleft()
            if start in self.after[node]:
                cycle = [(node, self.after[node][start])]
                while node is not start:
                    node, later = came_from[node], node
                    cycle.append((node, self.after[node][later]))
                    yield 1
                return cycle[::-1]
            for other in self.after[node]:
                if other not in came_from:
                    came_from[other] = node
                    queue.append((other, length + 1))
                self.searched += 1
                yield 2
        return []
