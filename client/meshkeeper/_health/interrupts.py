"""Raises an exception in another thread, whose NCCL operation is about to be aborted.

A thread doesn't wait for an NCCL operation, but for the device, later, in a call such as `item()`.
After an abort, that call returns garbage and no error. No function of ours or of the group is on
that path, so nothing could raise there.

So the error is delivered as Ctrl-C's is: Python raises it as soon as the thread runs any code. If
that is arranged before the abort, the thread never gets to use the garbage.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any


class _MainThreadCalls(list[Callable[[], None]]):
    """Python can be left only a C function for the main thread. `PyObject_IsTrue` leads here."""

    def __bool__(self) -> bool:
        self.pop(0)()
        return False


_main_thread_calls = _MainThreadCalls()


def call_on_main_thread(function: Callable[[], None]) -> None:
    """Have the main thread call `function` between two of its instructions, and raise if it does.

    Unlike `raise_in`, this leaves the decision until the thread has come back from C, where it may
    have met an error of its own.
    """
    _main_thread_calls.append(function)
    api = ctypes.pythonapi
    api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_main_thread_calls))


def raise_in(thread: int, kind: type[Exception], make: Callable[[], Exception]) -> None:
    """Have the thread with this `ident` raise `make()`, which runs there and returns a `kind`."""

    def new(_: type) -> Exception:
        return make()

    # Python takes only a class, which it calls with no arguments.
    delivery: Any = type(kind.__name__, (kind,), {"__new__": new})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(delivery))
