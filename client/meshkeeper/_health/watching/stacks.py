"""Where a thread is, as files, lines and functions. No variable is ever read."""

from __future__ import annotations

import gc
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeVar

from ..._arguments.call_sites import call_site, short_path

Result = TypeVar("Result")

# The modules from which torch makes its blocking calls. DDP waits inside the backward pass, and a
# thread that waits for another may have left the training to it.
_WAITING_IN = (
    *("torch.distributed", "torch._ops", "torch.futures", "torch.autograd", "torch.nn.parallel"),
    *("meshkeeper._torch", "threading"),
)
_MESHKEEPER = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = f"{os.path.dirname(threading.__file__)}/"
_LAUNCHERS = (
    "<frozen runpy>",
    *(_STANDARD_LIBRARY + part for part in ("runpy.py", "multiprocessing/process.py")),
    *(_MESHKEEPER + part for part in ("run/_command/", "_agent/", "cli/", "__main__.py")),
)
# Installed packages, and code that was generated or has no file.
_NOT_THE_USERS = re.compile(r"/(site|dist)-packages/|/torchinductor_|^<")


class Frame(NamedTuple):
    path: str
    line: int
    function: str

    @property
    def is_the_users(self) -> bool:
        is_library = self.path.startswith((_STANDARD_LIBRARY, _MESHKEEPER))
        return not (is_library or _NOT_THE_USERS.search(self.path))

    def __str__(self) -> str:
        return f"{short_path(self.path, 200)}:{self.line} in {self.function}"


class Stack(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """Outermost first."""

    @staticmethod
    def of(frames: Sequence[Frame]) -> Stack:
        """Leave out the frames of whatever started the program."""
        # The `meshkeeper` command is itself a script, and a forked child has its parent's frames.
        start = 0
        for at, (outer, frame) in enumerate(itertools.pairwise(frames), 1):
            is_program = frame.function == "<module>" and _is_launcher(outer)
            is_child = outer.function == "_bootstrap" and "/multiprocessing/" in outer.path
            if is_program or is_child:
                start = at
        return Stack(tuple(itertools.dropwhile(_is_launcher, frames[start:])))

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(map(str, self.frames))

    @property
    def user_frame(self) -> str:
        """The innermost frame of the user's own code, or an empty string."""
        return next((str(frame) for frame in reversed(self.frames) if frame.is_the_users), "")

    def is_inside(self, *path_parts: str) -> bool:
        """Whether one of the frames below the user's own code is in such a file."""
        inner = itertools.takewhile(lambda frame: not frame.is_the_users, reversed(self.frames))
        return any(part in frame.path for frame in inner for part in path_parts)


def script_has_ended() -> bool:
    """Whether the interpreter has begun to wait for its threads, which precedes exit handlers."""
    return bool(vars(threading)["_SHUTTING_DOWN"])


def awaited_threads() -> list[threading.Thread]:
    """The threads that keep the process alive after its script has ended."""
    return [t for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon]


def may_be_waiting(thread: int) -> bool:
    """False if the thread is clearly busy with something other than communication."""
    frame = _frame_of(thread)
    return frame is None or str(frame.f_globals.get("__name__")).startswith(_WAITING_IN)


def site_of(thread: int) -> str:
    """The line of the user's code that a thread is in, if it may be waiting there."""
    frame = _frame_of(thread)
    in_torch = frame and frame.f_globals.get("__name__") != "threading" and may_be_waiting(thread)
    return call_site(frame) if in_torch else ""


def stack_of(thread: int) -> Stack:
    """Once the script has ended, this is the stack of whichever thread keeps the process alive."""
    found = [_stack_of(thread)]
    if script_has_ended():
        found[:0] = [_stack_of(other.ident) for other in awaited_threads() if other.ident]
    return next((stack for stack in found if stack.user_frame), found[0])


def stack_of_error(error: BaseException) -> Stack:
    """From the program's first frame, even while the exception is still on its way there."""
    trace = error.__traceback__
    caller = trace.tb_frame.f_back if trace else None
    outer = list(traceback.walk_stack(caller))[::-1] if caller else []
    return _stack([*outer, *traceback.walk_tb(trace)])


def exception_of(thread: int) -> BaseException | None:
    """The exception that a thread is handling."""
    found: object = _without_collection(sys._current_exceptions).get(thread)
    found = found[1] if isinstance(found, tuple) else found  # Before Python 3.12.
    return found if isinstance(found, BaseException) else None


def _stack_of(thread: int) -> Stack:
    frame = _frame_of(thread)
    return _stack(list(traceback.walk_stack(frame))[::-1] if frame else ())


def _stack(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    return Stack.of([Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames])


def _frame_of(thread: int) -> FrameType | None:
    """If the thread has ended, this is the frame of the main thread."""
    frames = _without_collection(sys._current_frames)
    try:
        return frames.get(thread) or frames.get(threading.main_thread().ident or 0)
    finally:
        # The dictionary refers back to this frame. That cycle would keep the variables of every
        # thread's functions, such as tensors, after those functions have returned.
        frames.clear()


def _without_collection(read_all_threads: Callable[[], Result]) -> Result:
    # In these releases, a collection that starts inside the call can deadlock the interpreter.
    if (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled():
        gc.disable()
        try:
            return read_all_threads()
        finally:
            gc.enable()
    return read_all_threads()


def _is_launcher(frame: Frame) -> bool:
    return frame.path.startswith(_LAUNCHERS)
