"""`commit` against the last release's, which neither compares replicas nor keeps their own entries.

Each release runs a job of two replicas, and the two jobs take turns. A commit's time is that of
its slower rank.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.compatibility.releases import TODAY, Release, extract
from tests.support.programs import ROOT

from .processes import BenchmarkError
from .results import Figure, Row, interleaved

_STATES = {
    "transformer": ("`commit` of a transformer and its AdamW, 30 MB", 1.5),
    "dtensors": ("`commit` of 1,000 DTensors of 16 KiB", 1.5),
    "own": ("`commit` of that transformer, and 10 MiB that differ between the replicas", None),
}
_WARM_UP = 3


@contextmanager
def _job(release: Release, folder: Path) -> Iterator[Callable[[str], float]]:
    """Gives a function that has the job commit a state, and returns the seconds."""
    folder.mkdir()
    with release.coordinator(folder / "store") as coordinator, ExitStack() as stack:
        ranks = []
        for rank in range(2):
            env = release.environment(
                MESHKEEPER_ADDRESS=coordinator.address,
                MESHKEEPER_JOB="commits",
                MESHKEEPER_HOST="127.0.0.1",
                RANK=rank,
                WORLD_SIZE=2,
                OMP_NUM_THREADS=1,
            )
            command = [sys.executable, "-m", "benchmarks.commit_worker", str(folder)]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, cwd=ROOT, env=env)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

        def commit(state: str) -> float:
            for process in ranks:
                process.stdin.write(f"{state}\n".encode())
            answers = [process.stdout.readline() for process in ranks]
            if not all(answers):
                raise BenchmarkError("a rank has failed; its error is above")
            return max(map(float, answers))

        yield commit


def measure(folder: Path, repeats: int) -> Iterator[Row]:
    with _job(extract(folder), folder / "old") as old, _job(TODAY, folder / "new") as new:
        for state, (work, limit) in _STATES.items():
            seconds: dict[object, list[float]] = {new: [], old: []}
            for commit in interleaved([new, old], _WARM_UP + repeats):
                seconds[commit].append(commit(state))
            ours, theirs = (Figure(times[_WARM_UP:], "s") for times in seconds.values())
            yield Row(work, ours, "release 0.2.0", theirs, limit)
