"""Fetches the stack of a worker on the same host whose interpreter doesn't answer.

While one thread holds the GIL, no Python code in its process can report. `faulthandler` can, from a
signal handler. So each worker has it write to a file in memory, and a neighbour sends the signal
and reads the file through /proc. The signal goes to the sampling thread, since it would cut short a
system call of the training thread. A stopped process handles no signal, and so gives no stack.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import stacks

# Programs rarely use it, and a process that has no handler for it ignores it.
_SIGNAL = signal.SIGURG
_NAME = re.compile(r"/memfd:meshkeeper-stack (?P<job>\S+) (?P<sampler>\d+) (?P<thread>\d+)")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ANSWER_SECONDS = 0.5
_LOOK_SECONDS = 0.02

_files: list[int] = []
"""Two for a moment, when a script under `watch()` makes a client. The last is written to."""


@contextmanager
def answering(job: str, training_thread: int) -> Iterator[None]:
    """Let the job's other workers ask for this process's stack, through the calling thread."""
    descriptor = None
    if sys.platform == "linux" and signal.getsignal(_SIGNAL) is signal.SIG_DFL:
        name = f"meshkeeper-stack {job} {threading.get_native_id()} {training_thread}"
        with suppress(OSError, AttributeError):  # Some builds and sandboxes have no such files.
            descriptor = os.memfd_create(name)
    if descriptor is None:
        yield
        return
    _files.append(descriptor)
    faulthandler.register(_SIGNAL, descriptor)
    try:
        yield
    finally:
        if _files[-1] == descriptor:
            faulthandler.unregister(_SIGNAL)
        _files.remove(descriptor)
        os.close(descriptor)


def stack_of(job: str, pid: int) -> tuple[str, ...]:
    """Empty if the process is no worker of the job, or can't be reached or seen from this one."""
    with suppress(OSError, AttributeError):
        if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] in "Tt":
            return ()
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                name = _NAME.match(os.readlink(link))
                if name and name["job"] == job:
                    return _frames(_ask(link, pid, int(name["sampler"])), int(name["thread"]))
    return ()


def _ask(file: Path, pid: int, sampler: int) -> str:
    with file.open("rb") as dumps:
        dumps.seek(0, os.SEEK_END)
        ctypes.CDLL(None).tgkill(pid, sampler, int(_SIGNAL))
        text, deadline = b"", time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            more = dumps.read()
            if text and not more:
                break
            text += more
    return text.decode("ascii")


def _frames(dump: str, thread: int) -> tuple[str, ...]:
    own = dump.partition(f"0x{thread:016x}")[2].partition("\n\n")[0]
    frames = reversed(_FRAME.findall(own))
    return tuple(stacks.line(path, int(number), function) for path, number, function in frames)
