"""A job's nodes, as operators see them."""

from __future__ import annotations

from dataclasses import replace

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..facts.job_status import JobState, JobStatus
from ..facts.node_status import NodesStatus
from ..node_state import Node
from ..state import Job
from ..status.snapshot import status_of
from ..wording import nodes as wording
from . import admission, launches


def status_with_nodes(job: Job, with_waits: bool = False) -> JobStatus:
    """A job whose launch goes on is not idle, even at a moment when it has no workers."""
    status, nodes = status_of(job, with_waits), _nodes_status(job, with_list=with_waits)
    if not (nodes.state and status.state is JobState.IDLE):
        return replace(status, nodes=nodes)
    return replace(
        status,
        nodes=nodes,
        state=JobState(nodes.state),
        failed=False,
        post_mortem=b"",
        world_size=nodes.world_size or status.world_size,
        active_at=job.now - nodes.waiting_seconds,
    )


def _nodes_status(job: Job, with_list: bool) -> NodesStatus:
    restarts = job.record.launch.round.restarts if job.record.launch else 0
    if not job.has_nodes:
        return NodesStatus(restarts=restarts)
    nodes = [node for node in job.nodes.by_id.values() if not node.is_gone]
    if (launch := launches.live(job)) is None:
        return _of_gathering(job, with_list) or NodesStatus(restarts=restarts)
    ranks = launches.ranks(job)
    # A seat's node has no entry between a new leader's first call and its first review.
    seated = [job.nodes.by_id[id_] for id_ in ranks if id_ in job.nodes.by_id]
    others = [node for node in nodes if node.id not in ranks]
    spares = [node for node in others if _is_there(job, node) and launches.belongs(job, node)]
    state, waiting = _state(job, launch, seated, spares)
    return NodesStatus(
        state,
        seated=sum(not node.is_gone for node in seated),
        spares=len(spares),
        restarts=restarts,
        world_size=0 if launch.terms.torchrun else launch.round.world_size,
        waiting=waiting,
        waiting_seconds=job.now - launch.since if waiting else 0,
        listed=tuple(summary_of(job, node) for node in (*seated, *others) if with_list),
        checkpoints=next(
            (n.state.checkpoint_status for n in seated if n.state.HasField("checkpoint_status")),
            None,
        ),
    )


def _is_there(job: Job, node: Node) -> bool:
    return node.is_present(job.now) and node.stays and not node.is_cordoned


def _state(
    job: Job, launch: stored.StoredLaunch, seated: list[Node], spares: list[Node]
) -> tuple[str, str]:
    """The job's state, and what it waits for."""
    number, here = launch.round.number, [node for node in seated if not node.is_gone]
    if launch.stage == stored.LAUNCH_STAGE_STOPPING:
        late = [node.state.host for node in here if node.has_workers(number)]
        return "restarting", wording.stopping(launch.cause, late)
    if launch.stage == stored.LAUNCH_STAGE_WAITING:
        count = sum(_is_there(job, node) for node in here) + len(spares)
        if count < launch.terms.min_nodes:
            return "waiting", wording.short_of_nodes(count, launch.terms, launch.cause)
        late = [node.state.host for node in (*here, *spares) if not node.can_start(job.now)]
        late += (node.state.host for node in here if launches.needs_check(launch, node))
        return "restarting", wording.preparing(launch.cause, late)
    late = [node.state.host for node in here if node.state.serial and node.state.started < number]
    if late and not job.generation:
        return "restarting" if launch.round.restarts else "joining", wording.starting(late)
    is_whole = all(node.is_present(job.now) for node in seated)
    return "running" if is_whole else "degraded", ""


def _of_gathering(job: Job, with_list: bool) -> NodesStatus | None:
    if not (nodes := [node for alike in admission.gathering(job).values() for node in alike]):
        return None
    return NodesStatus(
        "waiting",
        waiting=next(iter(waits_of_newcomers(job).values())),
        waiting_seconds=job.now - min(node.arrived_at for node in nodes),
        listed=tuple(summary_of(job, node) for node in nodes if with_list),
    )


def waits_of_newcomers(job: Job) -> dict[bytes, str]:
    """What the nodes without a launch wait for, by their encoded terms."""
    by_terms = admission.gathering(job)
    if running := launches.live(job):
        return dict.fromkeys(by_terms, wording.queued([seat.host for seat in running.seats]))
    firsts, waits = [nodes[0].state for nodes in by_terms.values()], {}
    for terms, nodes in by_terms.items():
        own = nodes[0].state
        other = next((first for first in firsts if first is not own), None)
        allowed = [node.state.host for node in nodes if not node.is_cordoned]
        cordoned = [node.state.host for node in nodes if node.is_cordoned]
        waits[terms] = wording.gathering(own.terms, allowed, cordoned, other)
    return waits


def summary_of(job: Job, node: Node) -> pb.NodeSummary:
    launch, state = launches.live(job), node.state
    seat = launches.seat_of(job, launch, node) if launch else None
    if node.is_gone:
        word = "lost" if node.is_lost else "left"
    elif node.is_leaving or node.is_drained:
        word = "leaving"
    elif not node.is_present(job.now):
        word = "disconnected"
    elif state.phase == pb.NODE_PHASE_CHECKING:
        word = "checking"
    elif node.is_cordoned and state.phase == pb.NODE_PHASE_READY:
        word = "cordoned"
    elif launch and not launches.belongs(job, node):
        word = "queued"
    elif launch and not seat:
        word = "spare"
    elif state.phase == pb.NODE_PHASE_RUNNING:
        word = "finished" if state.succeeded else "running"
    else:
        word = "ready"
    node_rank = seat.node_rank if seat else None
    return pb.NodeSummary(host=state.host, node_rank=node_rank, workers=state.workers, state=word)
