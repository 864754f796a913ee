"""What the core says of a link, as immutable data."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from meshkeeper_proto.model.link import LinkDefinition, Member


class LinkCondition(enum.Enum):
    IDLE = "idle"
    WAITING = "waiting"
    """Some members have asked for it."""
    BUILDING = "building"
    LIVE = "live"


@dataclass(frozen=True, slots=True)
class LinkAsk:
    member: Member
    definition: LinkDefinition
    site: str


@dataclass(frozen=True, slots=True)
class MissingSide:
    """A job that a link waits for."""

    job: str
    ranks: tuple[int, ...]
    """Those that have not asked. Empty if that is all of them, and their number isn't known."""
    is_running: bool | None
    """None if the reader may not know."""
    away: tuple[int, ...] = ()
    """Those of `ranks` that are not connected, or in a recovery."""


@dataclass(frozen=True, slots=True)
class LinkWait:
    first: LinkAsk
    seconds: float
    missing: tuple[MissingSide, ...]
    timed_out: tuple[Member, ...] = ()
    """Those that asked and gave up. They count as missing only if nobody else is."""

    @property
    def culprits(self) -> list[int]:
        """Each by its number in its own job."""
        if not self.missing:
            return [rank for _, rank in self.timed_out]
        return [rank for side in self.missing for rank in side.ranks]


@dataclass(frozen=True, slots=True)
class LinkStatus:
    definition: LinkDefinition
    tag: str
    condition: LinkCondition
    instances: int
    """How many were ever granted."""
    size: int
    """The members of the current instance, or 0."""
    wait: LinkWait | None
    waiting_jobs: frozenset[str]


@dataclass(frozen=True, slots=True)
class LinkChange:
    """For the timelines of its jobs."""

    definition: LinkDefinition
    reason: str = ""
    """Why it broke."""
