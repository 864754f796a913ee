"""Soft state: the nodes of a job under `meshkeeper launch`. Their calls can rebuild all of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from .facts.diagnosis import Diagnosis, RankFailure

LAUNCH_ENDINGS = (stored.LAUNCH_STAGE_FINISHED, stored.LAUNCH_STAGE_FAILED)
GAP_SECONDS = 0.5
"""An agent makes its next call at once, so one without a call for longer than this is missed."""

Process = tuple[int, int]
"""A worker, by its node's id and its pid."""


@dataclass(eq=False, slots=True)
class Node:
    state: pb.NodeState
    """Its latest. For a seat that this leader knows only from the store, the serial is 0."""
    started_at: float
    arrived_at: float
    absent_since: float
    """When its last call ended. It means nothing while one is open."""
    calls: int = 0
    is_lost: bool = False
    """The coordinator misses it, and so does a peer."""
    is_drained: bool = False
    is_cordoned: bool = False
    is_avoided: bool = False
    """Its host has had repeated faults. Each review renews this and `is_cordoned`."""

    @property
    def id(self) -> int:
        return self.state.node

    @property
    def is_leaving(self) -> bool:
        return self.state.phase in (pb.NODE_PHASE_LEAVING, pb.NODE_PHASE_LEFT)

    @property
    def is_gone(self) -> bool:
        return self.is_lost or self.state.phase == pb.NODE_PHASE_LEFT

    @property
    def stays(self) -> bool:
        return not (self.is_lost or self.is_leaving)

    @property
    def most_ranks(self) -> int:
        """How many ranks a launch of such nodes may come to have."""
        return 0 if self.is_gone else self.state.terms.max_nodes * self.state.workers

    def has_workers(self, round_number: int) -> bool:
        """Whether it has, or may yet start, workers of that round."""
        return self.state.stopped < round_number or self.state.phase == pb.NODE_PHASE_RUNNING

    def has_finished(self, round_number: int) -> bool:
        return self.state.succeeded and self.state.started == round_number

    def absent_for(self, now: float) -> float:
        return 0.0 if self.calls else now - self.absent_since

    def is_present(self, now: float) -> bool:
        return self.state.serial > 0 and not self.is_gone and self.absent_for(now) < GAP_SECONDS

    def can_start(self, now: float) -> bool:
        is_idle = self.state.phase == pb.NODE_PHASE_READY
        return is_idle and self.is_present(now) and not (self.is_drained or self.is_cordoned)


@dataclass(slots=True)
class RoundNotes:
    """What was seen of the latest round's workers. It outlasts their generation."""

    hang: Diagnosis | None = None
    """The one that they are in, or that they ended in."""
    timed_out_at: float | None = None
    """When an operation that the hang blocked ran into its timeout."""
    waits_count_from: float = 0.0
    """What came before has been dealt with, or could not be seen."""
    failure: RankFailure | None = None
    first_operation_at: float | None = None
    checkpoint_at: float | None = None
    """When a node last reported a newer checkpoint."""

    # The rest is for workers that run attempts().
    seated: dict[Process, tuple[int, int]] = field(default_factory=dict)
    """The last rank and generation of each worker that has had a rank."""
    seated_up_to: int = 0
    """The number of the last generation whose workers are in `seated`."""
    to_kill: dict[int, set[int]] = field(default_factory=dict)
    """The pids of the workers that have lost their rank and may still run, by node."""
    replaced: set[Process] = field(default_factory=set)
    """The failed workers that have been dealt with."""
    blamed_generation: int = 0
    """The last one whose failure has been counted. Its further failures follow from that."""
    blamed_for: pb.Cause | None = None
    finished: bool = False


@dataclass(slots=True)
class Nodes:
    by_id: dict[int, Node] = field(default_factory=dict)
    since: float = 0.0
    """When the first of them called this leader."""
    notes: RoundNotes = field(default_factory=RoundNotes)
    suspects: list[pb.Seat] = field(default_factory=list)
    witnesses: list[int] = field(default_factory=list)
    """The nodes that try the suspects' beacons."""
    successors: list[str] = field(default_factory=list)
    """The beacons of the witnesses that would be left if no seated node were."""
    ranks: dict[int, int] | None = None
    """The cache of `launches.ranks`."""
    admitted: set[int] = field(default_factory=set)
    """The stored launch's spares, which may not have heard of it yet."""
    waits: dict[bytes, str] | None = None
    """What the nodes without a launch wait for, by their encoded terms. A review clears it."""
    most_ranks: int = 0
    """The most of any of them, which is what counts toward a quota."""
    is_taken_over: bool = False
    """The launch ran before this leader knew of its nodes."""
    reviewed_at: float = 0.0
    has_news: bool = False
    """A node has said something new since the last review."""
