"""Connects the sampling thread to a worker's session, and reports the exception that ends it."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.protocol.messages import Claim, Progress

from .._arguments import settings
from .._health.watching import stacks
from .._health.watching.reporter import Conversation, Reporter
from .._health.watching.sampler import Standstill
from .._protocol.states import Footing
from .._torch import recorder
from .driver import Driver

# The peers fail as soon as this worker's groups close, and the first failure should arrive first.
_CRASH_SECONDS = 0.5


class Watching:
    """Make it before the connection starts, so that the first Hello says whether it is on."""

    def __init__(self, driver: Driver, training_thread: int | None = None) -> None:
        self._driver = driver
        self._reports_crash = settings.watching()
        self._reporter: Reporter | None = None
        if settings.watching() and recorder.is_on():
            thread = training_thread or threading.get_ident()
            self._reporter = Reporter(self, thread)
            driver.connection.to_sampler = self._reporter.deliver
            driver.session.watched = True

    @property
    def standstill(self) -> Standstill | None:
        """Set while one of this process's operations stands still, unless watching is off."""
        return self._reporter.standstill if self._reporter else None

    @property
    def claim(self) -> Claim:
        return self._driver.session.claim

    def conversation(self) -> Conversation | None:
        session = self._driver.session
        with self._driver.lock:
            if not (session.online and session.joined and session.footing is Footing.RUNNING):
                return None
            return Conversation(session.joined.generation, self._driver.connection.streams)

    def offer(self, progress: Progress) -> None:
        self._driver.connection.offer(progress)

    def report(self, error: BaseException | None) -> None:
        """Put an exception on the job's timeline. Only a worker's first counts."""
        crash = stacks.crash_of(error) if self._reports_crash else None
        if crash and self._driver.session.footing.has_stood:
            self._reports_crash = False
            self._driver.connection.offer(crash, _CRASH_SECONDS)

    def stop(self) -> None:
        """Call it before leaving the job. It reports an exception that is on its way out."""
        self.report(sys.exc_info()[1])
        reporter, self._reporter = self._reporter, None
        if reporter:
            reporter.stop()


def fatal_exception() -> BaseException | None:
    """In an exit handler: the exception that has ended the script."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


# On import, because many scripts make their default group before their client.
with suppress(InvalidConfigError):  # The client raises it.
    if settings.watching():
        recorder.turn_on()
