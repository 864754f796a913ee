"""The one thread on which a worker polls: for failures, for progress, for groups that connect.

Every thread that wakes up takes the GIL from training, so all polling shares this one. A task that
blocked here would starve the others, and an abort of NCCL can block for a minute. So a task hands
whatever may block to `MonitorTask.offload`, which holds up only that task.

The thread runs while there is a task, also during the exit handlers. This module imports no torch.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger("meshkeeper")

_RETRY_SECONDS = 0.5


class MonitorTask:
    """A function that the monitor thread calls again and again, from `start` until `stop`."""

    def __init__(self, name: str, poll: Callable[[], float]) -> None:
        """`poll` must not block, and returns the seconds until it is to be called again."""
        self._name, self._poll = name, poll
        self._due = 0.0
        self._is_woken = self._is_stopped = self._is_offloading = self._has_failed = False
        self._polling = threading.RLock()
        self._helper: threading.Thread | None = None

    def start(self, delay: float = 0.0) -> None:
        self._due = time.monotonic() + delay
        _monitor.add(self)

    def wake(self) -> None:
        """Have the task polled without delay. Any thread or signal handler may call this."""
        self._is_woken = True
        _monitor.wake()

    def offload(self, call: Callable[[], object]) -> None:
        """From within `poll`, make one call on a helper thread. The next poll waits for its end."""

        def run() -> None:
            with self._logging_errors():
                call()
            self._is_offloading = False
            _monitor.wake()

        helper = threading.Thread(target=run, name="meshkeeper-offload", daemon=True)
        self._is_offloading = True
        try:
            helper.start()
        except RuntimeError:  # From Python 3.12 on, an interpreter that is exiting starts none.
            run()
        else:
            self._helper = helper

    def stop(self, timeout: float | None) -> None:
        """End the task, and wait for a poll or an offloaded call that is under way.

        A task that uses torch must be stopped before the interpreter ends, since a thread that is
        inside torch at that moment aborts the process.
        """
        self._is_stopped = True
        _monitor.wake()
        if self._polling.acquire(timeout=-1 if timeout is None else timeout):
            self._polling.release()
        # A finalizer may call this on any thread, even on the helper.
        if self._helper and self._helper is not threading.current_thread():
            self._helper.join(timeout)

    def _poll_if_due(self) -> float:
        """Returns the time at which the monitor should come back to this task."""
        with self._polling:
            is_due = self._is_woken or time.monotonic() >= self._due
            if is_due and not self._is_stopped and not self._is_offloading:
                self._is_woken, delay = False, _RETRY_SECONDS
                with self._logging_errors():
                    delay = self._poll()
                self._due = time.monotonic() + delay
        return threading.TIMEOUT_MAX if self._is_offloading else self._due

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._has_failed:
                log.exception("%s failed; training goes on", self._name)
            self._has_failed = True


class _Monitor:
    def __init__(self) -> None:
        self._tasks: list[MonitorTask] = []
        self._is_running = False
        self._lock = threading.RLock()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, task: MonitorTask) -> None:
        with self._lock:
            self._tasks.append(task)
            if not self._is_running:
                threading.Thread(target=self._run, name="meshkeeper-monitor", daemon=True).start()
                self._is_running = True
        self.wake()

    def wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _run(self) -> None:
        while (due := self._poll_tasks()) is not None:
            with suppress(queue.Empty):
                self._wake_ups.get(timeout=max(due - time.monotonic(), 0))

    def _poll_tasks(self) -> float | None:
        """Returns when the next task is due, or None if the thread is to end."""
        with self._lock:
            self._tasks = [task for task in self._tasks if not task._is_stopped]
            tasks, self._is_running = self._tasks.copy(), bool(self._tasks)
        return min((task._poll_if_due() for task in tasks), default=None)


_monitor = _Monitor()


def _forget_in_child() -> None:
    """A forked child has no monitor thread, and must not run its parent's tasks on a new one."""
    global _monitor
    _monitor = _Monitor()


os.register_at_fork(after_in_child=_forget_in_child)
