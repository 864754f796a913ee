"""Soft state: what the coordinator knows of running jobs. Workers' Hellos can rebuild all of it."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshkeeper_proto.errors import MeshkeeperError, MissingRanksError, RankLostError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.protocol.messages import (
    Claim,
    Failure,
    Grant,
    Grants,
    Join,
    Origin,
    Outlook,
    Phase,
    Progress,
    Terms,
    ToSampler,
    ToWorker,
    Traffic,
)

from .durable import JobRecord, Roster, Write
from .events import Event, EventKind, Journal
from .facts.diagnosis import Diagnosis, RankFailure
from .facts.job_status import Launch, LaunchStatus, Loss
from .facts.lifecycle import Presence, Stage
from .hosts import Hosts
from .node_state import LAUNCH_ENDINGS, Nodes

_EVENTS_KEPT = 10
RETRY_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Timing:
    reconnect_grace: float = 3.0
    """How long a worker may be disconnected before it is lost."""
    takeover_grace: float = 8.0
    """The grace after a change of coordinator, which clients need longer to notice."""
    sidecar_grace: float = 1.0
    """How long a request waits for a worker that its sidecar reported dead. It may be paused."""
    recovery_grace: float = 30.0
    """How long a parked worker's groups wait for their running members before they are closed."""
    stall_after: float = 5.0
    """How long ranks may be blocked before their job counts as hung."""
    slow_after: float = 20.0
    """How long a rank may lag before its job counts as slow."""
    quiet_after: float = 30.0
    """How long all ranks may issue no operation before their job counts as quiet."""
    start_exit_after: float = 30.0
    """As `stall_after`, for a wait at start-up or at exit, where ranks come and go unevenly."""

    @property
    def absence_grace(self) -> float:
        """How long spares wait for ranks that haven't started, or for a launch that is lost."""
        return 5 * self.reconnect_grace


@dataclass(frozen=True, slots=True)
class Quota:
    """The most that the jobs of a scope may have together. None is no limit."""

    scope: Container[str]
    jobs: int | None = None
    ranks: int | None = None
    meshes: int | None = None
    bytes: int | None = None


@dataclass(eq=False, slots=True)
class Stream:
    """One stream. It speaks only for the workers that said Hello on it."""

    scope: Container[str] | None = None
    """The jobs that it may use; None for all."""
    workers: dict[int, Worker] = field(default_factory=dict)
    templates: Container[str] | None = None
    """The templates that it may read; None for all."""
    quota: Quota | None = None


Send = tuple[Stream, int, ToWorker | ToSampler]
"""A message, with the stream and the id of the worker that it is for."""


@dataclass(slots=True)
class Effects:
    """What events have caused in one job. The messages go out only once the writes are stored."""

    writes: list[Write] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    latencies: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The seconds that answered requests took, by their kind."""
    events: list[Event] = field(default_factory=list)
    has_orders: bool = False
    """The orders of some of its nodes may have changed."""
    bug: Exception | None = None
    """What the core raised for this job, whose soft state was then thrown away."""
    to_reconnect: set[Stream] = field(default_factory=set)
    """Streams to end, so that their workers come back and say all that they hold."""


@dataclass(eq=False, slots=True)
class Fault:
    """An error for all the members of some groups, which each gets once, even if it comes late."""

    error: MeshkeeperError
    until: float
    told: set[int] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Group:
    identity: Identity
    tag: str
    members: Sequence[int]
    member_set: Container[int]
    granted: int = 0
    """How many instances were granted. The latest is `granted - 1`."""
    spoiled: MeshkeeperError | None = None
    """Why the latest instance is of no use."""
    granted_at: float = 0.0
    """When a member was last given the latest instance."""
    doubt: Fault | None = None
    """Why its builders were told to stop waiting, though the build may yet succeed."""
    counted: int = 0
    """How many instances the metrics have seen."""
    waiting: dict[int, Worker] = field(default_factory=dict)
    """The members whose request it heads, by rank, in the order that they came."""
    building: int = 0
    live: int = 0
    connected: int = 0
    """`granted + 1`, as it was when a member last saw the group connect. 0 for never."""
    fault: Fault | None = None
    orphaned: bool = False
    """A member died or left while holding it."""
    mesh: str = ""
    """`mesh` and `site` come from the first request. A group first seen in a report has neither."""
    site: str = ""

    @property
    def is_connected(self) -> bool:
        return self.live > 0 and self.connected == self.granted + 1


@dataclass(eq=False, slots=True)
class Request:
    id: int
    wants: list[Group]
    """The groups that have not been granted yet."""
    consumed: tuple[int, ...]
    """For each group that it first listed, how many instances the worker had used up."""
    mesh: str
    turn: int
    site: str
    since: float
    first_tried_at: float
    """Earlier than `since` if it repeats a request that has just failed."""
    answer: int = 0
    """Where in its job's `sends` its last grants were put."""

    @property
    def head(self) -> Group:
        return self.wants[0]


