"""Runs a call that blocks in C++, where no signal, timeout or news of a peer reaches it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_IDLE_SECONDS = 0.5


class Task(Generic[Result]):
    """A call on another thread. Nothing can stop it, but its caller need not wait for it."""

    def __init__(
        self,
        call: Callable[[], Result],
        on_done: Callable[[], None],
        threads: Threads | None = None,
    ) -> None:
        """Without `threads`, it gets a thread of its own."""
        self.done = False
        self.result: Result | None = None
        self.error: Exception | None = None
        self._calls, self._on_done = [call], on_done
        if threads:
            threads.inbox().put(self)
        else:
            _start(self.run)

    def run(self, on_free: Callable[[], object] = lambda: None) -> None:
        try:
            self.result = self._calls.pop()()
        except Exception as error:
            # Its frames would keep a half-built group, and so its connections, alive.
            error.__context__ = None
            self.error = error.with_traceback(None)
        on_free()
        self.done = True
        self._on_done()


_Inbox = queue.SimpleQueue[Task[Any]]


class Threads:
    """Starting a thread is a tenth of a small group's build, so one waits a moment for the next.

    An executor's threads would keep the process from exiting for as long as one is blocked.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        """Whoever removes an inbox from here decides what its thread does next."""

    def prepare(self) -> None:
        """Have a thread ready."""
        self._idle.append(self.inbox())

    def inbox(self) -> _Inbox:
        """Of a thread that is free, and that then waits for one task."""
        try:
            return self._idle.pop()
        except IndexError:
            inbox = _Inbox()
            _start(lambda: self._serve(inbox))
            return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS).run(lambda: self._idle.append(inbox))
            except queue.Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:
                    continue
                return


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="meshkeeper-build", daemon=True).start()
