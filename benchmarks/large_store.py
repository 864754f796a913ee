"""How long each of an operator's calls holds the event loop, when a great deal is stored."""

from __future__ import annotations

from pathlib import Path

from tests.support.archives import operators_calls
from tests.support.calls import Operator

from . import holds
from .results import Figure, Row
from .scale import coordinator


def measure(folder: Path, size: int, store: str) -> list[Row]:
    idle_jobs = size // 4
    # The running job has no workers, and would be ended for that.
    with coordinator(folder, store, holds.__name__, "--reconnect-grace", "1h") as server:
        operator = Operator(server.address, timeout=600)
        return [
            Row(
                f"The longest hold by `{name}`, with {idle_jobs:,} small jobs and two of {size:,}",
                Figure([holds.longest_hold(server, call)], "s"),
                limit=holds.GOAL_SECONDS,
            )
            for name, call in operators_calls(operator, idle_jobs, size)
        ]
