"""Which launch a node is part of, and the start of a launch once it has its nodes.

The same command may be a spare of the launch that runs, or the user's next try after all of its
nodes were killed. So a newcomer joins a launch only while one of that launch's nodes is there.
"""

from __future__ import annotations

from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import Node
from ..state import Job
from . import causes, launches

_CLOCK_MARGIN = 1.0
"""Another leader may have noted when a launch ended, and its clock may differ by this much."""


def admit_spares(job: Job) -> None:
    if (launch := job.record.launch) is None:
        return
    spares = [node for node in _newcomers(job) if node.state.terms == launch.terms]
    if launches.live(job) is None:
        spares = [node for node in spares if _is_late_spare(launch, node)]
    elif spares and not any(_carries_on(job, node) for node in job.nodes.by_id.values()):
        return
    if spares:
        job.nodes.admitted.update(node.id for node in spares)
        job.effects.has_orders = True


def gathering(job: Job) -> dict[bytes, list[Node]]:
    """The nodes that are there and have no launch, by their encoded terms."""
    by_terms: dict[bytes, list[Node]] = {}
    for node in _newcomers(job):
        if node.is_present(job.now) and node.stays:
            by_terms.setdefault(node.state.terms.SerializeToString(), []).append(node)
    return by_terms


def complete_set(job: Job) -> list[Node]:
    """Nodes that can start a launch now, in order of preference. Empty if none can."""
    for nodes in gathering(job).values():
        terms, ready = nodes[0].state.terms, [node for node in nodes if node.can_start(job.now)]
        is_last_call_over = job.now - max(node.arrived_at for node in nodes) >= terms.last_call
        if len(ready) >= (terms.min_nodes if is_last_call_over else terms.max_nodes):
            return sorted(ready, key=lambda node: node.is_avoided)
    return []


def _newcomers(job: Job) -> list[Node]:
    nodes = job.nodes.by_id.values()
    return [node for node in nodes if not (node.state.round.launch or launches.belongs(job, node))]


def _carries_on(job: Job, node: Node) -> bool:
    is_there = node.calls > 0 and node.stays and not node.state.launch_succeeded
    return is_there and launches.belongs(job, node)


def _is_late_spare(ended: stored.StoredLaunch, node: Node) -> bool:
    """Whether the node was started while the launch ran, but took too long to call."""
    was_deserted = ended.cause.kind in causes.OF_NODES
    return node.started_at + _CLOCK_MARGIN < ended.since < node.arrived_at and not was_deserted
