"""What the core says of a link, as immutable data."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from meshkeeper_proto.model.link import LinkDefinition, Member
from meshkeeper_proto.protocol.messages import Operation

from .diagnosis import Culprit, Obstacle, Verdict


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

    @property
    def culprits(self) -> list[int]:
        """Each by its number in its own job."""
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


@dataclass(frozen=True, slots=True)
class LinkedWait:
    """As an `OperationWait`, among the ranks of several jobs."""

    waiting: tuple[Member, ...]
    operation: Operation
    link: str
    """Its name, if the operation is on a link."""
    group: str
    peer: Member | None
    awaited: tuple[Member, ...] = ()
    obstacle: Obstacle = Obstacle.DIFFERENT


@dataclass(frozen=True, slots=True)
class LinkedCulprit:
    member: Member
    details: Culprit | None
    """None if the reader may not see its job."""
    started: LinkedWait | None
    """In a mismatch: what it has started."""


@dataclass(frozen=True, slots=True)
class LinkedHang:
    """As a `Diagnosis`, of a job whose waits lead across a link."""

    verdict: Verdict
    since: float
    all_culprits: tuple[Member, ...]
    culprits: tuple[LinkedCulprit, ...]
    """The first few of them."""
    blocked: tuple[Member, ...]
    chain: tuple[LinkedWait, ...]
