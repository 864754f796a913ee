"""Lets the search for a hang pause, and go on at the next tick.

The search waits for workers to answer its probes, and looks at every rank of a job, which takes too
long to do in one go. So it is a generator. It yields a rough cost, in microseconds, of what it has
just done, and whoever runs it stops when a budget is spent. The job goes on meanwhile, so the
search changes none of the state that the core's decisions rest on.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from itertools import compress, count, islice
from typing import Any, TypeVar, cast

from meshkeeper_proto.limits import MAX_WORLD_SIZE

Item = TypeVar("Item")
Result = TypeVar("Result")
Steps = Generator[int, None, Result]

TICK_BUDGET = 70_000
"""Yielding this much waits for the next tick."""
SEND_COST = 15
_PIECE = 1024


def run_for_a_tick(steps: Steps[None]) -> bool:
    """Spend one tick's budget. Returns whether there may be more to do."""
    spent = 0
    for cost in steps:
        spent += cost
        if spent >= TICK_BUDGET:
            return True
    return False


def pieces(items: Iterable[Item], size: int | None = None) -> Iterator[list[Item]]:
    """For a loop that yields once for each piece, since a yield costs as much as a small item."""
    rest = iter(items)
    while piece := list(islice(rest, size or _PIECE)):
        yield piece


def those(items: Iterable[Item], test: Callable[[Item], object]) -> Steps[list[Item]]:
    """As `filter`, for a test that takes about a microsecond."""
    passed: list[Item] = []
    for piece in pieces(items):
        passed += filter(test, piece)
        yield len(piece)
    return passed


def every(items: Iterable[Item], test: Callable[[Item], object]) -> Steps[bool]:
    """As `all`, for a test that takes about a microsecond."""
    for piece in pieces(items):
        if not all(map(test, piece)):
            return False
        yield len(piece)
    return True


def collect(items: Iterable[Item]) -> Steps[tuple[Item, ...]]:
    """For items that take under a microsecond each. One that `items` skips isn't counted."""
    collected: list[Item] = []
    for piece in pieces(items):
        collected += piece
        yield len(piece)
    return tuple(collected)


def ordered(items: Iterable[Item], key: Callable[[Item], Any]) -> Steps[Iterator[Item]]:
    """As `sorted`, of the items as they are now. The pieces are merged as the result is read."""
    runs = []
    for piece in pieces(list(items)):
        runs.append(sorted(piece, key=key))
        yield 2 * len(piece)
    return heapq.merge(*runs, key=key)


def ascending(ranks: Collection[int]) -> Steps[tuple[int, ...]]:
    """As `sorted`, for distinct ranks, and many times quicker than `ordered`."""
    if len(ranks) <= _PIECE:
        return tuple(sorted(ranks))
    marks = bytearray(MAX_WORLD_SIZE)
    for piece in pieces(ranks):
        for rank in piece:
            marks[rank] = 1
        yield len(piece) // 8
    found: list[int] = []
    for piece in pieces(compress(count(), marks[: marks.rindex(1) + 1])):
        found += piece
        yield len(piece) // 8
    return tuple(found)


def finish(steps: Steps[Result]) -> Result:
    """Do all of it at once."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(Result, end.value)
