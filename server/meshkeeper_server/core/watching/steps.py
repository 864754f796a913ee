"""Lets the search for a hang pause, and go on at the next tick.

The search waits for workers to answer its probes, and looks at every rank of a job, which takes too
long to do in one go. So it is a generator. It yields a rough cost, in microseconds, of what it has
just done, and whoever runs it stops when a budget is spent. The job goes on meanwhile, so the
search changes none of the state that the core's decisions rest on.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Steps = Generator[int, None, Result]

TICK_BUDGET = 70_000
"""Yielding this much waits for the next tick."""
SEND_COST = 15


def run_for_a_tick(steps: Steps[None]) -> bool:
    """Spend one tick's budget. Returns whether there may be more to do."""
    spent = 0
    for cost in steps:
        spent += cost
        if spent >= TICK_BUDGET:
            return True
    return False
