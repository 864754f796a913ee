"""What the coordinator keeps in its store, and the changes that it makes to that."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from meshkeeper_proto.limits import MAX_TIMELINE_ENTRIES
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.link import LinkDefinition
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Origin
from meshkeeper_proto.v1.goodput_pb2 import StoredAccount
from meshkeeper_proto.v1.stored_pb2 import StoredLaunch


@dataclass(frozen=True, slots=True)
class Tag:
    identity: Identity
    name: str
    mesh: str = field(default="", compare=False)
    """`mesh` and `site` come from the first request for the group, and are only for display."""
    site: str = field(default="", compare=False)


@dataclass(frozen=True)
class Roster:
    """A generation as it is stored. The lists are indexed by rank."""

    id: str
    number: int
    store_address: str
    recovered: bool
    workers: tuple[int, ...]
    hosts: tuple[str, ...]
    pids: tuple[int, ...]
    run_id: str = ""
    launch_id: str = ""
    shrunk_from: int = 0
    left_over: tuple[int, ...] = ()
    """The ids of survivors that were left without a rank, and may not have heard of it."""
    first_generation: str = ""
    """The id of the launch's first generation. It is empty in that generation itself."""
    agents: tuple[int, ...] = ()
    """Empty unless the nodes of a launch have started the workers."""

    @property
    def launch_size(self) -> int:
        return self.shrunk_from or len(self.workers)

    @cached_property
    def origin(self) -> Origin:
        first = self.first_generation or self.id
        return Origin(first, self.launch_size, self.run_id, self.launch_id)

    @cached_property
    def stored_size(self) -> int:
        return 100 + 13 * len(self.workers) + 8 * len(self.agents) + sum(map(len, self.hosts))

    @cached_property
    def distinct_hosts(self) -> frozenset[str]:
        return frozenset(self.hosts)

    # Each spare's Hello looks its id up, and a search of the lists would grow with the job.

    @cached_property
    def ranks_by_id(self) -> dict[int, int]:
        return dict(zip(self.workers, range(len(self.workers)), strict=True))

    @cached_property
    def left_over_ids(self) -> frozenset[int]:
        return frozenset(self.left_over)


UNKNOWN_WORKER = 0
"""Stands for each id in a roster that was lost with a store, and is known only from its workers."""
EVICTED_WORKER = 2**64 - 1
"""Takes the place of an evicted worker's id, so that no leader gives it its seat back."""


@dataclass(frozen=True, slots=True)
class Activity:
    running: bool
    """Whether the latest generation still has workers."""
    at: float


@dataclass(frozen=True, slots=True)
class PutMesh:
    mesh: MeshVersion


@dataclass(frozen=True, slots=True)
class Pin:
    """Holds the whole version, which a later `apply` may replace as the latest."""

    mesh: MeshVersion


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry of a job's timeline. The API's `TimelineEntry` documents most of the fields."""

    number: int
    """How many entries came before this one."""
    serial: int
    at: float
    kind: str
    ranks: Ranks | None
    text: str
    stack: tuple[str, ...]
    count: int
    last_at: float
    user_frame: str = ""
    post_mortem: bytes = b""
    """An encoded `Diagnosis` of the API, in the entry for a run that ended badly or unseen."""
    host: str = ""
    site: str = ""
    duration: float | None = None
    source: str = ""

    @property
    def place(self) -> int:
        """The timeline is a ring, so a new entry takes the place of the oldest."""
        return self.number % MAX_TIMELINE_ENTRIES


@dataclass(frozen=True, slots=True)
class LinkRecord:
    """A link as it is stored. Each of the link's jobs has a copy."""

    definition: LinkDefinition
    """The definition of the latest instance."""
    tag: str
    instances: int


@dataclass(frozen=True, slots=True)
class PutLaunch:
    launch: StoredLaunch
    """It is never changed once it has been written."""


@dataclass(frozen=True, slots=True)
class PutAccount:
    account: StoredAccount
    """It is never changed once it has been written."""


