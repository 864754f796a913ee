"""The coordinator's memory while a huge job is killed and started again, several times."""

from __future__ import annotations

from pathlib import Path

from tests.support.waiting import wait_until

from .crowd import Crowd
from .processes import allow_connections, peak_mebibytes
from .results import Figure, Row
from .scale import coordinator
from .script import JOB, Wiring, record, relaunched

_RESTARTS = 3


def measure(folder: Path, size: int, wiring: Wiring) -> list[Row]:
    allow_connections(wiring.connections(size))
    join = record(size, wiring).join
    peaks = []
    with coordinator(folder, "SQLite") as server:
        for generation in range(1, _RESTARTS + 2):
            with Crowd(relaunched(join, generation), wiring) as crowd:
                crowd.play(server.address)
                crowd.check()
            wait_until(
                lambda ends=generation: server.log.read_text().count(f"{JOB} ended") == ends,
                timeout=120,
                what="the job to end",
            )
            peaks.append(Figure([peak_mebibytes(server.process.pid)], "MiB"))
    return [
        Row(f"Peak memory after restart {n} of {size:,} ranks", peak, "first start", peaks[0], 1.1)
        for n, peak in enumerate(peaks[1:], 1)
    ]
