"""The decisions that the core makes about a job, as data for the log and the timeline."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.protocol.messages import Claim, Crash
from meshkeeper_proto.v1.nodes_pb2 import Decision

from .facts.diagnosis import Diagnosis, PostMortem
from .facts.link_status import LinkChange

FOLD_SECONDS = 1.0


class EventKind(enum.Enum):
    FORMED = "formed"
    RECOVERING = "recovering"
    RECOVERED = "recovered"
    RESIZED = "resized"
    EVICTED = "evicted"
    ADOPTED = "adopted"
    """A running generation that the store didn't have was taken up on its workers' word."""
    LOST = "lost"
    RETURNED = "returned"
    REFUSED = "refused"
    BUILD_FAILED = "build_failed"
    FAILED = "failed"
    """A worker's program raised an exception."""
    FINISHED = "finished"
    ENDED = "ended"
    """Like FINISHED, but not known to have gone well."""
    SLOW = "slow"
    QUIET = "quiet"
    STALLED = "stalled"
    MISMATCH = "mismatch"
    BLOCKED_BY_LOSS = "blocked_by_loss"
    RESUMED = "resumed"
    RESTORED = "restored"
    """After a restart, the workers have loaded a checkpoint."""
    LINKED = "linked"
    UNLINKED = "unlinked"
    """A link broke. One that is released makes no event."""
    # The rest are the decisions of `meshkeeper launch`, as FINISHED and ENDED may be too.
    RESTARTED = "restarted"
    SEATED = "seated"
    WAITING = "waiting"
    REPLACED = "replaced"
    ADVISED = "advised"


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    kind: EventKind
    generation: int
    """The number of the job's latest one, or 0."""
    ranks: tuple[int, ...] = ()
    """Ascending."""
    worker: Claim | None = None
    """The first of `ranks` that it happened to."""
    error: MeshkeeperError | None = None
    crash: Crash | None = None
    sizes: tuple[int, int] = (0, 0)
    """Of the world, before and after a change of size."""
    diagnosis: Diagnosis | None = None
    """The verdict that begins with it, or that ends with RESUMED."""
    link: LinkChange | None = None
    post_mortem: PostMortem | None = None
    decision: Decision | None = None
    source: str = ""
    """With RESTORED: "memory" or "storage"."""
    saved_at: float | None = None
    """With RESTORED: when that checkpoint was saved, if that is known."""
    host: str = ""
    """The job's bookkeeper fills in this, `site` and `duration`, as `TimelineEntry` has them."""
    site: str = ""
    duration: float | None = None

    @property
    def likeness(self) -> object:
        """Events about single workers are folded into one if this is equal."""
        crash = self.crash and (self.crash.exception.partition(":")[0], self.crash.secondary)
        return self.kind, type(self.error), crash


class Journal:
    """A job's events until they are taken.

    In a huge job the same thing happens to thousands of ranks, one after another. So an event about
    one worker is held for a moment, and takes in the others of its kind.
    """

    def __init__(self) -> None:
        self._ready: list[Event] = []
        self._held: dict[object, tuple[Event, set[int]]] = {}
        self._release_at: float | None = None

    def __bool__(self) -> bool:
        return bool(self._ready or self._held)

    def add(self, event: Event, alone: bool = False) -> None:
        if event.worker is None or alone:
            self._release()
            self._ready.append(
                replace(event, ranks=(event.worker.rank,)) if event.worker else event
            )
        else:
            _, ranks = self._held.setdefault(event.likeness, (event, set()))
            ranks.add(event.worker.rank)

    def take(self, now: float, held_too: bool) -> list[Event]:
        if self._held and self._release_at is None:
            self._release_at = now + FOLD_SECONDS
        if held_too or (self._release_at is not None and now >= self._release_at):
            self._release()
        events, self._ready = self._ready, []
        return events

    def _release(self) -> None:
        self._ready += (replace(e, ranks=tuple(sorted(ranks))) for e, ranks in self._held.values())
        self._held, self._release_at = {}, None
