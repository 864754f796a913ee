"""Carries out the protocol's flows, and owns the one lock on the worker's state.

Three kinds of thread share that state: the user's, the connection's, and those that watch in the
background. The user's may also be interrupted, between any two bytecodes, by a signal handler that
calls into the client. These rules keep them from waiting for each other:

- Nothing blocks while it holds `lock`: no wait, no store, no collective, no logging.
- Only one thread at a time waits here, the one whose request is under way.
- `wake` takes no lock, and a wake-up that comes just before the wait is not lost. A `Condition`
  gives neither, which is why the waiter reads a queue.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.transport.dialing import Dialer

from .._protocol import requests
from .._protocol.session import Session
from .background import Threads
from .connection import Connection

log = logging.getLogger("meshkeeper")

Result = TypeVar("Result")


class Driver:
    def __init__(self, session: Session, dialer: Dialer, on_change: Callable[[], None]) -> None:
        """`on_change` is called, under the lock, whenever the connection has changed `session`."""
        self.session = session
        self.lock = threading.RLock()
        """Enough for reading the session. To change it, use `changing`."""
        self.connection = Connection(session, dialer, self.lock, self._changed)
        self.threads = Threads()
        """For builds."""
        self._on_change = on_change
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._warnings: list[str] = []
        self._interrupts: list[BaseException] = []
        self._idle_work: list[Callable[[], object]] = []

    @contextmanager
    def changing(self) -> Iterator[Session]:
        """Take the lock, and afterwards send whatever the session has queued."""
        with self.lock:
            try:
                yield self.session
            finally:
                self.connection.post()

    @contextmanager
    def while_waiting(self, work: Callable[[], object]) -> Iterator[None]:
        """Do `work` when a flow first waits for the coordinator, if one does."""
        self._idle_work.append(work)
        try:
            yield
        finally:
            with suppress(ValueError):
                self._idle_work.remove(work)

    def wake(self) -> None:
        """Have the waiting thread look again. Safe from any thread, and from a signal handler."""
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether `condition`, which is tested under the lock, came true in time."""
        deadline = time.monotonic() + seconds
        while True:
            with self.lock:
                if condition():
                    return True
            if time.monotonic() >= deadline:
                return False
            self._sleep(deadline)

    def patience(self, timeout: float) -> requests.Patience:
        unavailable = self.connection.dialer.unavailable
        return requests.Patience(timeout, time.monotonic, self._warnings.append, unavailable)

    def run(
        self,
        flow: requests.Flow[Result],
        perform: Callable[[Any], object],
        cancelled: Callable[[], MeshkeeperError | None],
    ) -> Result:
        """Run a flow to its end. `perform` carries out each step but a wait, without the lock."""
        answer: object = None
        try:
            if error := cancelled():
                raise error
            while True:
                # The flow hears of a finished step even if it is then cancelled: a group that was
                # built must be reported as built, since the other members have it.
                with self.changing():
                    step, answer = flow.send(answer), None
                self._log_warnings()
                self.raise_held_back()
                if error := cancelled():
                    raise error
                if not isinstance(step, requests.Wait):
                    answer = perform(step)
                elif self._idle_work:
                    self.connection.let_send()  # It needs the GIL, which the work would keep.
                    self._idle_work.pop()()
                else:
                    self._sleep(step.until)
        except StopIteration as end:
            result: Result = end.value
            return result
        finally:
            with self.changing():
                flow.close()
            self._log_warnings()
            self.raise_held_back()

    def raise_after_step(self, interrupt: BaseException) -> None:
        """Hold back an exception, such as Ctrl-C's, until the flow has the step's outcome."""
        self._interrupts[:] = [interrupt]

    def raise_held_back(self) -> None:
        if self._interrupts:
            raise self._interrupts.pop() from None

    def _sleep(self, until: float) -> None:
        with suppress(queue.Empty):
            self._wake_ups.get(timeout=max(until - time.monotonic(), 0))

    def _changed(self) -> None:
        self._on_change()
        self.wake()

    def _log_warnings(self) -> None:
        while self._warnings:
            log.warning("rank %d: %s", self.session.claim.rank, self._warnings.pop(0))
