"""A job's nodes, as operators see them."""

from __future__ import annotations

from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..node_state import Node
from ..state import Job
from . import launches


def summary_of(job: Job, node: Node) -> pb.NodeSummary:
    launch, state = launches.live(job), node.state
    seat = launches.seat_of(launch, node) if launch else None
    if node.is_leaving or node.is_drained:
        word = "leaving"
    elif not node.is_present(job.now):
        word = "lost" if node.is_lost else "disconnected"
    elif state.phase == pb.NODE_PHASE_CHECKING:
        word = "checking"
    elif launch and not launches.belongs(launch, node):
        word = "queued"
    elif launch and not seat:
        word = "spare"
    elif state.phase == pb.NODE_PHASE_RUNNING:
        word = "finished" if state.succeeded else "running"
    else:
        word = "ready"
    node_rank = seat.node_rank if seat else None
    return pb.NodeSummary(host=state.host, node_rank=node_rank, workers=state.workers, state=word)
