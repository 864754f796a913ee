"""Ends a node's processes and removes its folders when its agent is gone, also after `kill -9`.

The kernel can end a worker with its parent, but not the worker's own children. So a small process
holds a pipe from the agent, and clears up when that closes. This file is that process's script too.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress


class Reaper:
    def __init__(self, *folders: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def add(self, process_group: int) -> None:
        self._send(process_group)

    def remove(self, process_group: int) -> None:
        self._send(-process_group)

    def close(self) -> None:
        self._process.communicate()

    def _send(self, number: int) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % number)


def _reap() -> None:
    # A scheduler signals all of a job's processes at once, and this one must be the last to go.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    for folder in sys.argv[1:]:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap()
