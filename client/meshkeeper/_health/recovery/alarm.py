"""Raises in a script that never asks whether its NCCL operations were aborted.

Plain torch ends the process when an operation fails. Here it lives on, so that it can recover, and
the abort lets its `item()` or `torch.save` return with rubbish. A script that checks finds that
out. Any other would be worse off than with plain torch, for the length of the grace.

So that one gets its error as Ctrl-C's is delivered: as soon as the main thread runs any code. This
is arranged before the abort, so the thread never gets to use the rubbish.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import traceback

import torch.distributed as dist

ADVICE = ". Save nothing, and call recover()."
_CLIENT_CALLS = ("meshkeeper.client", "meshkeeper._runtime.process")


class _Alarm:
    def __init__(self) -> None:
        self.waived = False
        self.is_on_main_thread = False
        self.reason: str | None = None

    def __bool__(self) -> bool:
        """Runs on the main thread, between two of its instructions."""
        reason, self.reason = self.reason, None
        # A second error would hit a script that is already on its way to recover().
        if reason and sys.exc_info()[1] is None and not _is_inside_the_client():
            raise untrusted(reason)
        return False


_alarm = _Alarm()


def untrusted(reason: str) -> RuntimeError:
    error: RuntimeError = dist.DistBackendError(
        f"this process's results can't be trusted: {reason}{ADVICE}"
    )
    return error


def waive() -> None:
    """The script checks for itself, and needs no error at a place that it didn't choose."""
    _alarm.waived = True


def reset() -> None:
    """The training thread calls this. If that is not the main one, there is no alarm."""
    _alarm.reason = None
    _alarm.is_on_main_thread = threading.current_thread() is threading.main_thread()


def ring(reason: str) -> None:
    if _alarm.is_on_main_thread and not _alarm.waived:
        _alarm.reason = reason
        # Only a C function can be left for the main thread, and this one calls `__bool__`.
        api = ctypes.pythonapi
        api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_alarm))


def _is_inside_the_client() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in _CLIENT_CALLS for frame, _ in frames)
