"""Reports a process that has closed its client, and then hangs as it exits.

Such a process has left its job, which seems to have finished, but it still keeps the job's nodes.
So if it is there a while after its script has ended, it comes back to say where it is.
"""

from __future__ import annotations

import functools
import os
import threading
from contextlib import suppress
from typing import NamedTuple

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.protocol.messages import Claim

from .._arguments import settings
from .._health.watching.crashes import fatal_exception
from . import watching
from .watch_only import EarlyJoin, WatchOnlySession

_SLOW_SECONDS = 5.0


class _Departure(NamedTuple):
    claim: Claim
    addresses: tuple[str, ...]
    sessions: int
    """How many the process had had. A later one reports for itself."""


_departure: _Departure | None = None


def note_departure(claim: Claim, addresses: tuple[str, ...]) -> None:
    global _departure
    _departure = _Departure(claim, addresses, watching.sessions)
    with suppress(RuntimeError):  # The script has ended already.
        _await_end_of_script()


@functools.cache
def _await_end_of_script() -> None:
    # These callbacks run before the interpreter waits for its threads, and `atexit`'s run after.
    vars(threading)["_register_atexit"](_start_timer)


def _start_timer() -> None:
    timer = threading.Timer(_SLOW_SECONDS, _come_back)
    timer.daemon = True
    with suppress(RuntimeError):  # Some releases of Python start no thread by now.
        timer.start()


def _come_back() -> None:
    assert _departure
    claim, addresses, sessions = _departure
    if (claim.pid, sessions) == (os.getpid(), watching.sessions) and not fatal_exception():
        place = settings.Place(claim.rank, claim.world_size)
        with suppress(MeshkeeperError):
            early = EarlyJoin(place, claim.launch_id, addresses=addresses)
            WatchOnlySession(claim.job, lambda _: None, early)
