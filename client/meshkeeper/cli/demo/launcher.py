"""Imports torch once, then forks fresh ranks for each launch on standard input.

It answers each with a line of their figures. If a rank fails, it exits instead.
"""

from __future__ import annotations

import json
import multiprocessing.connection
import os
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

from ..._runtime.children import die_with_parent
from . import measuring
from .plan import HANG_SCRIPT, DemoLaunch


def main() -> None:
    for line in sys.stdin:
        print(json.dumps(_launch(DemoLaunch(**json.loads(line)))), flush=True)


def _launch(launch: DemoLaunch) -> list[object]:
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=_rank, args=(launch, rank)) for rank in range(launch.world_size)
    ]
    for process in ranks:
        process.start()
    while running := [process.sentinel for process in ranks if process.exitcode is None]:
        if any(process.exitcode for process in ranks):
            break
        multiprocessing.connection.wait(running)
    if failed := {rank: p.exitcode for rank, p in enumerate(ranks) if p.exitcode}:
        for process in ranks:
            process.kill()
        sys.exit(f"exit status by rank: {failed}")
    measured = () if launch.hangs else range(launch.world_size)
    return [json.loads(_result_file(rank).read_text()) for rank in measured]


def _rank(launch: DemoLaunch, rank: int) -> None:
    die_with_parent()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Gloo prints, and our output is for figures.
    if launch.hangs:
        os.environ["MESHKEEPER_ADDRESS"] = launch.address
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(launch.world_size))
        runpy.run_path(HANG_SCRIPT, run_name="__main__")
    else:
        _result_file(rank).write_text(json.dumps(asdict(measuring.run(launch, rank))))


def _result_file(rank: int) -> Path:
    return Path(f"rank-{rank}.json")


if __name__ == "__main__":
    main()
