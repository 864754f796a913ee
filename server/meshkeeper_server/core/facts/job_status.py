"""What the core says of a job, as immutable data. Errors, `describe` and metrics are made of it."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.protocol.messages import Claim, Terms

from .diagnosis import Diagnosis
from .lifecycle import Presence, Stage
from .node_status import NO_NODES, NodesStatus

Item = TypeVar("Item")

SAMPLE_SIZE = 8


@dataclass(frozen=True)
class Sample(Generic[Item]):
    """The first few of a list that may have an entry for every rank of a huge job."""

    first: tuple[Item, ...]
    total: int


def sample(items: Iterable[Item], total: int) -> Sample[Item]:
    return Sample(tuple(islice(items, SAMPLE_SIZE)), total)


class Launch(NamedTuple):
    """What workers must have in common to form a generation."""

    world_size: int
    run_id: str
    launch_id: str
    release: str

    def without_id(self) -> Launch:
        return Launch(self.world_size, "", "", self.release)


@dataclass(frozen=True, slots=True)
class Ask:
    """A worker's request for a group."""

    worker: Claim
    identity: Identity
    site: str


@dataclass(frozen=True, slots=True)
class Absentee:
    """A worker that others wait for, and what it does instead."""

    worker: Claim
    presence: Presence
    stage: Stage
    asks: Ask | None
    gave_up_on: tuple[Identity, MeshkeeperError] | None
    still_holds_it: bool
    """It has an earlier instance of the group that it is awaited for."""


@dataclass(frozen=True, slots=True)
class GroupWait:
    identity: Identity
    first_ask: Ask | None
    missing: Sample[Absentee]
    behind: tuple[Absentee, ...]
    """Those who hold up the other groups that missing members wait for."""
    culprits: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LaunchStatus:
    """Some workers of one launch."""

    launch: Launch
    ranks: tuple[int, ...]
    hosts: Sample[str]
    gave_up: bool = False


@dataclass(frozen=True, slots=True)
class JoinWait:
    launch: Launch
    first: Claim
    missing: tuple[int, ...]
    running_launch: LaunchStatus | None
    """Another launch, which has to end first."""
    generation: int
    """The number of the current one, or 0."""
    in_recovery: bool
    old_seats: Sample[Absentee]
    """Who has the missing ranks in the current generation."""
    held: Sample[tuple[Claim, Claim]]
    """Newcomers, and the live workers whose ranks they claim."""
    contested: Sample[tuple[Claim, Claim]]
    split_nodes: Sample[tuple[Claim, Claim]]
    other_lobbies: Sample[LaunchStatus]
    culprits: tuple[int, ...]
    terms: Terms | None
    """Of an elastic job's survivors."""
    spares: int

    @property
    def is_rivalry(self) -> bool:
        """Whether it waits for other processes to go, and not for its own to come."""
        return self.running_launch is not None or not self.missing


@dataclass(frozen=True, slots=True)
class RankWait:
    """A newcomer whose rank another live process has, or also claims."""

    worker: Claim
    launch: Launch
    rival: Claim
    running_launch: LaunchStatus | None


@dataclass(frozen=True, slots=True)
class RecoveryStatus:
    seconds: float
    parked: tuple[int, ...]
    running: tuple[int, ...]
    to_be_replaced: tuple[int, ...]
    replacements: tuple[int, ...]
    groups_closed: int


class Loss(NamedTuple):
    at: float
    worker: Claim
    replaced_at_once: bool = False
    evicted: bool = False


@dataclass(frozen=True, slots=True)
class Counts:
    groups_built: int
    reuse_hits: int
    groups_kept: int
    groups_rebuilt: int
    spares_used: int
    resizes: int
    evictions: int
    links_built: int
    links_broken: int
    errors: Mapping[str, int]
    """By the name of the error's class."""


class JobState(enum.Enum):
    IDLE = "idle"
    JOINING = "joining"
    RUNNING = "running"
    DEGRADED = "degraded"
    """Some workers are disconnected or gone."""
    RECOVERING = "recovering"
    RESTARTING = "restarting"
    """Its launch is ending all workers, or starting them again."""
    WAITING = "waiting"
    """Its launch has too few nodes."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    name: str
    state: JobState
    failed: bool
    """It is idle, and its last run ended badly."""
    post_mortem: bytes
    """While it is idle: that of its last run, as the timeline stores it."""
    watched_meshes: tuple[Mesh, ...]
    generation: int
    """The number of the latest one, or 0."""
    world_size: int
    workers_expected: int
    """The world size while the job has workers, else 0."""
    workers_connected: int
    launch_size: int
    """More than the world size, if the job has shrunk."""
    spares: int
    active_at: float
    meshes: tuple[MeshVersion, ...]
    pins: Mapping[str, int]
    groups_live: Mapping[str, int]
    """By backend, with a zero for each that the job has used."""
    groups_connected: Mapping[str, int]
    """Those of them that have connected. On NCCL, only these take GPU memory."""
    requests_waiting: int
    oldest_wait: float
    """In seconds."""
    join_waits: Sample[JoinWait]
    group_waits: Sample[GroupWait]
    recovery: RecoveryStatus | None
    diagnosis: Diagnosis
    trouble_seconds: float
    """For how long the job has been slow, quiet or hung, or 0."""
    errors: tuple[tuple[float, MeshkeeperError], ...]
    losses: tuple[Loss, ...]
    counts: Counts
    nodes: NodesStatus = NO_NODES