@dataclass(frozen=True, slots=True)
class Failed:
    """A worker's last request, which ended in an error."""

    request: int
    error: MeshkeeperError
    groups: tuple[Group, ...]
    at: float
    first_tried_at: float

    def may_be_retried(self, now: float) -> bool:
        """A script that asks again soon after a timeout has been waiting all along."""
        is_timeout = isinstance(self.error, MissingRanksError | RankLostError)
        return is_timeout and now < self.at + RETRY_SECONDS


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    claim: Claim
    job: Job
    presence: Presence
    epoch: int = 0
    """The epoch of the worker's latest Hello."""
    watched: bool = False
    """Whether it reports its progress."""
    exiting: bool = False
    """Its script has ended well, so the end of its stream is its exit."""
    lobby_report: tuple[float, Progress] | None = None
    """When and what it has said of a wait of its script, before it had a seat."""
    changed_at: float = 0.0
    """When it last said Hello or Goodbye, or its stream ended."""
    stream: Stream | None = None
    generation: Generation | None = None
    """The generation in which the worker has a seat."""
    stage: Stage = Stage.STARTING
    join: Join | None = None
    """Set while it waits in a lobby."""
    offer: Join | None = None
    """Set while it is a spare that waits for a rank."""
    terms: Terms | None = None
    since: float = 0.0
    """When it entered the lobby. For a spare, when it came or its outlook last changed."""
    origin: Origin | None = None
    """The only launch in which it may be seated as a spare."""
    outlook: Outlook | None = None
    """What it was last told as a spare."""
    on_probation: bool = False
    """It came as a spare or a replacement, and doesn't have the training's state yet."""
    came_early: bool = False
    """It claimed its rank while the worker that was launched with that rank was connected."""
    awaits_turn: bool = False
    """It has no launch id, but is known to be of a second launch, and so replaces nobody."""
    request: Request | None = None
    failed: Failed | None = None
    groups: dict[Group, tuple[int, Phase]] = field(default_factory=dict)
    """How many instances it has used up, and what became of the last."""
    beacon: str = ""
    reported_dead: bool = False
    """Whether it last departed on its sidecar's word, rather than with its whole connection."""

    @property
    def alive(self) -> bool:
        return self.presence is Presence.CONNECTED or self.presence is Presence.DISCONNECTED

    @property
    def has_said_hello(self) -> bool:
        """False for a seat that a new leader knows only from the stored roster."""
        return self.epoch > 0

    @property
    def presumed_dead(self) -> bool:
        """All that is known is that it doesn't reach the coordinator. Its peers may reach it."""
        return self.presence is Presence.LOST and not self.stage.is_parked

    @property
    def launch(self) -> Launch:
        claim = self.claim
        ids = claim.run_id, claim.launch_id
        if self.generation and not any(ids):  # It has adopted its generation's.
            ids = self.generation.roster.run_id, self.generation.roster.launch_id
        return Launch(claim.world_size, *ids, claim.release)

    def leave_generation(self) -> None:
        """Drop the references that form a cycle with the generation.

        The server freezes old objects, so Python's collector would not free such a cycle.
        """
        self.generation = self.request = self.failed = None
        self.groups = {}


