"""Gathers what the policy needs to know of a launch."""

from __future__ import annotations

from collections.abc import Iterator

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import Node
from ..state import Job
from . import causes, launches, round_workers
from .policy import Situation, Trouble

_STOP_SECONDS = 120.0
"""How long a node may take to end its workers, before the next round starts without it."""
_GROWTH_SECONDS = 5.0
"""Spares that come within this time of each other are seated together."""
_AT_CHECKPOINT_SECONDS = 2.0


def situation(job: Job, launch: stored.StoredLaunch) -> Situation:
    now, notes = job.now, job.nodes.notes
    seated, spares = seated_nodes(job, launch), ready_spares(job, launch)
    members = [node for node in job.nodes.by_id.values() if launches.belongs(launch, node)]
    is_running = launch.stage == stored.LAUNCH_STAGE_RUNNING
    generation = round_workers.generation_of(job, launch)
    recovers = (
        is_running
        and launch.elastic
        and not notes.finished
        and generation is not None
        and not generation.abandoned
    )
    if is_running:
        ready = [n for n in seated if n.is_present(now) and n.state.phase == pb.NODE_PHASE_RUNNING]
    else:
        ready = [node for node in seated if launches.can_start(node, now)]
    fault = causes.likeliest(_faults(job, launch, seated, members, recovers))
    has_veterans = any(not node.is_gone for node in seated)
    last_seen = min((node.absent_since for node in seated), default=launch.since)
    newest = max((node.arrived_at for node in spares), default=now)
    knows_checkpoints = any(node.state.checkpoints for node in seated)
    return Situation(
        launch,
        seconds=now - launch.since,
        fault=fault,
        is_counted=launch.elastic and notes.blamed_generation == job.generation_number,
        trouble=_trouble(job, launch) if is_running else None,
        succeeded=is_running and _has_succeeded(job, launch, seated, members),
        recovers=recovers,
        awaits_a_node=_awaits_a_node(job, launch, seated, len(ready) + len(spares)),
        ready=len(ready),
        spares=len(spares),
        spares_have_gathered=len(seated) + len(spares) >= launch.terms.max_nodes
        or now - newest >= min(launch.terms.last_call, _GROWTH_SECONDS),
        has_faster_spare=any(node.id not in launch.slow_nodes for node in spares),
        is_at_checkpoint=not knows_checkpoints
        or now - (notes.checkpoint_at or 0) < _AT_CHECKPOINT_SECONDS,
        has_veterans=has_veterans,
        is_deserted=not has_veterans
        and not any(_stays(node) and node.started_at < last_seen for node in members),
    )


def seated_nodes(job: Job, launch: stored.StoredLaunch) -> list[Node]:
    return [job.nodes.by_id[seat.node] for seat in launch.seats if seat.node]


def ready_spares(job: Job, launch: stored.StoredLaunch) -> list[Node]:
    """In the order in which they get seats."""
    seated = {seat.node for seat in launch.seats}
    spares = [
        node
        for node in job.nodes.by_id.values()
        if node.id not in seated
        and launches.can_start(node, job.now)
        and launches.belongs(launch, node)
    ]
    return sorted(spares, key=lambda node: node.id in launch.slow_nodes)


def _stays(node: Node) -> bool:
    return not (node.is_gone or node.is_leaving)


def _has_succeeded(
    job: Job, launch: stored.StoredLaunch, seated: list[Node], members: list[Node]
) -> bool:
    def is_done(node: Node) -> bool:
        return node.state.started == launch.round.number and node.state.succeeded

    if any(is_done(node) and node.state.launch_succeeded for node in seated):
        return True
    if not launch.elastic:
        return len(seated) == len(launch.seats) and all(map(is_done, seated))
    # Any node's workers may have ranks by now, and a node that is gone may have had none left.
    working = [n for n in members if n.state.started == launch.round.number or n in seated]
    is_whole = job.nodes.notes.finished or len(seated) == len(launch.seats)
    left = [node for node in working if is_done(node) or not node.is_gone]
    return is_whole and bool(left) and all(map(is_done, left))


def _faults(
    job: Job, launch: stored.StoredLaunch, seated: list[Node], members: list[Node], recovers: bool
) -> Iterator[pb.Cause]:
    if launch.stage == stored.LAUNCH_STAGE_WAITING:
        yield from (causes.of_departure(node) for node in seated if node.state.gives_up)
        return
    notes, number = job.nodes.notes, launch.round.number
    is_running = launch.stage == stored.LAUNCH_STAGE_RUNNING
    found = [
        causes.of_departure(node)
        for node in seated
        if not _stays(node) and not (is_running and (node.state.succeeded or notes.finished))
    ]
    for node in members if launch.elastic else seated:
        if node.state.started == number:
            failures = (f for f in node.state.failures if _is_news(job, launch, node, f))
            found += (causes.of_failure(node.id, node.state.host, failure) for failure in failures)
    yield from found
    if recovers:
        return
    if launch.elastic and not notes.finished and notes.blamed_generation == job.generation_number:
        yield from filter(None, [notes.blamed_for])
    if not is_running:
        yield launch.cause
    if found and notes.failure and not any(c.rank == notes.failure.worker.rank for c in found):
        yield causes.of_report(launch.seats, notes.failure)
    if found and notes.hang and launch.cause.kind != causes.HANG:
        yield causes.of_verdict(launch.seats, notes.hang, job.now)


def _is_news(job: Job, launch: stored.StoredLaunch, node: Node, failure: pb.WorkerFailure) -> bool:
    """Under attempts(), a spare's failure is no fault of the job, and nor is an ordered kill."""
    notes, worker = job.nodes.notes, (node.state.host, failure.pid)
    if not launch.elastic:
        return True
    had_a_rank = failure.HasField("rank") or worker in notes.seated
    return had_a_rank and worker not in notes.replaced and worker not in notes.to_kill


def _trouble(job: Job, launch: stored.StoredLaunch) -> Trouble | None:
    diagnosis, ended_at = round_workers.diagnosis_of(job, launch), job.nodes.notes.wait_ended_at
    if diagnosis is None or diagnosis.since <= job.nodes.notes.evicted_at:
        return None
    cause = causes.of_verdict(launch.seats, diagnosis, job.now)
    return Trouble(
        diagnosis.verdict, job.now - diagnosis.since, cause, job.now - (ended_at or job.now)
    )


def _awaits_a_node(job: Job, launch: stored.StoredLaunch, seated: list[Node], ready: int) -> bool:
    now, number = job.now, launch.round.number
    here = [node for node in seated if not node.is_gone]
    if launch.stage == stored.LAUNCH_STAGE_RUNNING:
        return any(node.is_leaving and node.state.stopped < number for node in here)
    grace = job.timing.absence_grace
    if any(not node.is_present(now) and node.absent_for(now) < grace for node in here):
        return True
    # A new leader has not heard from the spares yet, nor from the seats of a round that it took up.
    patience = grace if launch.adopted else job.timing.reconnect_grace
    if ready < len(launch.seats) and now - job.nodes.since < patience and job.nodes.is_taken_over:
        return True
    present = [node for node in here if node.is_present(now)]
    if launch.stage == stored.LAUNCH_STAGE_STOPPING:
        is_in_time = now - launch.since < _STOP_SECONDS
        return is_in_time and any(node.state.stopped < number for node in present)
    return any(
        launches.needs_check(launch, node) or node.state.phase == pb.NODE_PHASE_CHECKING
        for node in present
        if not node.is_leaving
    )
