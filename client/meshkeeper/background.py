"""Runs a call that blocks in torch's C++, where no signal or news of a dead peer can reach it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from meshkeeper_proto.errors import MeshkeeperError

Result = TypeVar("Result")


class _Abandoned(BaseException):
    pass


class Task(Generic[Result]):
    """A call on a thread of its own, which the caller can walk away from."""

    def __init__(self, call: Callable[[], Result], changed: threading.Condition) -> None:
        self.abandoned = False
        self._call = call
        self._changed = changed
        # Settles whether the call ends or is abandoned first. `changed` can't: an exception that
        # is injected while a thread takes a Condition leaves the Condition locked.
        self._race = threading.Lock()
        self._done = False
        self._results: list[Result] = []
        self._errors: list[Exception] = []

    def run(self, stop: Callable[[], MeshkeeperError | None]) -> Result:
        """Return the result, or raise what `stop` returns first. The caller holds the lock."""
        thread = threading.Thread(target=self._work, name="meshkeeper-build", daemon=True)
        try:
            thread.start()
            while not self._done:
                if error := stop():
                    raise error
                self._changed.wait()
        finally:
            with self._race:
                self.abandoned = not self._done
                if self.abandoned and thread.ident:
                    # Should the C++ ever return, the thread must not register a stale group.
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread.ident), ctypes.py_object(_Abandoned)
                    )
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _work(self) -> None:
        try:
            try:
                self._results.append(self._call())
            except Exception as error:
                self._errors.append(error)
            with self._race:
                self._done = True
            if not self.abandoned:
                with self._changed:
                    self._changed.notify_all()
        except _Abandoned:
            self._results.clear()
            self._errors.clear()
