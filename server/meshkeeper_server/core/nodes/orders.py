"""What a node should be doing, worked out from its launch alone."""

from __future__ import annotations

import hashlib

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import Node
from ..state import Job
from ..wording import errors
from ..wording import nodes as wording
from . import causes, launches

_ENDINGS = {
    stored.LAUNCH_STAGE_FINISHED: pb.DUTY_FINISHED,
    stored.LAUNCH_STAGE_FAILED: pb.DUTY_FAILED,
}


def orders_for(job: Job, node: Node) -> pb.Orders:
    """Raises for a node that can't be part of the launch that runs under its id."""
    launch, nodes = job.record.launch, job.nodes
    orders = pb.Orders(duty=pb.DUTY_WAIT, drain=node.is_drained)
    if node.id in nodes.witnesses:
        orders.suspects.extend(nodes.suspects)
    if launch and launches.belongs(launch, node):
        _add_part_in(job, launch, node, orders)
    elif launch and 0 < node.state.round.number <= launch.round.number:
        # Its launch has ended, and another has begun since.
        is_unfinished = node.state.HasField("seat") and not node.state.succeeded
        orders.duty = pb.DUTY_FAILED if is_unfinished else pb.DUTY_FINISHED
        orders.decisions.add(kind="ended", text=wording.SUPERSEDED)
    elif (running := launches.live(job)) and running.terms.id == node.state.terms.id:
        seated = (nodes.by_id.get(seat.node) for seat in running.seats)
        if peer := next((n for n in seated if n and n.calls and not n.is_leaving), None):
            raise errors.other_launch(job.name, peer.state, node.state)
    orders.digest = hashlib.sha256(orders.SerializeToString()).digest()[:16]
    return orders


def awaited(job: Job, node: Node) -> str:
    """What a node without a launch waits for. Empty for any other."""
    launch = job.record.launch
    if launch and launches.belongs(launch, node):
        return ""
    if running := launches.live(job):
        return wording.queued([seat.host for seat in running.seats])
    others = [other.state for other in job.nodes.by_id.values() if other.is_present(job.now)]
    return wording.gathering(node.state.terms, others)


def _add_part_in(job: Job, launch: stored.StoredLaunch, node: Node, orders: pb.Orders) -> None:
    notes, host = job.nodes.notes, node.state.host
    orders.round.CopyFrom(launch.round)
    orders.decisions.extend(launch.decisions)
    orders.check = launches.needs_check(launch, node)
    if seat := launches.seat_of(launch, node):
        orders.seat.CopyFrom(seat)
    if launch.stage != stored.LAUNCH_STAGE_RUNNING:
        orders.duty = _ENDINGS.get(launch.stage, pb.DUTY_WAIT)
        orders.gently = launch.cause.kind in (causes.GROWTH, causes.SLOW)
        return
    first = job.nodes.by_id.get(launch.seats[0].node)
    if first and first.state.started == launch.round.number:
        orders.store_address = first.state.store_address
    orders.preload_torch = bool(first and first.state.may_preload_torch and not seat)
    if seat:
        orders.duty = pb.DUTY_RUN
    elif launch.elastic:
        orders.duty = pb.DUTY_RUN_SPARES
    if launch.elastic:
        orders.elastic = True
        orders.kill.extend(sorted(pid for on, pid in notes.to_kill if on == host))
        for failure in node.state.failures:
            worker = host, failure.pid
            is_spare = not failure.HasField("rank") and worker not in notes.seated
            if is_spare or worker in notes.replaced or worker in notes.to_kill:
                (orders.forgiven if notes.finished else orders.replace).append(failure.pid)
