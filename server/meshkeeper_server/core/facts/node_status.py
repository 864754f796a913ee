"""What the core says of a job's nodes, as immutable data."""

from __future__ import annotations

from dataclasses import dataclass

from meshkeeper_proto.v1.nodes_pb2 import CheckpointStatus, NodeSummary


@dataclass(frozen=True, slots=True)
class NodesStatus:
    state: str = ""
    """The job's state for as long as it has no workers to tell it. Empty without a launch."""
    seated: int = 0
    spares: int = 0
    restarts: int = 0
    """Of the latest launch."""
    world_size: int = 0
    """Of the latest round, if its launch has not ended and knows its number of workers."""
    waiting: str = ""
    """What the job waits for before it can start workers, to follow the job's name."""
    waiting_seconds: float = 0.0
    listed: tuple[NodeSummary, ...] = ()
    """Only in a status with waits. Those with a seat come first, by node rank."""
    checkpoints: CheckpointStatus | None = None


NO_NODES = NodesStatus()
