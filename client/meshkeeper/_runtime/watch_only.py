"""Takes part in a job only to be watched, from a process's start until it has exited.

The session joins from a thread of its own. So the script never waits for the coordinator, and
whatever goes wrong here costs it only a warning.

A rank can hang before it has a default group, and even before it has imported torch. So a session
joins early, with the rank that its launcher gave it, and names its launch after the address at
which the ranks will meet. Both are guesses. If the default group proves one of them wrong, or the
job hasn't formed soon after, the session joins again, with the group's rank and an id that the
ranks agree on through the group's store.
"""

from __future__ import annotations

import atexit
import hashlib
import math
import multiprocessing
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_NAME_LENGTH
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.protocol.messages import Claim
from meshkeeper_proto.transport.dialing import Credentials, Dialer

from .._arguments import settings
from .._health.watching.crashes import fatal_exception, is_failure
from .._protocol.session import Call, Session
from .._protocol.states import CallState, Footing
from . import watching
from .driver import Driver

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 10.0
"""This long after the default group was made, an early join must have succeeded."""
_LAST_CHANCE_SECONDS = 2.0
"""How long the exit of a very short script waits for the join."""
_REJOIN_KEY = "meshkeeper/rejoin"


class EarlyJoin(NamedTuple):
    place: settings.Place
    meeting_point: str
    """Any text that is equal on all ranks of this launch, and on those of no other."""
    is_superseded: Callable[[], bool] = lambda: False
    """Whether the process has turned out to be only the parent of the ranks."""
    addresses: tuple[str, ...] | None = None
    """The coordinator's, if they are not those in the environment."""


class _World(NamedTuple):
    place: settings.Place
    identity: Identity
    made_at: float
    needs_rejoin: bool


