"""Reading and changing a job's stored launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..durable import Activity, PutLaunch
from ..node_state import LAUNCH_ENDINGS, Node
from ..state import Job

_CLOCK_MARGIN = 1.0


def live(job: Job) -> stored.StoredLaunch | None:
    launch = job.record.launch
    return launch if launch and launch.stage not in LAUNCH_ENDINGS else None


def put(job: Job, launch: stored.StoredLaunch) -> None:
    job.write(PutLaunch(launch))
    job.write(Activity(job.record.is_running, job.now))
    job.effects.has_orders = True


@contextmanager
def changing(job: Job) -> Iterator[stored.StoredLaunch]:
    """Gives a copy to change, since the launch itself may be on its way to the store."""
    launch = stored.StoredLaunch()
    launch.CopyFrom(job.record.launch or launch)
    yield launch
    put(job, launch)


def belongs(launch: stored.StoredLaunch, node: Node) -> bool:
    """Whether the node is one of the launch's own, with a seat or without."""
    if node.state.round.launch:
        return node.state.round.launch == launch.round.launch
    # The same command after the launch's end is a new launch, and before it a late spare.
    is_in_time = (
        launch.stage not in LAUNCH_ENDINGS or node.started_at < launch.since - _CLOCK_MARGIN
    )
    return node.state.terms == launch.terms and (is_in_time or seat_of(launch, node) is not None)


def seat_of(launch: stored.StoredLaunch, node: Node) -> pb.Seat | None:
    # A node nearly always knows its place, which saves a search for each call.
    known = node.state.seat.node_rank
    if known < len(launch.seats) and launch.seats[known].node == node.id:
        return launch.seats[known]
    return next((seat for seat in launch.seats if seat.node == node.id), None)


def needs_check(launch: stored.StoredLaunch, node: Node) -> bool:
    is_judged = launch.stage == stored.LAUNCH_STAGE_WAITING and launch.cause.node == node.id
    return is_judged and node.state.has_check and node.state.checked < launch.round.number


def can_start(node: Node, now: float) -> bool:
    is_idle = node.state.phase == pb.NODE_PHASE_READY
    return is_idle and node.is_present(now) and not node.is_drained
