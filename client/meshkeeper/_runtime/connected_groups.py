"""Tells the coordinator which of this worker's groups have connected."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from .._health.monitor import MonitorTask
from .._protocol.session import Session
from .._torch import communicators
from .._torch.held_group import HeldGroup

_POLL_SECONDS = 1.0
_STOP_SECONDS = 1.0


class ConnectedReporter:
    """Polls, because torch announces no connection and a hook would slow every operation."""

    def __init__(
        self,
        changing: Callable[[], AbstractContextManager[Session]],
        held_groups: Callable[[], dict[str, HeldGroup]],
    ) -> None:
        """`changing` takes the lock, under which `held_groups` is called."""
        self._changing = changing
        self._held_groups = held_groups
        self._task = MonitorTask("reporting connected groups", self._poll)
        self._task.start(_POLL_SECONDS)

    @staticmethod
    def is_needed_for(held: HeldGroup) -> bool:
        """The coordinator knows that a Gloo group is connected once it is built."""
        return held.identity.backend not in ("gloo", "fake")

    def stop(self) -> None:
        """The caller must not hold the lock."""
        self._task.stop(_STOP_SECONDS)

    def _poll(self) -> float:
        with self._changing() as session:
            unconnected = [
                held
                for key, held in self._held_groups().items()
                if self.is_needed_for(held) and session.holds(key)
                if not session.slots[key].connected
            ]
        if unconnected:  # Asking a group blocks while it is being aborted or shut down.
            self._task.offload(lambda: self._report(unconnected))
        return _POLL_SECONDS

    def _report(self, unconnected: list[HeldGroup]) -> None:
        connected = [held for held in unconnected if communicators.is_connected(held.group)]
        if not connected:
            return
        with self._changing() as session:
            for held in connected:
                if self._held_groups().get(held.identity.key) is held:
                    session.note_connected(held.identity.key)
            session.flush_report()