class WatchOnlySession:
    """A process's place in the job, for one default group.

    It outlasts that group, until the process exits or makes another: a script's `finally` often
    destroys the group before the exception that ends the script is known.
    """

    def __init__(
        self,
        job: str,
        warn: Callable[[str], None],
        early: EarlyJoin | None,
        earlier: WatchOnlySession | None = None,
    ) -> None:
        """Without `early`, the default group must exist."""
        self.pid, self.early = os.getpid(), early
        self._job, self._warn = job, warn
        self._addresses = (early and early.addresses) or settings.addresses(None)
        self._training_thread = threading.get_ident()
        self._world: _World | None = None
        self._watching: watching.Watching | None = None
        self._has_torch = self._is_leaving = self._is_exiting = False
        self._give_up_at = math.inf
        self._error: BaseException | None = None
        self._changed = threading.Event()
        if not early:
            self.note_default_group()
        self._thread = threading.Thread(
            target=self._run, args=(earlier,), name="meshkeeper-join", daemon=True
        )
        self._thread.start()
        watching.make_way = self.leave
        atexit.register(self._at_exit)
        if multiprocessing.parent_process():  # Such a process may end without exit handlers.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    @property
    def awaits_default_group(self) -> bool:
        return not self._world and not self._is_leaving

    def note_torch(self) -> None:
        self._has_torch = True
        self._changed.set()

    def note_default_group(self) -> None:
        import torch.distributed as dist

        from .._torch import backends

        place = settings.Place(dist.get_rank(), dist.get_world_size())
        addresses, self._addresses = self._addresses, settings.addresses(None)
        was_right = self.early and self.early.place == place and addresses == self._addresses
        needs_rejoin = not (was_right and watching.can_sample())
        self._training_thread = threading.get_ident()
        self._world = _World(place, backends.default_identity(), time.monotonic(), needs_rejoin)
        self._changed.set()

    def note_destruction(self) -> None:
        """The script is destroying its default group, perhaps because of an exception."""
        if self._watching and self._world:
            self._watching.report(sys.exc_info()[1], tentative=True)

    def note_exit_call(self, error: SystemExit) -> None:
        """An exit handler can't see this exception."""
        self._error = error

    def leave(self, patience: float = 0.0) -> None:
        if os.getpid() != self.pid:
            return
        if not self._is_leaving:
            self._give_up_at, self._is_leaving = time.monotonic() + patience, True
            self._changed.set()
        self._thread.join(3 * _LAST_CHANCE_SECONDS)

    def _at_exit(self) -> None:
        if not self._is_leaving:
            self._error = self._error or fatal_exception() or sys.exc_info()[1]
            self._is_exiting = True
            self.leave(_LAST_CHANCE_SECONDS if self._world or is_failure(self._error) else 0.0)

    # ---- On the session's own thread

    def _run(self, earlier: WatchOnlySession | None) -> None:
        if earlier:
            earlier.leave()
        if self.early:
            with suppress(Exception):  # If the second join fails too, that one warns.
                if not self._take_part(self._early_claim(self.early), self.early):
                    return
            while not self._world and not self._is_leaving:
                self._await_change(None)
        try:
            if self._world:
                self._take_part(self._claim(self._world), None)
        except Exception as error:
            if time.monotonic() < self._give_up_at:
                self._warn(f"{self._job} is not watched: {error}")

    def _early_claim(self, early: EarlyJoin) -> Claim:
        own = settings.claim(self._job, early.place.rank, early.place.world_size)
        guess = hashlib.sha256(early.meeting_point.encode()).hexdigest()[:16]
        return replace(own, launch_id="" if own.run_id else guess, launch_rank=own.rank)

    def _claim(self, world: _World) -> Claim:
        from .._torch import groups
        from . import launch

        if self.early:
            with suppress(Exception):  # The peers whose own guesses were right must join again too.
                groups.default_store().set(_REJOIN_KEY, "")
        return launch.claim(self._job, world.place, settings.DEFAULT_TIMEOUT, self._cancelled)

    def _cancelled(self) -> MeshkeeperError | None:
        is_late = time.monotonic() >= self._give_up_at
        return MeshkeeperError("the script ended before it had joined") if is_late else None

    def _take_part(self, claim: Claim, early: EarlyJoin | None) -> bool:
        """Returns whether to join again."""
        # A launch of its own, so that no generation mixes these sessions with the script's clients.
        launch_id = f"watch-{claim.launch_id}"[:MAX_NAME_LENGTH]
        session = Session(
            secrets.randbits(64), replace(claim, launch_id=launch_id, watch_only=True)
        )
        dialer = Dialer(self._addresses, Credentials.from_environment())
        driver = Driver(session, dialer, self._changed.set)
        watcher = watching.Watching(driver, self._training_thread, is_early=bool(early))
        self._watching, call = watcher, session.join("", "")
        driver.connection.start()
        rejoins = False
        try:
            rejoins = self._follow(driver, watcher, call, early)
        finally:
            error = None if rejoins else self._error
            watcher.report(error)
            # A process can still hang in an exit handler or a destructor. So after a clean end the
            # stream stays open, and the coordinator sees the exit itself.
            is_clean_exit = self._is_exiting and not rejoins and not is_failure(error)
            if not (is_clean_exit and watcher.announce_exit()):
                watcher.stop()
                driver.connection.close(died=is_failure(error))
        return rejoins

    def _follow(
        self, driver: Driver, watcher: watching.Watching, call: Call, early: EarlyJoin | None
    ) -> bool:
        """Keep the session up to date until it is to end. Returns whether to join again."""
        connection, session = driver.connection, driver.session
        sampled = (False, False) if early else (True, True)
        while True:
            world, has_joined = self._world, call.state is CallState.ANSWERED
            if call.error:
                raise call.error
            if early and world and world.needs_rejoin:
                return True
            if sampled < (stage := (self._has_torch or bool(world), bool(world))):
                sampled = stage
                watcher.sample(self._training_thread, with_recorder=bool(world))
            if world and session.footing is Footing.FORMING and has_joined:
                with driver.changing():
                    session.finish(call)
                    session.stand(world.identity)
            # A coordinator that comes only later can still watch the rest of the run.
            is_absent = not connection.reached and connection.streams > len(self._addresses)
            if is_absent and world:
                self._warn(
                    f"{self._job} is not watched: no coordinator answers at "
                    f"{','.join(self._addresses)} (MESHKEEPER_ADDRESS)"
                )
            if self._is_leaving and (has_joined or is_absent or self._cancelled()):
                return False
            if early and not world and early.is_superseded():
                self._is_leaving = True
                return False
            if early and world and time.monotonic() >= world.made_at + _SETTLE_SECONDS:
                if not has_joined or _has_a_peer_rejoined():
                    return True
                early = None
            self._await_change(_POLL_SECONDS if early or self._is_leaving else None)

    def _await_change(self, timeout: float | None) -> None:
        self._changed.wait(timeout)
        self._changed.clear()


def _has_a_peer_rejoined() -> bool:
    from .._torch import groups

    with suppress(Exception):  # The group is gone, or its store can't check.
        return groups.default_store().check([_REJOIN_KEY])
    return False
