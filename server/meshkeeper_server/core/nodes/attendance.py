"""Which nodes are there: their calls, and the witnesses who confirm that one is lost.

Training goes on without the coordinator, so a node that only the coordinator misses must be left
alone. A few seated nodes try its beacon, and it is lost only if one of them fails to reach it too.

With no seated node left in touch, spares are the witnesses, and all of them must fail. The seated
nodes may then be training beyond a partition. They are told of those spares in advance, and pause
when they reach neither them nor the coordinator.
"""

from __future__ import annotations

from itertools import islice

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..events import Event, EventKind
from ..node_state import GAP_SECONDS, Node, Nodes
from ..state import Job
from ..wording import errors
from ..wording import nodes as wording
from . import launches

_WITNESSES = 3
_SUSPECTS_AT_ONCE = 64
_SILENCE_OF_ALL_SECONDS = 60.0
"""Several nodes that fall silent together are more likely behind a partition than dead."""
_FENCE_SECONDS = 6.0
"""A node that is cut off has paused its workers this long after the coordinator misses it."""


def on_call(job: Job, state: pb.NodeState) -> Node:
    """Take a node's state. `on_call_end` must follow."""
    nodes, now = job.nodes, job.now
    _note_first_contact(job)
    node = nodes.by_id.setdefault(state.node, Node(pb.NodeState(), now - state.age, now, now))
    before, was_present = node.state, node.is_present(now)
    node.calls += 1
    if state.serial <= before.serial:
        return node
    node.state, node.is_lost = state, False
    node.started_at = min(node.started_at, now - state.age)
    _take_up(job, node)
    if was_present and _says_the_same(before, state):
        return node
    nodes.has_news = True
    nodes.most_ranks = max(nodes.most_ranks, node.most_ranks)
    if before.serial and state.checkpoints > before.checkpoints:
        nodes.notes.checkpoint_at = now
    launch = launches.live(job)
    seat = launch and launches.seat_of(job, launch, node)
    if seat and before.serial and state.round.restarts:
        _note_restore(job, before.checkpoint_status, state.checkpoint_status)
    # Waking all nodes for a change of any node would make a restart cost the square of their count.
    if seat and seat.node_rank == 0 and _for_its_peers(before) != _for_its_peers(state):
        job.effects.has_orders = True
    if launch and launch.unseen_since and launches.belongs(job, node):
        with launches.changing(job) as changed:
            changed.unseen_since = 0
    return node


def _note_first_contact(job: Job) -> None:
    if not job.nodes.by_id:
        job.nodes.since, job.nodes.is_taken_over = job.now, launches.live(job) is not None


def _note_restore(job: Job, before: pb.CheckpointStatus, status: pb.CheckpointStatus) -> None:
    if status.restored_in > before.restored_in:
        source, saved_at = status.restored_from, status.restored.saved_at or None
        number = job.generation_number
        job.journal.add(
            Event(job.now, EventKind.RESTORED, number, source=source, saved_at=saved_at)
        )


def _says_the_same(before: pb.NodeState, state: pb.NodeState) -> bool:
    repeated = pb.NodeState()
    repeated.CopyFrom(before)
    repeated.serial, repeated.age, repeated.digest = state.serial, state.age, state.digest
    return repeated == state


def _for_its_peers(state: pb.NodeState) -> object:
    """The part of node rank 0's state that is in the other nodes' orders."""
    return state.started, state.store_address, state.may_preload_torch


def on_call_end(node: Node, now: float) -> None:
    node.calls, node.absent_since = node.calls - 1, now


def drain(job: Job, host: str) -> list[Node]:
    """Returns the host's nodes that have not left yet."""
    if (launch := launches.live(job)) and not launch.unseen_since:
        _note_first_contact(job)
        _expect_seats(job)  # The node may not have found a new leader yet.
    known = job.nodes.by_id.values()
    on_host = [node for node in known if node.state.host == host]
    if not on_host:
        raise errors.no_such_node(job.name, host, sorted({node.state.host for node in known}))
    for node in on_host:
        job.effects.has_orders |= not node.is_drained
        node.is_drained = True
    return [node for node in on_host if not node.is_gone]