@dataclass(eq=False, slots=True)
class Recovery:
    since: float
    traffic: dict[Group, dict[int, Traffic]] = field(default_factory=dict)
    unbalanced_since: dict[Group, float] = field(default_factory=dict)
    closed: set[Group] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Generation:
    roster: Roster
    seats: list[Worker]
    groups: dict[str, Group] = field(default_factory=dict)
    open: dict[Group, None] = field(default_factory=dict)
    """An ordered set that has every group that is awaited or being built."""
    disconnected: dict[int, float] = field(default_factory=dict)
    """When each disconnected rank lost its stream, oldest first."""
    gone: dict[int, Worker] = field(default_factory=dict)
    """The workers that are lost, have left or are parked, and so will ask for nothing more."""
    patient_until: float = 0.0
    """No worker is declared lost before this."""
    broken: MeshkeeperError | None = None
    """Why its default group can't be completed."""
    conflicts: dict[tuple[str, int], Fault] = field(default_factory=dict)
    """The errors of conflicting definitions, by mesh name and turn."""
    pinned_by: dict[str, tuple[Claim, str]] = field(default_factory=dict)
    """Who first asked for each mesh, and where."""
    crashed: dict[int, RankFailure] = field(default_factory=dict)
    """The ranks that have reported an exception."""
    first_failure: RankFailure | None = None
    """The first of those exceptions that another rank's failure didn't cause."""
    handling: dict[int, RankFailure] = field(default_factory=dict)
    """The ranks that are still handling an exception, and may survive it."""
    watched_meshes: dict[int, tuple[Mesh, ...]] = field(default_factory=dict)
    """The device meshes that the script has made itself, by their lowest rank."""
    rejoining_since: float | None = None
    """When the first of its workers was seen to wait for the next generation."""
    next_round: float = 0.0
    """When witnesses may next be asked about suspects."""
    last_witness: int = -1
    recovery: Recovery | None = None
    inherited: set[str] = field(default_factory=set)
    """Keys of groups from before a recovery that were neither kept nor rebuilt yet."""
    release: str | None = None
    """The workers' release. A new leader doesn't know it until one of them says Hello."""
    elastic: bool = False
    """Its workers run `attempts()`."""
    finished: bool = False
    """All workers have come to the end of their last attempt."""
    abandoned: bool = False
    """It has lost every worker that had the training's state."""
    first_to_fail: Worker | None = None
    is_blamed: bool = False
    """Whether its failure has been counted against the workers that may have caused it."""
    growth_offered: bool = False

    def be_patient(self, until: float) -> None:
        self.patient_until = max(self.patient_until, until)

    def awaited(self) -> list[Group]:
        """The groups that head a request."""
        return [group for group in self.open if group.waiting]

    def conflict(self, mesh: str, turn: int, now: float) -> MeshkeeperError | None:
        """The error that another rank's definition caused for this turn, while it holds."""
        fault = self.conflicts.get((mesh, turn))
        return fault.error if fault and now < fault.until else None


@dataclass(eq=False, slots=True)
class Lobby:
    """The workers of one launch that wait to form a generation."""

    claims: dict[int, list[Worker]] = field(default_factory=dict)
    """The workers that claim each rank, in the order that they came."""
    survivors: int = 0
    """How many of the workers are parked, and so come from an earlier generation."""
    last_arrival: float = 0.0
    gave_up: set[int] = field(default_factory=set)
    others_seen: dict[Launch, LaunchStatus] = field(default_factory=dict)
    """Other launches, as they were when they began to give up."""


@dataclass(slots=True)
class Backoff:
    """How often a worker, a host or growing has lately made a generation fail."""

    failures: int = 0
    last_at: float = 0.0
    until: float = 0.0


@dataclass(slots=True)
class History:
    """What `describe` and the metrics show of the past."""

    errors: deque[tuple[float, MeshkeeperError]] = field(
        default_factory=lambda: deque(maxlen=_EVENTS_KEPT)
    )
    lost: deque[Loss] = field(default_factory=lambda: deque(maxlen=_EVENTS_KEPT))
    error_counts: Counter[str] = field(default_factory=Counter)
    backends: set[str] = field(default_factory=set)
    built: int = 0
    hits: int = 0
    kept: int = 0
    rebuilt: int = 0
    spares_used: int = 0
    resizes: int = 0
    evictions: int = 0
    links_built: int = 0
    links_broken: int = 0


