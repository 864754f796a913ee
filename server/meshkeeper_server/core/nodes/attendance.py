"""Which nodes are there: their calls, and the witnesses who confirm that one is lost.

Training goes on without the coordinator, so a node that only the coordinator misses must be left
alone. A few other nodes try its beacon, and it is lost only if one of them fails to reach it too.
"""

from __future__ import annotations

from itertools import islice

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import GAP_SECONDS, Node, Nodes
from ..state import Job
from ..wording import errors
from . import launches

_WITNESSES = 3
_SUSPECTS_AT_ONCE = 64
_SILENCE_OF_ALL_SECONDS = 60.0
"""If only spares miss all of a round's nodes, those may be training beyond a partition."""


def on_call(job: Job, state: pb.NodeState) -> Node:
    """Take a node's state. `on_call_end` must follow."""
    nodes, now = job.nodes, job.now
    if state.HasField("seat"):
        _take_up(job, state)
    if not nodes.by_id:
        nodes.since, nodes.is_taken_over = now, launches.live(job) is not None
    _expect_seats(job)
    node = nodes.by_id.setdefault(state.node, Node(pb.NodeState(), now - state.age, now, now))
    node.calls += 1
    if state.serial <= node.state.serial:
        return node
    if node.state.serial and state.checkpoints > node.state.checkpoints:
        nodes.notes.checkpoint_at = now
    for shown_in_orders in ("store_address", "may_preload_torch", "failures"):
        if getattr(state, shown_in_orders) != getattr(node.state, shown_in_orders):
            job.effects.has_orders = True
    node.state, node.is_lost, nodes.has_news = state, False, True
    node.started_at = min(node.started_at, now - state.age)
    launch = launches.live(job)
    if launch and launch.unseen_since and state.round.launch == launch.round.launch:
        with launches.changing(job) as changed:
            changed.unseen_since = 0
    return node


def on_call_end(node: Node, now: float) -> None:
    node.calls, node.absent_since = node.calls - 1, now


def drain(job: Job, host: str) -> list[Node]:
    """Returns the host's nodes that have not left yet."""
    known = [node for node in job.nodes.by_id.values() if node.state.serial]
    on_host = [node for node in known if node.state.host == host]
    if not on_host:
        raise errors.no_such_node(job.name, host, sorted({node.state.host for node in known}))
    for node in on_host:
        node.is_drained = job.effects.has_orders = True
    return [node for node in on_host if not node.is_gone]


def review(job: Job) -> None:
    """Find the nodes that are lost, and forget those that no longer matter."""
    nodes, now = job.nodes, job.now
    launch = launches.live(job)
    seats = [seat for seat in launch.seats if seat.node] if launch else []
    seated, grace = {seat.node for seat in seats}, job.timing.absence_grace
    if all(node.absent_for(now) >= grace for node in nodes.by_id.values()):
        _forget_all(job)
        return
    for id_, node in list(nodes.by_id.items()):
        if id_ not in seated and node.absent_for(now) >= grace:
            del nodes.by_id[id_]
    _expect_seats(job)
    present = [id_ for id_, node in nodes.by_id.items() if node.is_present(now)]
    peers = [id_ for id_ in present if id_ in seated]
    witnesses = (peers or present)[:_WITNESSES]
    patience = job.timing.reconnect_grace if peers or len(seats) == 1 else _SILENCE_OF_ALL_SECONDS
    missed = (s for s in seats if _is_suspect(nodes.by_id[s.node], now))
    suspects = list(islice(missed, _SUSPECTS_AT_ONCE))
    for seat in suspects:
        node, words = nodes.by_id[seat.node], [nodes.by_id[id_].state for id_ in witnesses]
        is_silent = any(seat.node in word.silent for word in words)
        if any(seat.node in word.dead for word in words) or (
            is_silent and node.absent_for(now) >= patience
        ):
            node.is_lost = nodes.has_news = True
    if suspects != nodes.suspects or (suspects and witnesses != nodes.witnesses):
        nodes.suspects, nodes.witnesses, job.effects.has_orders = suspects, witnesses, True


def _is_suspect(node: Node, now: float) -> bool:
    return not node.is_gone and node.absent_for(now) >= GAP_SECONDS


def _forget_all(job: Job) -> None:
    """The launch stays as it is stored, since its nodes may be training out of reach."""
    if (launch := launches.live(job)) and not launch.unseen_since:
        with launches.changing(job) as changed:
            changed.unseen_since = max(node.absent_since for node in job.nodes.by_id.values())
    job.nodes = Nodes()


def _expect_seats(job: Job) -> None:
    """The seats' nodes that have not called this leader count as absent."""
    nodes, launch = job.nodes, launches.live(job)
    if launch is None or nodes.expected_round == launch.round.id:
        return
    nodes.expected_round, since = launch.round.id, launch.unseen_since or job.now
    for seat in launch.seats:
        if seat.node and seat.node not in nodes.by_id:
            state = pb.NodeState(node=seat.node, host=seat.host, workers=seat.workers)
            state.terms.CopyFrom(launch.terms)
            nodes.by_id[seat.node] = Node(state, launch.since, job.now, since)


def _take_up(job: Job, state: pb.NodeState) -> None:
    """Refill a store that has lost the round, on the word of the round's nodes."""
    launch, rank = job.record.launch, state.seat.node_rank
    if launch is None or state.round.number > launch.round.number:
        if state.phase == pb.NODE_PHASE_LEFT:
            return
        launch = stored.StoredLaunch(
            terms=state.terms,
            round=state.round,
            seats=[pb.Seat(node_rank=rank) for rank in range(state.round.nodes)],
            stage=stored.LAUNCH_STAGE_RUNNING,
            since=job.now,
            adopted=True,
        )
        launches.put(job, launch)
    is_listed = launch.round.id == state.round.id and rank < len(launch.seats)
    if launch.adopted and is_listed and not launch.seats[rank].workers:
        with launches.changing(job) as changed:
            changed.seats[rank].CopyFrom(state.seat)