def review(job: Job) -> None:
    """Find the nodes that are lost, and forget those that no longer matter."""
    nodes, now, grace = job.nodes, job.now, job.timing.absence_grace
    if all(node.absent_for(now) >= grace for node in nodes.by_id.values()):
        _forget_all(job)
        return
    if launch := launches.live(job):
        _fill_lost_seats(job, launch)
    seats = _expect_seats(job)
    seated = {seat.node for seat in seats}
    for id_, node in list(nodes.by_id.items()):
        if id_ not in seated and node.absent_for(now) >= grace:
            del nodes.by_id[id_]
            nodes.admitted.discard(id_)
    nodes.most_ranks = max((n.most_ranks for n in nodes.by_id.values()), default=0)
    present = [id_ for id_, node in nodes.by_id.items() if node.is_present(now)]
    peers = [id_ for id_ in present if id_ in seated]
    witnesses, patience = (peers or present)[:_WITNESSES], job.timing.reconnect_grace
    if not peers:
        is_alone = launch is not None and len(launch.seats) == 1
        patience = max(patience, _FENCE_SECONDS if is_alone else _SILENCE_OF_ALL_SECONDS)
    missed = (s for s in seats if _is_suspect(nodes.by_id[s.node], now))
    suspects = list(islice(missed, _SUSPECTS_AT_ONCE))
    for seat in suspects:
        node, words = nodes.by_id[seat.node], [nodes.by_id[id_].state for id_ in witnesses]
        missed_by = sum(seat.node in word.silent for word in words)
        is_silent = missed_by > 0 and (bool(peers) or missed_by == len(words))
        if any(seat.node in word.dead for word in words) or (
            is_silent and node.absent_for(now) >= patience
        ):
            node.is_lost = True
    if suspects != nodes.suspects or (suspects and witnesses != nodes.witnesses):
        job.effects.has_orders = True
    nodes.suspects, nodes.witnesses = suspects, witnesses
    _name_successors(job, launch, [nodes.by_id[id_] for id_ in present if id_ not in seated])


def _name_successors(job: Job, launch: stored.StoredLaunch | None, others: list[Node]) -> None:
    are_enough = launch is not None and len(others) >= launch.terms.min_nodes
    beacons = [node.state.beacon for node in others[:_WITNESSES] if are_enough]
    job.effects.has_orders |= beacons != job.nodes.successors
    job.nodes.successors = beacons


def _is_suspect(node: Node, now: float) -> bool:
    return not node.is_gone and node.absent_for(now) >= GAP_SECONDS


def _forget_all(job: Job) -> None:
    """The launch stays as it is stored, since its nodes may be training out of reach."""
    if (launch := launches.live(job)) and not launch.unseen_since:
        with launches.changing(job) as changed:
            changed.unseen_since = max(node.absent_since for node in job.nodes.by_id.values())
        if job.generation is None:  # Otherwise the end of its workers will make the entry.
            ranks, decision = range(launch.round.world_size), pb.Decision(text=wording.UNSEEN)
            ending = job.now, EventKind.ENDED, job.generation_number, tuple(ranks)
            job.journal.add(Event(*ending, decision=decision))
    job.nodes = Nodes()


def _expect_seats(job: Job) -> list[pb.Seat]:
    """Returns the seats that are taken. A node that has not called this leader counts as absent."""
    if (launch := launches.live(job)) is None:
        return []
    seats, since = [seat for seat in launch.seats if seat.node], launch.unseen_since or job.now
    for seat in seats:
        if seat.node not in job.nodes.by_id:
            state = pb.NodeState(node=seat.node, host=seat.host, workers=seat.workers)
            job.nodes.by_id[seat.node] = Node(state, since, job.now, since)
    return seats


def _take_up(job: Job, node: Node) -> None:
    """Put a round that the store has lost back into it, on the word of one of the round's nodes."""
    state, known = node.state, job.record.launch
    has_part = state.HasField("seat") or state.phase == pb.NODE_PHASE_RUNNING
    if has_part and node.stays and state.round.number > (known.round.number if known else 0):
        launch = stored.StoredLaunch(
            terms=state.terms,
            round=state.round,
            seats=[pb.Seat(node_rank=rank) for rank in range(state.round.nodes)],
            stage=stored.LAUNCH_STAGE_RUNNING,
            since=job.now,
            adopted=True,
        )
        launches.put(job, launch)
        job.nodes.admitted.clear()
        job.nodes.since, job.nodes.is_taken_over = job.now, True
    # Only under attempts() does a node without a seat have workers.
    if (live := launches.live(job)) and live.adopted and not live.elastic:
        runs_spares = state.phase == pb.NODE_PHASE_RUNNING and not state.HasField("seat")
        if runs_spares and (state.round.id, state.started) == (live.round.id, live.round.number):
            with launches.changing(job) as changed:
                changed.elastic = True


def _fill_lost_seats(job: Job, launch: stored.StoredLaunch) -> None:
    """This writes the whole launch, so it is done for many nodes at once, and not for each call."""
    nodes = job.nodes.by_id.values() if launch.adopted else ()
    if claimed := [seat for node in nodes if (seat := launches.claimed_seat(launch, node))]:
        with launches.changing(job) as changed:
            for seat in claimed:
                changed.seats[seat.node_rank].CopyFrom(seat)
