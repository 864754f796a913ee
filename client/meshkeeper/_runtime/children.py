"""Helper processes that end when we do, and never before."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_PR_SET_PDEATHSIG = 1


def start(
    module: str, arguments: Sequence[str], folder: Path, log: IO[bytes], settings: Mapping[str, str]
) -> subprocess.Popen[str]:
    """Run one of our modules in `folder`, with pipes to its standard input and output.

    It gets a session of its own, so that the terminal's Ctrl-C reaches only us, and we choose the
    order in which things stop. None of the user's MESHKEEPER_* settings is meant for it.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        cwd=folder,
        env={**environment, **settings},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )


def die_with_parent() -> None:
    """On Linux, have the kernel end this process even if its parent gets a `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def kill(process: subprocess.Popen[str]) -> None:
    """End a process from `start`, with all that it started."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def last_lines(log: Path, count: int = 20) -> str:
    return "\n".join(f"  {line}" for line in log.read_text(errors="replace").splitlines()[-count:])
