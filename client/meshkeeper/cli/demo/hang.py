"""`demo --hang`: one rank's data loader hangs, and the coordinator names that rank."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..commands.changes import store_meshes
from ..private import PrivateCoordinator, private_coordinator
from .plan import HANG_SCRIPT, HANG_WORLD_SIZE, JOB, DemoLaunch
from .ranks import DemoRanks

Found = TypeVar("Found")

_BAD_SHARD = "shard-5-20"
"""Rank 5 reads this at step 20."""
_PATIENCE = 240


def name_a_hang(step: Callable[[str], None], pause: bool) -> None:
    print(f"{HANG_WORLD_SIZE} Gloo ranks train a model with FSDP2 and tensor parallelism.")
    print("One file that one rank reads will not answer, like one on a dead file server.\n")
    step("starting a private coordinator")
    with private_coordinator() as coordinator, closing(DemoRanks(coordinator.folder)) as ranks:
        folder, operator = coordinator.folder, coordinator.operator()

        def has_verdict(verdict: str) -> bool:
            job = operator.call("DescribeJob", pb.NameRequest(name=JOB))
            return bool(job.summary.verdict == verdict)

        mesh = Mesh(JOB, (Dim("dp", 2), Dim("tp", 4)))
        store_meshes(operator, [mesh])
        shutil.copy(Path(__file__).with_name(HANG_SCRIPT), folder)
        os.mkfifo(folder / _BAD_SHARD)
        step(f"importing torch, and training on the mesh {mesh}")
        ranks.start(DemoLaunch(coordinator.address, hangs=True))

        # Reading from a pipe blocks for as long as its writer keeps it open.
        pipe = _wait(ranks, "the hang", lambda: _open_if_read(folder / _BAD_SHARD))
        step("the job hangs; by default, torch would say nothing for 30 minutes")
        _wait(ranks, "a verdict", lambda: has_verdict("stalled"))
        step("the coordinator has a verdict")
        _show(coordinator, "diagnose", JOB)
        if pause:
            print("See it in a browser with this command, and press Enter here to go on:")
            print(f"  meshkeeper ui --address {coordinator.address}", flush=True)
            sys.stdin.readline()

        os.close(pipe)
        step("the file answers")
        _wait(ranks, "the job to move again", lambda: has_verdict("healthy"))
        step("the job is healthy again; ending it")
        (folder / "stop").touch()
        ranks.results()
        _show(coordinator, "events", JOB)
    step("stopped every process and removed every file")


def _wait(ranks: DemoRanks, what: str, find: Callable[[], Found | None]) -> Found:
    deadline = time.monotonic() + _PATIENCE
    while not (found := find()):
        ranks.check()
        if time.monotonic() > deadline:
            raise ranks.failure(f"the demo waited {_PATIENCE} s for {what}")
        time.sleep(0.2)
    return found


def _open_if_read(pipe: Path) -> int | None:
    with contextlib.suppress(OSError):  # It has no reader yet.
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    return None


def _show(coordinator: PrivateCoordinator, *words: str) -> None:
    print(f"\n$ meshkeeper {' '.join(words)}", flush=True)
    command = [sys.executable, "-m", "meshkeeper", *words]
    subprocess.run(command, env=coordinator.environment(), stdin=subprocess.DEVNULL, check=False)
    print()
