"""What a node should be doing, worked out from its launch alone."""

from __future__ import annotations

import hashlib

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import Node, RoundNotes
from ..state import Job
from ..wording import errors
from ..wording import nodes as wording
from . import causes, launches, summaries

_ENDINGS = {
    stored.LAUNCH_STAGE_FINISHED: pb.DUTY_FINISHED,
    stored.LAUNCH_STAGE_FAILED: pb.DUTY_FAILED,
}


def orders_for(job: Job, node: Node) -> pb.Orders:
    """Raises for a node that can't be part of the launch that runs under its id."""
    launch, nodes, state = job.record.launch, job.nodes, node.state
    orders = pb.Orders(duty=pb.DUTY_WAIT, drain=node.is_drained)
    if node.id in nodes.witnesses:
        orders.suspects.extend(nodes.suspects)
    if launch and launches.belongs(job, node):
        _add_part_in(job, launch, node, orders)
    elif launch and 0 < state.round.number <= launch.round.number:
        # Its launch has ended, and another has begun since.
        is_unfinished = state.HasField("seat") and not node.has_finished(state.round.number)
        orders.duty = pb.DUTY_FAILED if is_unfinished else pb.DUTY_FINISHED
        orders.decisions.add(kind="ended", text=wording.SUPERSEDED)
    elif (running := launches.live(job)) and _conflict(running.terms, state.terms):
        # A witness is there, and is a seated node if any of those is.
        peer = nodes.by_id.get(nodes.witnesses[0]) if nodes.witnesses else None
        if peer and peer.calls and peer.stays and peer.id in launches.ranks(job):
            raise errors.other_launch(job.name, peer.state, state)
    orders.digest = hashlib.sha256(orders.SerializeToString()).digest()[:16]
    return orders


def _conflict(running: pb.LaunchTerms, own: pb.LaunchTerms) -> bool:
    return running.id == own.id and running != own


def awaited(job: Job, node: Node) -> str:
    """What a node without a launch waits for. Empty for any other."""
    if node.state.round.launch or launches.belongs(job, node):
        return ""
    if job.nodes.waits is None:
        job.nodes.waits = summaries.waits_of_newcomers(job)
    return job.nodes.waits.get(node.state.terms.SerializeToString(), "")


def _add_part_in(job: Job, launch: stored.StoredLaunch, node: Node, orders: pb.Orders) -> None:
    orders.round.CopyFrom(launch.round)
    orders.decisions.extend(launch.decisions)
    orders.check = launches.needs_check(launch, node)
    if seat := launches.seat_of(job, launch, node):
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
        orders.successors.extend(job.nodes.successors)
    elif launch.elastic:
        orders.duty = pb.DUTY_RUN_SPARES
    if launch.elastic:
        _add_replacements(job.nodes.notes, node.state, orders)


def _add_replacements(notes: RoundNotes, state: pb.NodeState, orders: pb.Orders) -> None:
    orders.elastic, to_kill = True, notes.to_kill.get(state.node, set())
    orders.kill.extend(sorted(to_kill))
    for failure in state.failures:
        worker = state.node, failure.pid
        is_spare = not failure.HasField("rank") and worker not in notes.seated
        if is_spare or worker in notes.replaced or failure.pid in to_kill:
            (orders.forgiven if notes.finished else orders.replace).append(failure.pid)
