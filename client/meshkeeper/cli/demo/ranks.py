"""The demo's end of the process that forks its ranks, which is `launcher`."""

from __future__ import annotations

import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshkeeper_proto.errors import MeshkeeperError

from ..._runtime import children
from .plan import DemoLaunch


def rank_settings(folder: Path) -> dict[str, str]:
    """The variables that keep ranks on the CPU and on loopback, and their files in `folder`."""
    return {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TMPDIR": str(folder),  # torch makes a cache folder there.
    }


class DemoRanks:
    def __init__(self, folder: Path) -> None:
        self._log = folder / "ranks.log"
        settings = rank_settings(folder)
        with self._log.open("wb") as log:
            self._process = children.start(f"{__package__}.launcher", [], folder, log, settings)

    def start(self, launch: DemoLaunch) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(asdict(launch)), file=self._process.stdin, flush=True)

    def results(self) -> Any:
        """Wait for the launch to end. Returns a list with each rank's figures."""
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise self.failure("the demo's ranks failed")
        return json.loads(line)

    def check(self) -> None:
        if self._process.poll() is not None:
            raise self.failure("the demo's ranks failed")

    def failure(self, what: str) -> MeshkeeperError:
        return MeshkeeperError(f"{what}:\n{children.last_lines(self._log, 40)}")

    def close(self) -> None:
        children.kill(self._process)
