"""Keeps the script from reading the garbage that an aborted NCCL operation leaves on the GPU.

Plain torch ends the process when an operation fails. Here it lives on, so that it can recover, and
the abort would let an `item()` or a `cpu()` return garbage and no error. So, before the abort:

- torch is told to refuse every call that waits for the GPU, on all threads, until `clear`.
- A thread that is inside such a call already is interrupted with an error.
- So is the main thread, wherever it is, if it trains. It may be in a call that can't be told by its
  name, such as `float()`, or may have queued a copy to the host earlier.
"""

from __future__ import annotations

import dis
import functools
import logging
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass
from types import FrameType

import torch
import torch.distributed as dist

from meshkeeper_proto.errors import MeshkeeperError

from .. import interrupts

log = logging.getLogger("meshkeeper")

ADVICE = ". Save nothing, and call recover()."
_CLIENT_MODULES = tuple(
    f"meshkeeper.{name}" for name in ("client", "_runtime.process", "_elastic", "_links")
)
_WAITS_FOR_GPU = ("cpu", "to", "item", "tolist", "copy_", "synchronize")


@dataclass(slots=True)
class _TaintState:
    is_marked: bool = False
    may_interrupt_main: bool = False
    """False once that thread has had the error. A second would hit it on its way to recover()."""
    earlier_mode: int | None = None
    """torch's `sync_debug_mode` before it was told to refuse."""


_state = _TaintState()


def error(reason: str) -> RuntimeError:
    """The error for the calling thread to raise."""
    if threading.current_thread() is threading.main_thread():
        _state.may_interrupt_main = False
    made: RuntimeError = dist.DistBackendError(
        f"this process's results can't be trusted: {reason}{ADVICE}"
    )
    return made


def mark(reason: str) -> None:
    """Call it once, before the abort."""
    _state.is_marked = True
    if torch.cuda.is_initialized():
        _state.earlier_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the mode may miss some calls.
            torch.cuda.set_sync_debug_mode("error")
        log.warning("until recover(), each synchronizing CUDA operation raises: %s", reason)
        _interrupt_other_threads(reason)
    interrupts.call_on_main_thread(functools.partial(_interrupt_main_thread, reason))


def clear() -> None:
    """The thread that calls this, to start or to recover, counts as the one that trains."""
    if _state.earlier_mode is not None:
        torch.cuda.set_sync_debug_mode(_state.earlier_mode)
    _state.is_marked, _state.earlier_mode = False, None
    _state.may_interrupt_main = threading.current_thread() is threading.main_thread()


def _interrupt_other_threads(reason: str) -> None:
    spared = (threading.get_ident(), threading.main_thread().ident)
    for thread, frame in sys._current_frames().items():
        if thread not in spared and _waits_for_gpu(frame):
            interrupts.raise_in(thread, dist.DistBackendError, lambda: error(reason))


def _interrupt_main_thread(reason: str) -> None:
    frame = sys._getframe().f_back
    while frame and frame.f_globals is vars(interrupts):
        frame = frame.f_back
    if frame and _state.is_marked and (_waits_for_gpu(frame) or _is_training(frame)):
        raise error(reason)


def _is_training(frame: FrameType) -> bool:
    # A thread that handles a failure is on its way to recover(), or out of the program.
    handled = sys.exc_info()[1]
    if not _state.may_interrupt_main or isinstance(handled, RuntimeError | MeshkeeperError):
        return False
    if handled is not None and not isinstance(handled, Exception):
        return False
    # Neither a lock's state nor the client's would survive an error at any place. The client's
    # calls raise by themselves.
    modules = [str(outer.f_globals.get("__name__")) for outer, _ in traceback.walk_stack(frame)]
    return modules[0] != "threading" and not any(m.startswith(_CLIENT_MODULES) for m in modules)


def _waits_for_gpu(frame: FrameType) -> bool:
    """Only the names on its current line tell which C function a thread is in."""
    code = frame.f_code
    spans = [range(start, end) for start, end, line in code.co_lines() if line == frame.f_lineno]
    return any(
        step.opname in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_SUPER_ATTR")
        and step.argval in _WAITS_FOR_GPU
        and any(step.offset in span for span in spans)
        for step in dis.get_instructions(code)
    )