@dataclass(eq=False, slots=True)
class Job:
    record: JobRecord
    timing: Timing
    now: float
    """The time of the event that is being handled."""
    hosts: Hosts
    """The coordinator's one index of hosts."""
    generation: Generation | None = None
    """The latest generation, for as long as it has workers."""
    lobbies: dict[Launch, Lobby] = field(default_factory=dict)
    newcomers: dict[int, Worker] = field(default_factory=dict)
    """Connected workers without a seat, by id."""
    spares: dict[int, Worker] = field(default_factory=dict)
    """Connected workers without a claim to a seat, by id."""
    nodes: Nodes = field(default_factory=Nodes)
    scope: Container[str] | None = None
    """Of the token that its latest worker or node came with."""
    diagnosis: Diagnosis | None = None
    """Set while the job is slow, quiet or hung."""
    backoffs: dict[object, Backoff] = field(default_factory=dict)
    history: History = field(default_factory=History)
    effects: Effects = field(default_factory=Effects)
    deleted: bool = False
    unreviewed: bool = False
    next_review: float = 0.0
    is_behind: bool = False
    """Many of its messages are still unread."""
    recent_waits: dict[object, tuple[float, Any]] = field(default_factory=dict)
    """What `waits` has worked out lately, and until when it holds."""
    journal: Journal = field(default_factory=Journal)
    stored_serial: int = field(init=False)
    """The serial of the newest entry of the timeline that is in the store."""

    def __post_init__(self) -> None:
        newest = self.record.newest_entry
        self.stored_serial = newest.serial if newest and self.record.activity else 0

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def in_use(self) -> bool:
        return self.generation is not None or bool(self.newcomers or self.spares) or self.has_nodes

    @property
    def has_nodes(self) -> bool:
        """The nodes of a launch that has ended are kept for a moment, but don't count."""
        return any(not node.is_gone for node in self.nodes.by_id.values())

    @property
    def has_live_launch(self) -> bool:
        launch = self.record.launch
        return launch is not None and launch.stage not in LAUNCH_ENDINGS and bool(self.nodes.by_id)

    @property
    def generation_number(self) -> int:
        """The number of the latest generation, or 0."""
        return self.record.roster.number if self.record.roster else 0

    @property
    def worker_count(self) -> int:
        """How many workers the core keeps state for."""
        seats = len(self.generation.seats) if self.generation else 0
        return seats + len(self.newcomers) + len(self.spares)

    def avoids(self, host: str) -> bool:
        """Whether the host has had repeated faults, so that it gets a seat only if no other can."""
        return self.hosts.is_avoided(host, self.scope, self.now)

    def take_effects(self) -> Effects:
        taken, self.effects = self.effects, Effects()
        return taken

    def write(self, write: Write) -> None:
        self.record.apply(write)
        self.effects.writes.append(write)

    def send(self, worker: Worker, message: ToWorker | ToSampler) -> None:
        if worker.stream is not None:
            self.effects.sends.append((worker.stream, worker.id, message))

    def send_grant(self, worker: Worker, request: Request, grant: Grant) -> None:
        """Send a grant, in one message with the request's earlier ones if those haven't left."""
        sends = self.effects.sends
        if request.answer < len(sends):
            stream, id_, last = sends[request.answer]
            is_mine = stream is worker.stream and id_ == worker.id
            if is_mine and isinstance(last, Grants) and last.request == request.id:
                sends[request.answer] = stream, id_, Grants(request.id, (*last.grants, grant))
                return
        request.answer = len(sends)
        self.send(worker, Grants(request.id, (grant,)))

    def refuse(self, worker: Worker, request: int, error: MeshkeeperError) -> None:
        self.send(worker, Failure(request, error))
        self.note_error(error)
        self.note(EventKind.REFUSED, worker=worker.claim, error=error)

    def note(
        self,
        kind: EventKind,
        ranks: Iterable[int] = (),
        worker: Claim | None = None,
        error: MeshkeeperError | None = None,
    ) -> None:
        """Record a decision about some ranks, or about one worker."""
        self.journal.add(Event(self.now, kind, self.generation_number, tuple(ranks), worker, error))

    def note_error(self, error: MeshkeeperError) -> None:
        self.history.error_counts[type(error).__name__] += 1
        if not any(type(e) is type(error) and e.args == error.args for _, e in self.history.errors):
            self.history.errors.append((self.now, error))

    def note_loss(
        self, worker: Worker, silent_since: float, replaced_at_once: bool = False
    ) -> None:
        self.history.lost.append(Loss(self.now, worker.claim, replaced_at_once))
        self.journal.add(
            Event(silent_since, EventKind.LOST, self.generation_number, worker=worker.claim)
        )