CLUSTER = "_cluster"
"""Cordons and the heartbeat are stored as the one record of this name, which no job can have."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    at: float


@dataclass(frozen=True, slots=True)
class Cordon:
    host: str
    at: float


@dataclass(frozen=True, slots=True)
class DropCordon:
    host: str


TEMPLATES = "_templates"
"""Templates are stored as the one record of this name, which no job can have."""


@dataclass(frozen=True, slots=True)
class PutTemplate:
    template: MeshVersion


@dataclass(frozen=True, slots=True)
class DropTemplate:
    name: str


@dataclass(frozen=True, slots=True)
class DropLink:
    key: str


@dataclass(frozen=True, slots=True)
class DropMesh:
    name: str


@dataclass(frozen=True, slots=True)
class DropPins:
    pass


@dataclass(frozen=True, slots=True)
class DropJob:
    pass


Drop = DropMesh | DropTemplate | DropLink | DropCordon | DropPins | DropJob
Put = (
    Roster
    | Activity
    | PutMesh
    | PutTemplate
    | PutLaunch
    | PutAccount
    | Pin
    | Entry
    | LinkRecord
    | Heartbeat
    | Cordon
)
Write = Tag | Put | Drop
Stored = Tag | MeshVersion | Roster | Entry | LinkRecord | StoredLaunch | StoredAccount


@dataclass(slots=True)
class JobRecord:
    name: str
    meshes: dict[str, MeshVersion] = field(default_factory=dict)
    pins: dict[str, MeshVersion] = field(default_factory=dict)
    tags: dict[str, Tag] = field(default_factory=dict)
    """The tag of each group, by the key of the group's identity."""
    links: dict[str, LinkRecord] = field(default_factory=dict)
    """The job's links, by the keys of their definitions."""
    roster: Roster | None = None
    launch: StoredLaunch | None = None
    account: StoredAccount | None = None
    """None for a job that has not run since accounts were first kept."""
    activity: Activity | None = None
    """None while nothing is stored for the job."""
    timeline: dict[int, Entry] = field(default_factory=dict)
    """The latest entries, by their places in the ring."""
    newest_entry: Entry | None = None
    templates: dict[str, MeshVersion] = field(default_factory=dict)
    """Only the record named `TEMPLATES` has templates, and it has nothing else."""
    cordons: dict[str, float] = field(default_factory=dict)
    """Since when each host is cordoned. Only the record named `CLUSTER` has these."""
    heartbeat_at: float = 0.0
    size: int = field(default=0, compare=False)
    """About how many bytes a job takes in the store."""

    @property
    def is_running(self) -> bool:
        return self.activity is not None and self.activity.running

    def apply(self, write: Write) -> None:
        match write:
            case Tag():
                self._put(self.tags, write.identity.key, write)
            case Roster():
                self.size += size_of(write) - size_of(self.roster)
                self.roster = write
            case PutLaunch(launch):
                self.size += size_of(launch) - size_of(self.launch)
                self.launch = launch
            case PutAccount(account):
                self.size += size_of(account) - size_of(self.account)
                self.account = account
            case Heartbeat(at):
                self.heartbeat_at = at
            case Cordon(host, at):
                self.cordons[host] = at
            case DropCordon(host):
                self.cordons.pop(host, None)
            case Activity():
                self.activity = write
            case PutMesh(stored):
                self._put(self.meshes, stored.mesh.name, stored)
            case Pin(stored):
                self._put(self.pins, stored.mesh.name, stored)
            case Entry():
                self._put(self.timeline, write.place, write)
                if self.newest_entry is None or write.serial > self.newest_entry.serial:
                    self.newest_entry = write
            case LinkRecord():
                self._put(self.links, write.definition.key, write)
            case DropLink(key):
                self.size -= size_of(self.links.pop(key, None))
            case PutTemplate(stored):
                self.templates[stored.mesh.name] = stored
            case DropTemplate(name):
                self.templates.pop(name, None)
            case DropMesh(name):
                self.size -= size_of(self.meshes.pop(name, None))
                self.size -= size_of(self.pins.pop(name, None))
            case DropPins():
                self.size -= sum(map(size_of, self.pins.values()))
                self.pins = {}
            case DropJob():
                self.meshes, self.pins, self.tags, self.timeline, self.links = {}, {}, {}, {}, {}
                self.roster = self.launch = self.account = self.activity = self.newest_entry = None
                self.size = 0

    def _put(self, table: dict[Any, Any], key: object, value: Stored) -> None:
        self.size += size_of(value) - size_of(table.get(key))
        table[key] = value


def size_of(value: Stored | None) -> int:
    """Estimate the bytes of a value and its key in the store. Encoding would cost far more."""
    match value:
        case None:
            return 0
        case Tag(identity, _, mesh, site):
            texts = identity.backend + identity.options + identity.lane + mesh + site
            return 60 + len(texts) + _size_of_ranks(identity.ranks)
        case MeshVersion():
            return size_of_mesh(value.mesh)
        case Roster():
            return value.stored_size
        case StoredLaunch() | StoredAccount():
            return 40 + value.ByteSize()
        case Entry():
            parts = value.text, *value.stack, value.user_frame, value.post_mortem
            parts += value.host, value.site
            return 60 + sum(map(len, parts)) + _size_of_ranks(value.ranks)
        case LinkRecord(definition):
            return 120 + sum(len(s.job) + _size_of_ranks(s.ranks) for s in definition.sides)


def size_of_mesh(mesh: Mesh) -> int:
    dims = sum(8 + len(dim.name + dim.backend + dim.options + dim.lane) for dim in mesh.dims)
    flattened = sum(8 + len(name) + sum(map(len, parts)) for name, parts in mesh.flatten)
    return 16 + 2 * len(mesh.name) + dims + flattened + _size_of_ranks(mesh.ranks)


def _size_of_ranks(ranks: Ranks | None) -> int:
    return 12 * len(ranks.blocks) if ranks else 0
