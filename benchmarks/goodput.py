"""What a month of failures in many jobs leaves in the store, and how soon `goodput` answers."""

from __future__ import annotations

import time
from contextlib import ExitStack
from pathlib import Path

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.history import fill_store, simulate
from tests.support.servers import Server

from .results import Figure, Row

_DAYS = {"month": 30, "day": 1}
_STATED_KIB = 64


def measure(folder: Path, jobs: int, repeats: int) -> list[Row]:
    """Each job fails once a day."""
    names = [f"job-{number}" for number in range(jobs)]
    sizes: list[float] = []
    seconds: dict[str, list[float]] = {period: [] for period in _DAYS}
    with ExitStack() as stack:
        servers = {}
        for period, days in _DAYS.items():
            values = {k: v for job in names for k, v in simulate(job, days, days).items()}
            sizes += (len(values[f"{job}/account/"]) / 1024 for job in names if period == "month")
            fill_store(folder / period, values)
            servers[period] = stack.enter_context(Server(folder / period))
        for repeat in range(repeats):
            for period, server in servers.items():
                began = time.perf_counter()
                server.call("GetGoodput", pb.NameRequest(name=names[repeat % jobs]))
                seconds[period].append(time.perf_counter() - began)
    month, day = Figure(seconds["month"], "s"), Figure(seconds["day"], "s")
    largest = Figure([max(sizes)], "KiB")
    return [
        Row(f"The largest account of {jobs:,} jobs after a month", largest, limit=_STATED_KIB),
        Row(f"goodput after a month of {jobs:,} jobs", month, "after a day", day, 1.2),
    ]
