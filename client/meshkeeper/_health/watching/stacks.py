"""Where a thread is, as files, lines and functions. No variable is ever read."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
import traceback
from types import FrameType

from meshkeeper_proto.limits import MAX_STACK_FRAMES
from meshkeeper_proto.protocol.messages import Crash

from ..._arguments.call_sites import call_site, short_path

# The modules from which torch makes its blocking calls. DDP waits inside the backward pass, and a
# thread that waits for another may have left the training to it.
_WAITING_IN = (
    *("torch.distributed", "torch._ops", "torch.futures", "torch.autograd", "torch.nn.parallel"),
    *("meshkeeper._torch", "threading"),
)
_LAUNCHERS = ("runpy", "meshkeeper.run._command", "meshkeeper.cli", "meshkeeper.__main__")


def frame_of(thread: int) -> FrameType | None:
    """Of the main thread, if that one has ended."""
    frames = _all_frames()
    try:
        return frames.get(thread) or frames.get(threading.main_thread().ident or 0)
    finally:
        # It refers back to this frame. That cycle would keep the variables of every thread's
        # functions, such as tensors, after those have returned.
        frames.clear()


def _all_frames() -> dict[int, FrameType]:
    # In these releases, a collection that starts inside the call can deadlock the interpreter.
    if (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled():
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            gc.enable()
    return sys._current_frames()


def may_be_waiting(thread: int) -> bool:
    """False if the thread is clearly busy with something other than communication."""
    frame = frame_of(thread)
    return frame is None or str(frame.f_globals.get("__name__")).startswith(_WAITING_IN)


def site_of(thread: int) -> str:
    """The line of the user's code that a thread is in, if it may be waiting there."""
    frame = frame_of(thread)
    in_torch = frame and frame.f_globals.get("__name__") != "threading" and may_be_waiting(thread)
    return call_site(frame) if in_torch else ""


def stack_of(thread: int) -> tuple[str, ...]:
    frame = frame_of(thread)
    innermost = itertools.islice(traceback.walk_stack(frame), MAX_STACK_FRAMES) if frame else ()
    return _lines(list(innermost)[::-1])


def crash_of(error: BaseException | None) -> Crash | None:
    """None unless the exception is a failure."""
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return None
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return None
        error = error.__context__ or error  # As when `torch.multiprocessing` ends a failed rank.
    try:
        message = str(error)
    except Exception:
        message = ""
    name = type(error).__name__
    stack = _lines(list(traceback.walk_tb(error.__traceback__)))
    return Crash(f"{name}: {message}" if message else name, stack)


def line(path: str, number: int, function: str) -> str:
    return f"{short_path(path, 200)}:{number} in {function}"


def _lines(frames: list[tuple[FrameType, int]]) -> tuple[str, ...]:
    """Outermost first, from the program's own first frame."""
    # The `meshkeeper` command is itself a script, and a launcher may run inside a forked child.
    starts = [
        i
        for i, (frame, _) in enumerate(frames[1:], 1)
        if frame.f_code.co_name == "<module>" and _is_launcher(frames[i - 1][0])
    ]
    own = itertools.dropwhile(
        lambda entry: _is_launcher(entry[0]), frames[max(starts, default=0) :]
    )
    return tuple(line(f.f_code.co_filename, number, f.f_code.co_name) for f, number in own)


def _is_launcher(frame: FrameType) -> bool:
    module = getattr(frame.f_globals.get("__spec__"), "name", "")
    return str(module).startswith(_LAUNCHERS)
