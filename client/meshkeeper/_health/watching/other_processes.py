"""Fetches the stack of another process: a rank that doesn't answer, or a child of this one.

While one thread holds the GIL, no Python code in its process can report, and a loader's worker runs
none of ours. `faulthandler` can report, from a signal handler. So each process has it write to a
file in memory, and the one that asks sends the signal and reads the file through /proc.

A rank takes the signal on its monitor thread, since it could cut short a system call of the
training thread. A stopped process handles no signal, and so gives no stack.
"""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import multiprocessing.process
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..._torch.patches import spawning
from .stacks import Frame, Stack

# Programs rarely use this signal, and a process that has no handler for it ignores it.
_SIGNAL = signal.SIGURG
_NAME = re.compile(r"/memfd:meshkeeper-stack (?P<job>\S+) (?P<receiver>\d+) (?P<thread>\d+)")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ANSWER_SECONDS = 0.5
_POLL_SECONDS = 0.02
_MOST_CHILDREN = 64
_WAITS_FOR_A_CHILD = ("/utils/data/dataloader.py", "/multiprocessing/", "/concurrent/futures/")
_WAITS_FOR_WORK = tuple(
    f"/multiprocessing/{name}.py" for name in ("queues", "connection", "managers")
)


class _Answering(NamedTuple):
    job: str
    descriptor: int


_answering: _Answering | None = None


class ChildStack(NamedTuple):
    pid: int
    name: str
    stack: Stack


def answer(job: str, thread: int | None = None) -> None:
    """Let the job's other processes ask for a thread's stack, through the calling thread."""
    global _answering
    stop_answering()
    if sys.platform != "linux" or signal.getsignal(_SIGNAL) is not signal.SIG_DFL:
        return
    name = f"meshkeeper-stack {job} {threading.get_native_id()} {thread or threading.get_ident()}"
    with suppress(OSError, AttributeError):  # Some builds and sandboxes have no such files.
        _answering = _Answering(job, os.memfd_create(name))
        faulthandler.register(_SIGNAL, _answering.descriptor)
        _pass_on_to_children()


def stop_answering() -> None:
    global _answering
    answering, _answering = _answering, None
    if answering:
        # Unregistering would also remove a handler that the script has installed since.
        handler = signal.getsignal(_SIGNAL)
        if handler is signal.SIG_DFL:
            faulthandler.unregister(_SIGNAL)
        os.close(answering.descriptor)


@functools.cache
def _pass_on_to_children() -> None:
    def source() -> str:
        return f"from {__name__} import answer; answer({_answering.job!r})" if _answering else ""

    def after_fork() -> None:
        if _answering:
            answer(_answering.job)

    spawning.pass_on(source)
    os.register_at_fork(after_in_child=after_fork)


def stack_of(job: str, pid: int) -> Stack:
    """Empty if the process doesn't belong to the job, or can't be reached from this one."""
    return _stacks_of(job, [pid]).get(pid, Stack())


def may_wait_for_a_child(stack: Stack) -> bool:
    return stack.is_inside(*_WAITS_FOR_A_CHILD)


def busy_child(job: str) -> ChildStack | None:
    """A child that is not just waiting for work. One in the user's own code is preferred."""
    # `active_children` would reap those that have ended, under a thread that is joining them.
    children = list(vars(multiprocessing.process)["_children"])[:_MOST_CHILDREN]
    names = {}
    for child in children:
        with suppress(ValueError):  # The script has closed it.
            names[child.pid] = child.name
    busy = [
        ChildStack(pid, names[pid], stack)
        for pid, stack in sorted(_stacks_of(job, names).items())
        if stack.frames and not stack.is_inside(*_WAITS_FOR_WORK)
    ]
    return max(busy, key=lambda child: bool(child.stack.user_frame), default=None)


def read_dump(text: str) -> Stack:
    """Read what `faulthandler` has written for one thread."""
    frames = reversed(_FRAME.findall(text))
    return Stack.of([Frame(path, int(line), function) for path, line, function in frames])


def section_of(dump: str, thread: int) -> str:
    return dump.partition(f"0x{thread:016x}")[2].partition("\n\n")[0]


def _stacks_of(job: str, pids: Iterable[int]) -> dict[int, Stack]:
    with ExitStack() as files:
        asked = {}
        for pid in pids:
            with suppress(OSError, AttributeError):
                if found := _ask(job, pid, files):
                    asked[pid] = found
        dumps = dict.fromkeys(asked, b"")
        unfinished, deadline = set(asked), time.monotonic() + _ANSWER_SECONDS
        while unfinished and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for pid in list(unfinished):
                more = asked[pid][0].read()
                if dumps[pid] and not more:
                    unfinished.remove(pid)
                dumps[pid] += more
    return {
        pid: read_dump(section_of(dumps[pid].decode("ascii"), thread))
        for pid, (_, thread) in asked.items()
    }


def _ask(job: str, pid: int, files: ExitStack) -> tuple[BinaryIO, int] | None:
    """Signal a process. Returns the file that it will write to, and the thread to look for."""
    if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] in "Tt":
        return None
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            name = _NAME.match(os.readlink(link))
            if name and name["job"] == job:
                file = files.enter_context(link.open("rb"))
                file.seek(0, os.SEEK_END)
                ctypes.CDLL(None).tgkill(pid, int(name["receiver"]), int(_SIGNAL))
                return file, int(name["thread"])
    return None
