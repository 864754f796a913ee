"""The core's longest step in each event that concerns all ranks of a huge job.

The messages that set these off are tiny, and come only in the right state, so no fuzzer finds them.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

from meshkeeper_server.core.state import Timing
from tests.server.core.long_life import longest_steps

from .results import Figure, Row

_GOAL_SECONDS = 0.1


def measure(size: int) -> list[Row]:
    gc.disable()  # As in the coordinator, which scans only new objects.
    try:
        return [
            Row(
                f"{event}: the longest step with {size:,} ranks",
                Figure([seconds], "s"),
                limit=_GOAL_SECONDS,
            )
            for event, seconds in longest_steps(size, Timing(), _seconds_of)
        ]
    finally:
        gc.enable()


def _seconds_of(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
