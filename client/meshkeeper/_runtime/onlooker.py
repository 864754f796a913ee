"""Takes part in a job only to be watched.

It joins from a thread of its own. So the script never waits for the coordinator, and whatever goes
wrong here costs it only a warning.
"""

from __future__ import annotations

import atexit
import math
import multiprocessing
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_NAME_LENGTH
from meshkeeper_proto.transport.dialing import Credentials, Dialer

from .._arguments import settings
from .._health.watching.stacks import crash_of
from .._protocol.session import Call, Session
from .._protocol.states import CallState
from .._torch import backends
from . import launch, process
from .driver import Driver
from .watching import Watching, fatal_exception

_LOOK_SECONDS = 0.05
_SETTLED_LOOK_SECONDS = 0.5
_LAST_CHANCE_SECONDS = 2.0
"""How long the exit of a very short script waits for the join."""


class Onlooker:
    """The default group's place in the job.

    It lasts until the process exits or makes another default group: a script's `finally` often
    destroys the group before the exception that ends the script is known.
    """

    def __init__(self, job: str, warn: Callable[[str], None], earlier: Onlooker | None) -> None:
        self._pid = os.getpid()
        self._job, self._warn = job, warn
        self._place = settings.Place(dist.get_rank(), dist.get_world_size())
        self._identity = backends.default_identity()
        self._training_thread = threading.get_ident()
        self._leaving = threading.Event()
        self._give_up_at = math.inf
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(earlier,), name="meshkeeper-join", daemon=True
        )
        self._thread.start()
        atexit.register(self._at_exit)
        if multiprocessing.parent_process():  # Such a process may end without exit handlers.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def leave(self, error: BaseException | None = None, patience: float = 0.0) -> None:
        if not self._leaving.is_set():
            self._error, self._give_up_at = error, time.monotonic() + patience
            self._leaving.set()
        self._thread.join(3 * _LAST_CHANCE_SECONDS)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.leave(fatal_exception() or sys.exc_info()[1], _LAST_CHANCE_SECONDS)

    def _run(self, earlier: Onlooker | None) -> None:
        if earlier:
            earlier.leave()
        try:
            self._take_part()
        except Exception as error:
            if not self._leaving.is_set():
                self._warn(f"{self._job} is not watched: {error}")

    def _take_part(self) -> None:
        dialer = Dialer(settings.addresses(None), Credentials.from_environment())
        claim = launch.claim(self._job, self._place, settings.DEFAULT_TIMEOUT, self._cancelled)
        # A launch of its own, so that no generation mixes onlookers with the script's clients.
        claim = replace(claim, launch_id=f"watch-{claim.launch_id}"[:MAX_NAME_LENGTH])
        driver = Driver(Session(secrets.randbits(64), claim), dialer, lambda: None)
        watching, call = Watching(driver, self._training_thread), driver.session.join("", "")
        driver.connection.start()
        try:
            if self._await_join(driver, call):
                while not _has_client() and not self._leaving.wait(_SETTLED_LOOK_SECONDS):
                    pass
        finally:
            watching.report(self._error)
            watching.stop()
            driver.connection.close(died=crash_of(self._error) is not None)

    def _await_join(self, driver: Driver, call: Call) -> bool:
        """A coordinator that comes only later can still watch the rest of the run."""
        connection, addresses = driver.connection, driver.connection.dialer.addresses
        while not driver.wait_for(lambda: call.state is CallState.ANSWERED, _LOOK_SECONDS):
            is_absent = not connection.reached and connection.streams > len(addresses)
            if is_absent:
                self._warn(
                    f"{self._job} is not watched: no coordinator answers at "
                    f"{','.join(addresses)} (MESHKEEPER_ADDRESS)"
                )
            if _has_client() or self._cancelled() or (is_absent and self._leaving.is_set()):
                return False
        if call.error:
            raise call.error
        with driver.changing() as session:
            session.finish(call)
            session.stand(self._identity)
        return True

    def _cancelled(self) -> MeshkeeperError | None:
        is_late = time.monotonic() >= self._give_up_at
        return MeshkeeperError("the script ended before it had joined") if is_late else None


def _has_client() -> bool:
    """A client is watched itself, and needs the rank."""
    return process.current().membership is not None


def is_needed() -> bool:
    """For the default group. The other ranks of a simulated one are no processes."""
    return not _has_client() and dist.get_backend() not in ("fake", "threaded")
