"""What a process's clients share: one membership, and turns at making requests."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from typing import TYPE_CHECKING

from . import rendezvous
from .membership import Membership

if TYPE_CHECKING:
    from .client import MeshClient


class Process:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        """Held for all that may wait. A hit does without it, so no request holds it up."""
        self.clients: list[MeshClient] = []
        """The open ones, oldest first."""
        self.membership: Membership | None = None

    def leave(self) -> None:
        membership, self.membership = self.membership, None
        if membership:
            membership.leave()


_current = Process()


def current() -> Process:
    return _current


def _after_fork() -> None:
    global _current
    if _current.membership:
        # Leaked on purpose: freeing gRPC's or Gloo's objects would act on the parent's sockets.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current.membership))
    _current = Process()


def _at_exit() -> None:
    """Say goodbye. The groups stay, as they do in plain torch: later exit handlers may use them."""
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    membership, _current.membership = _current.membership, None
    if membership:
        membership.leave(destroy=membership.stale, died=crashed)
    if not crashed:
        rendezvous.finish_lingering()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
