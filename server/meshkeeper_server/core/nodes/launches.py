"""Reading and changing a job's stored launch, and which nodes are its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..durable import Activity, PutLaunch
from ..node_state import LAUNCH_ENDINGS, Node
from ..state import Job


class Members(NamedTuple):
    """The nodes of a launch that has not ended."""

    seated: list[Node]
    """By node rank, without the empty seats."""
    unseated: list[Node]
    spares: list[Node]
    """The unseated nodes that could start workers, in the order in which they get seats."""
    working: list[Node]
    """The nodes whose workers may have ranks. Under attempts(), a spare node's workers may."""


def live(job: Job) -> stored.StoredLaunch | None:
    launch = job.record.launch
    return launch if launch and launch.stage not in LAUNCH_ENDINGS else None


def put(job: Job, launch: stored.StoredLaunch) -> None:
    job.write(PutLaunch(launch))
    job.write(Activity(job.record.is_running, job.now))
    job.nodes.ranks, job.effects.has_orders = None, True


@contextmanager
def changing(job: Job) -> Iterator[stored.StoredLaunch]:
    """Gives a copy to change, since the launch itself may be on its way to the store."""
    launch = stored.StoredLaunch()
    launch.CopyFrom(job.record.launch or launch)
    yield launch
    put(job, launch)


def ranks(job: Job) -> dict[int, int]:
    """The node rank of each node that has a seat in the stored launch, by the node's id."""
    if job.nodes.ranks is None:
        seats = job.record.launch.seats if job.record.launch else ()
        job.nodes.ranks = {seat.node: rank for rank, seat in enumerate(seats) if seat.node}
    return job.nodes.ranks


def belongs(job: Job, node: Node) -> bool:
    """Whether the node is one of the stored launch's own, with a seat or without."""
    if (launch := job.record.launch) and (own := node.state.round.launch):
        return own == launch.round.launch
    return node.id in job.nodes.admitted or node.id in ranks(job)


def seat_of(job: Job, launch: stored.StoredLaunch, node: Node) -> pb.Seat | None:
    rank = ranks(job).get(node.id)
    return claimed_seat(launch, node) if rank is None else launch.seats[rank]


def claimed_seat(launch: stored.StoredLaunch, node: Node) -> pb.Seat | None:
    """The seat that the node says it has, if the store has lost who has that seat."""
    state, rank = node.state, node.state.seat.node_rank
    if launch.adopted and state.HasField("seat") and state.round.id == launch.round.id:
        return state.seat if rank < len(launch.seats) and not launch.seats[rank].workers else None
    return None


def members(job: Job, launch: stored.StoredLaunch) -> Members:
    by_id, seats = job.nodes.by_id, ranks(job)
    seated = [by_id[id_] for id_ in seats]
    unseated = [node for id_, node in by_id.items() if id_ not in seats and belongs(job, node)]
    spares = [node for node in unseated if node.can_start(job.now)]
    spares.sort(key=lambda node: (node.is_avoided, node.id in launch.slow_nodes))
    started = [node for node in unseated if node.state.started == launch.round.number]
    return Members(seated, unseated, spares, seated + started if launch.elastic else seated)


def needs_check(launch: stored.StoredLaunch, node: Node) -> bool:
    is_judged = launch.stage == stored.LAUNCH_STAGE_WAITING and launch.cause.node == node.id
    return is_judged and node.state.has_check and node.state.checked < launch.round.number
