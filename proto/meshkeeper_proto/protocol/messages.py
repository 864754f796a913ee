"""The workers' protocol as plain data. `v1/meshkeeper.proto` documents each message."""

from __future__ import annotations

import enum
from dataclasses import replace

from ..errors import MeshkeeperError
from ..model.identity import Identity
from ..model.mesh import Mesh, MeshVersion
from ..model.ranks import Ranks
from ..model.slices import Slices
from ..model.values import value
from ..release import RELEASE
from .links import LinkNews, LinkState


class Phase(enum.IntEnum):
    """What became of the latest instance of a group that a worker was granted."""

    BUILDING = 1
    LIVE = 2
    RELEASED = 3
    FAILED = 4


@value
class TorchrunNode:
    """One node's torchrun, in a launch that has one on each node."""

    rank: int
    id: str


@value
class Claim:
    """Who a worker says it is."""

    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    run_id: str = ""
    launch_id: str = ""
    node: TorchrunNode | None = None
    release: str = ""
    launch_rank: int | None = None
    spare: bool = False
    watch_only: bool = False
    agent: int = 0
    """The id of its node in a launch. Containers on one host have the same pids, but not this."""

    def as_spare(self) -> Claim:
        return replace(self, rank=0, world_size=1, launch_id="", node=None, spare=True)

    def seated(self, rank: int, world_size: int) -> Claim:
        if (rank, world_size, False) == (self.rank, self.world_size, self.spare):
            return self
        return replace(self, rank=rank, world_size=world_size, spare=False)


@value
class Origin:
    generation: str
    world_size: int
    run_id: str = ""
    launch_id: str = ""


@value
class Terms:
    shrink_after: float | None = None
    min_world_size: int = 1
    has_state: bool = False
    built_size: int = 0
    finished: bool = False
    slices: Slices | None = None
    forbids_growth: bool = False
    committed: bool = False
    failed: bool = False
    timed_out: bool = False
    hung_after: float | None = None


@value
class Traffic:
    collectives: int
    balance: int
    """A checksum of sends and receives. The members' add up to 0 when all are matched."""


@value
class GroupState:
    identity: Identity
    consumed: int
    """How many instances of the group the worker has been granted in this generation."""
    phase: Phase
    reason: str = ""
    traffic: Traffic | None = None
    culprits: tuple[int, ...] = ()
    connected: bool = False


@value
class Report:
    groups: tuple[GroupState, ...] = ()
    standing: bool = False
    """Whether the worker has built its default group."""
    hits: int = 0
    restored_age: float | None = None
    """It has just restored a commit that it made so many seconds ago."""


@value
class Join:
    request: int
    store_address: str = ""
    mesh: str = ""


@value
class Hello:
    epoch: int
    """Grows with each Hello of the worker, so that a late one can be ignored."""
    claim: Claim
    generation: str = ""
    parked: bool = False
    recovering: bool = False
    join: Join | None = None
    report: Report | None = None
    generation_number: int = 0
    watched: bool = False
    terms: Terms | None = None
    beacon: str = ""
    origin: Origin | None = None
    on_probation: bool = False


Wants = tuple[tuple[Identity, int], ...]
"""Each group, with the number of its instances that the worker has used up."""


@value
class MeshRequest:
    request: int
    name: str
    definition: Mesh | None = None
    site: str = ""
    turn: int = 0
    """How often the worker has asked for this mesh in its generation, this time included."""
    wants: Wants = ()
    template: str = ""


@value
class Acquire:
    request: int
    wants: Wants
    mesh: str = ""
    site: str = ""
    turn: int = 0


@value
class Inquire:
    request: int
    withdraw: bool = False


@value
class Goodbye:
    died: bool = False


@value
class Crash:
    exception: str
    stack: tuple[str, ...] = ()
    user_frame: str = ""
    secondary: bool = False
    tentative: bool = False
    last: Position | None = None
    rank: int | None = None


@value
class Operation:
    kind: str
    number: int
    size: str = ""
    peer: int | None = None
    site: str = ""

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("send", "recv")


@value
class Position:
    name: str
    description: str
    members: Ranks
    started: int
    recent: tuple[Operation, ...] = ()
    pending: tuple[Operation, ...] = ()
    pending_seconds: float = 0.0


@value
class Lap:
    """A stretch of time in which a worker finished no operation."""

    finished: int
    """How many it had finished before."""
    working: float
    waiting: float


@value
class Pace:
    seconds: float
    working_seconds: float
    operations: int
    signature: int
    laps: tuple[Lap, ...] = ()


@value
class Child:
    pid: int
    name: str
    stack: tuple[str, ...] = ()
    user_frame: str = ""


@value
class Progress:
    generation: str
    probe: int = 0
    positions: tuple[Position, ...] = ()
    pace: Pace | None = None
    stack: tuple[str, ...] = ()
    still_seconds: float = 0.0
    pid: int = 0
    user_frame: str = ""
    child: Child | None = None
    has_operated: bool = False
    exiting: bool = False
    meshes: tuple[Mesh, ...] = ()

    @property
    def replaces_positions(self) -> bool:
        """False for a bare pace or another's stack, which don't say that the worker moved on."""
        return not self.pid and (bool(self.probe or self.positions) or self.pace is None)


@value
class Probe:
    generation: str
    id: int
    stack: bool = False
    pid: int = 0


@value
class Blame:
    generation: str
    text: str


@value
class Joined:
    request: int
    generation: str
    number: int
    store_address: str
    recovered: bool
    rank: int = 0
    world_size: int = 0
    elastic: bool = False
    origin: Origin | None = None
    release: str = RELEASE


class Outlook(enum.IntEnum):
    """How a spare's job is doing."""

    NOT_RUNNING = 1
    RUNNING = 2
    FINISHED = 3
    FAILED = 4


@value
class Standby:
    outlook: Outlook
    origin: Origin | None = None
    release: str = RELEASE


@value
class Growth:
    generation: str
    offered: bool


@value
class MeshReply:
    request: int
    mesh: MeshVersion


@value
class Grant:
    key: str
    tag: str
    n: int


@value
class Grants:
    request: int
    grants: tuple[Grant, ...]


@value
class Waiting:
    request: int
    explanation: str


@value
class Failure:
    request: int
    error: MeshkeeperError


@value
class Spoiled:
    """Instance `n` of a group can't be built, so its members should stop waiting for it."""

    generation: str
    key: str
    n: int
    error: MeshkeeperError
    presumed: bool = False


@value
class Broken:
    """The generation's default group can't be built, so its workers must join again."""

    generation: str
    error: MeshkeeperError


@value
class Recovering:
    generation: str
    close: tuple[str, ...] = ()


@value
class Suspect:
    generation: str
    rank: int
    beacon: str = ""
    lost: bool = False


@value
class Confirm:
    generation: str
    rank: int


DISMISSED = 0
"""The `request` of a `Failure` that ends all of a worker's requests."""

FromWorker = (
    Hello
    | MeshRequest
    | Acquire
    | Report
    | Inquire
    | Goodbye
    | Crash
    | Progress
    | Confirm
    | LinkState
)
ToWorker = (
    Joined
    | Standby
    | Growth
    | MeshReply
    | Grants
    | Waiting
    | Failure
    | Spoiled
    | Broken
    | Recovering
    | Suspect
    | LinkNews
)
ToSampler = Probe | Blame
"""These go to a worker too, but change nothing in its session."""
