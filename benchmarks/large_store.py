"""How long each of an operator's calls holds the event loop, when a great deal is stored."""

from __future__ import annotations

from pathlib import Path

from tests.support.archives import large_archive, operators_calls
from tests.support.calls import Operator

from .holds import GOAL_SECONDS, hold_timer
from .results import Figure, Row
from .scale import coordinator


def measure(folder: Path, size: int, store: str) -> list[Row]:
    idle_jobs = size // 4
    data = large_archive(idle_jobs, size)
    with coordinator(folder, store) as server, hold_timer(server.address) as longest_hold:
        return [
            Row(
                f"The longest hold by `{name}`, with {idle_jobs:,} small jobs and two of {size:,}",
                Figure([longest_hold(call)], "s"),
                limit=GOAL_SECONDS,
            )
            for name, call in operators_calls(Operator(server.address, timeout=600), data)
        ]
