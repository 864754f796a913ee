"""Work that can be put down and taken up again.

One look at every rank of a huge job takes a second, for which the coordinator would answer nobody.
So such work is a generator. It yields a rough cost, in microseconds, of what it has just done, and
whoever runs it stops when a budget is spent.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

Item = TypeVar("Item")
Result = TypeVar("Result")
Steps = Generator[int, None, Result]

TICK_BUDGET = 70_000
"""Yielding this much waits for the next tick."""
SEND_COST = 15
_PIECE = 1024


def advance(steps: Steps[None], budget: int = TICK_BUDGET) -> bool:
    """Do one share. Returns whether there may be more to do."""
    spent = 0
    for cost in steps:
        spent += cost
        if spent >= budget:
            return True
    return False


def pieces(items: Iterable[Item]) -> Iterator[list[Item]]:
    """For a loop that yields once for each piece, since a yield costs as much as a small item."""
    rest = iter(items)
    while piece := list(islice(rest, _PIECE)):
        yield piece


def those(items: Iterable[Item], test: Callable[[Item], object]) -> Steps[list[Item]]:
    """As `filter`, for a test that takes about a microsecond."""
    passed: list[Item] = []
    for piece in pieces(items):
        passed += filter(test, piece)
        yield len(piece)
    return passed


def collect(items: Iterable[Item]) -> Steps[tuple[Item, ...]]:
    """For items that take under a microsecond each."""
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


def finish(steps: Steps[Result]) -> Result:
    """Do all of it at once."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(Result, end.value)
