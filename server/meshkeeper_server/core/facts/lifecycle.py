"""A worker's state at the coordinator: whether it is there, and how far it has come.

The two are independent. A worker can be disconnected at any stage, and is at the same stage when it
comes back. A Hello replaces all that was known of a worker, so it sets the stage outright.
"""

from __future__ import annotations

import enum

from meshkeeper_proto.protocol.messages import Hello


class Presence(enum.Enum):
    CONNECTED = "connected"
    DISCONNECTED = "disconnected"
    LOST = "lost"
    """Disconnected for longer than the grace, or reported dead. It may still come back."""
    LEFT = "left"

    def after(self, change: Change) -> Presence:
        return _PRESENCE[change][self]


class Change(enum.Enum):
    HELLO = enum.auto()
    STREAM_ENDED = enum.auto()
    GRACE_OVER = enum.auto()
    DIED = enum.auto()
    GOODBYE = enum.auto()
    EVICTED = enum.auto()


# What each change makes of each presence. Any other pair is a bug, and raises.
_PRESENCE = {
    Change.HELLO: dict.fromkeys(Presence, Presence.CONNECTED),
    Change.STREAM_ENDED: {Presence.CONNECTED: Presence.DISCONNECTED},
    Change.GRACE_OVER: {Presence.DISCONNECTED: Presence.LOST},
    Change.DIED: {Presence.CONNECTED: Presence.LOST},
    Change.GOODBYE: {Presence.CONNECTED: Presence.LEFT},
    Change.EVICTED: dict.fromkeys((Presence.CONNECTED, Presence.DISCONNECTED), Presence.LOST),
}


class Stage(enum.Enum):
    STARTING = enum.auto()
    """It waits to join, or builds its default group."""
    RUNNING = enum.auto()
    """Its default group stands."""
    RETRYING = enum.auto()
    """Parked, because its default group could not be built."""
    RECOVERING = enum.auto()
    """Parked, because it has called recover()."""
    RETRYING_RECOVERY = enum.auto()
    """Parked, because the default group could not be built after it had called recover()."""

    @staticmethod
    def of(hello: Hello) -> Stage:
        stood = hello.report is not None and hello.report.standing
        if not hello.parked:
            return Stage.RUNNING if stood else Stage.STARTING
        if hello.recovering:
            return Stage.RECOVERING if stood else Stage.RETRYING_RECOVERY
        return Stage.RETRYING

    @property
    def is_parked(self) -> bool:
        """Whether the worker has left its generation, to join the next."""
        return self is not Stage.RUNNING and self is not Stage.STARTING

    @property
    def is_recovering(self) -> bool:
        return self is Stage.RECOVERING or self is Stage.RETRYING_RECOVERY

    @property
    def has_stood(self) -> bool:
        """Whether the worker has built its generation's default group."""
        return self is Stage.RUNNING or self is Stage.RECOVERING
