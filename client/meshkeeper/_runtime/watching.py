"""Connects a worker's reports of its progress and of its crash to its session.

A process that is only watched uses this module before its script has imported torch.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from meshkeeper_proto.protocol.messages import Claim, Crash, Position, Progress

from .._arguments import settings
from .._health.watching.crashes import CrashReporter
from .._health.watching.reporter import Conversation, Reporter
from .._protocol.states import Footing
from .driver import Driver

if TYPE_CHECKING:
    from .._health.watching.sampler import Standstill

# The peers fail as soon as this worker's groups close, and the first failure should arrive first.
_CRASH_SECONDS = 0.5
_RECEIPT_SECONDS = 1.0

make_way: Callable[[], None] = lambda: None  # noqa: E731
"""Called before a client joins, so that a `WatchOnlySession` gives up the process's rank."""
sessions = 0
"""How many this process has had, with a client or without."""


class Watching:
    """Make it before the connection starts, so that the first Hello says whether it is on."""

    def __init__(
        self, driver: Driver, training_thread: int | None = None, *, is_early: bool = False
    ) -> None:
        """If it `is_early`, there may be no torch yet, and the caller calls `sample` later."""
        global sessions
        sessions += 1
        if not driver.session.claim.watch_only:
            make_way()
        self._driver, self._is_on = driver, settings.watching()
        self._crashes = CrashReporter(self._send_crash)
        self._reporter: Reporter | None = None
        thread = training_thread or threading.get_ident()
        if self._is_on and (is_early or can_sample()):
            self._reporter = Reporter(self, self._crashes, thread)
            driver.connection.to_sampler = self._reporter.deliver
            driver.session.watched = True
        if self._is_on and not is_early:
            self.sample(thread)

    def sample(self, training_thread: int, with_recorder: bool = True) -> None:
        """Begin to look at torch's operations, or go on with another thread or the recorder."""
        from .._health.watching.sampler import Sampler
        from .._torch.patches import group_calls, transfer_log

        if reporter := self._reporter:
            transfer_log.install()
            group_calls.install()
            reporter.sample_with(Sampler(training_thread, with_recorder), training_thread)
            self._crashes.last_position = self._last_position

    @property
    def standstill(self) -> Standstill | None:
        """Set while one of this process's operations stands still, unless watching is off."""
        sampler = self._reporter and self._reporter.sampler
        return sampler.standstill if sampler else None

    @property
    def claim(self) -> Claim:
        return self._driver.session.claim

    def conversation(self) -> Conversation | None:
        session = self._driver.session
        with self._driver.lock:
            is_running = session.footing is Footing.RUNNING
            if not session.online or not (is_running or session.claim.watch_only):
                return None
            generation = session.joined.generation if session.joined else ""
            return Conversation(generation, self._driver.connection.streams)

    def offer(self, progress: Progress) -> None:
        self._driver.connection.offer(progress)

    def report(self, error: BaseException | None, tentative: bool = False) -> None:
        """Put an exception on the job's timeline. Only a worker's first counts."""
        if error and (reporter := self._reporter):
            reporter.report_fatal_signals()
        if self._is_on:
            self._crashes.report(error, tentative)

    def announce_exit(self) -> bool:
        """Returns whether the coordinator will take the end of the stream for a clean exit."""
        is_heard = self._reporter and self._driver.session.joined and self.conversation()
        return bool(is_heard and self._reporter and self._reporter.announce_exit(_RECEIPT_SECONDS))

    def stop(self) -> None:
        """Call it before leaving the job. It reports an exception that is on its way out."""
        self.report(sys.exc_info()[1])
        reporter, self._reporter = self._reporter, None
        if reporter:
            reporter.stop()

    def _last_position(self) -> Position | None:
        sampler = self._reporter and self._reporter.sampler
        return sampler.last_position() if sampler else None

    def _send_crash(self, crash: Crash) -> bool:
        session = self._driver.session
        has_seat = session.footing.has_stood or bool(session.claim.watch_only and session.joined)
        if has_seat:
            self._driver.connection.offer(crash, _CRASH_SECONDS)
        return has_seat


def can_sample() -> bool:
    from .._torch import recorder

    return recorder.is_on()
