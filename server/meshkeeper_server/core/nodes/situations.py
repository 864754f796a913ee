"""Gathers what the policy needs to know of a launch."""

from __future__ import annotations

from collections.abc import Iterator

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..node_state import Node
from ..state import Job
from . import causes, launches, round_workers, seating
from .launches import Members
from .policy import Situation, Trouble

_STOP_SECONDS = 120.0
"""How long a node may take to end its workers, before the next round starts without it."""
_GROWTH_SECONDS = 5.0
"""Spares that come within this time of each other are seated together."""
_AT_CHECKPOINT_SECONDS = 2.0


def situation(job: Job, launch: stored.StoredLaunch) -> Situation:
    now, notes, members = job.now, job.nodes.notes, launches.members(job, launch)
    seated, spares = members.seated, members.spares
    is_running = launch.stage == stored.LAUNCH_STAGE_RUNNING
    generation = round_workers.generation_of(job, launch)
    has_state = generation is not None and not generation.abandoned
    recovers = is_running and launch.elastic and has_state and not notes.finished
    if is_running:
        ready = sum(_trains(node, launch, now) for node in seated)
    else:
        ready = sum(node.can_start(now) for node in seated)
    fault = causes.likeliest(_faults(job, launch, members, recovers))
    has_veterans = any(not node.is_gone for node in seated)
    is_deserted = not (has_veterans or any(node.stays for node in members.unseated))
    newest = max((node.arrived_at for node in spares), default=now)
    return Situation(
        launch,
        seconds=now - launch.since,
        fault=fault,
        is_counted=launch.elastic
        and notes.blamed_generation >= round_workers.generation_hit(job, fault) > 0,
        trouble=_trouble(job, launch, recovers) if is_running else None,
        succeeded=_has_succeeded(job, launch, members),
        recovers=recovers,
        awaits_a_node=_awaits_a_node(job, launch, members, ready + len(spares)),
        ready=ready,
        spares=len(spares),
        spares_have_gathered=len(seated) + len(spares) >= launch.terms.max_nodes
        or now - newest >= min(launch.terms.last_call, _GROWTH_SECONDS),
        has_faster_spare=any(node.id not in launch.slow_nodes for node in spares),
        better_seating=_better_seating(job, launch, members) if is_running else None,
        is_at_checkpoint=not any(node.state.checkpoints for node in seated)
        or (notes.checkpoint_at is not None and now - notes.checkpoint_at < _AT_CHECKPOINT_SECONDS),
        has_veterans=has_veterans,
        desertion=causes.of_desertion(seated) if is_deserted else None,
    )


def _better_seating(job: Job, launch: stored.StoredLaunch, members: Members) -> pb.Cause | None:
    has_begun = launch.round.restarts or job.nodes.notes.first_operation_at or launch.elastic
    if has_begun or job.nodes.is_taken_over or job.now - launch.since >= _GROWTH_SECONDS:
        return None
    giving_way = seating.giving_way(members.seated, members.spares, launch.terms.max_nodes)
    return causes.avoided(giving_way[0]) if giving_way else None


def _trains(node: Node, launch: stored.StoredLaunch, now: float) -> bool:
    is_running = node.is_present(now) and node.state.phase == pb.NODE_PHASE_RUNNING
    return is_running and not node.has_finished(launch.round.number)


def _has_succeeded(job: Job, launch: stored.StoredLaunch, members: Members) -> bool:
    number, notes, seated = launch.round.number, job.nodes.notes, members.seated
    # A spare may be all that is left to say so, if the others were out of touch as they finished.
    if any(node.state.launch_succeeded for node in (*seated, *members.unseated)):
        return True
    finished = {node for node in members.working if node.has_finished(number)}
    if not launch.elastic:
        return len(finished) == len(launch.seats)
    # A node that is gone may have had no ranks left.
    is_whole = notes.finished or (finished.issuperset(seated) and not _awaits_recovery(job))
    are_done = all(node in finished or node.is_gone for node in members.working)
    return is_whole and are_done and bool(finished)


def _awaits_recovery(job: Job) -> bool:
    """Whether attempts() has had a fault, and no new generation since."""
    notes = job.nodes.notes
    return notes.blamed_generation == job.generation_number > 0 and not notes.finished


def _faults(
    job: Job, launch: stored.StoredLaunch, members: Members, recovers: bool
) -> Iterator[pb.Cause]:
    if launch.stage == stored.LAUNCH_STAGE_WAITING:
        yield from (causes.of_departure(node) for node in members.seated if node.state.gives_up)
        return
    notes, number = job.nodes.notes, launch.round.number
    found = [
        causes.of_departure(node)
        for node in members.seated
        if not (node.stays or node.has_finished(number) or notes.finished)
    ]
    for node in members.working:
        for failure in node.state.failures if node.state.started == number else ():
            if cause := round_workers.cause_of(job, launch, node, failure):
                found.append(cause)
    yield from found
    if recovers:
        return
    if notes.blamed_for and _awaits_recovery(job):
        yield notes.blamed_for
    if launch.stage == stored.LAUNCH_STAGE_STOPPING:
        yield launch.cause
    elif launch.elastic and not (members.seated or notes.finished):
        yield causes.of_desertion([])
    elif launch.adopted and _was_restarting(job, launch, members.seated):
        yield causes.FORGOTTEN
    if found and notes.failure and not any(c.rank == notes.failure.worker.rank for c in found):
        yield causes.of_report(notes.failure)
    if found and notes.hang and launch.cause.kind != causes.HANG:
        yield causes.of_verdict(launch.seats, notes.hang, job.now)


def _was_restarting(job: Job, launch: stored.StoredLaunch, seated: list[Node]) -> bool:
    """Whether the store was lost while the round was being stopped, or had not quite begun."""
    number = launch.round.number
    if any(node.state.stopped >= number and node.stays for node in seated):
        return True
    is_late = job.now - launch.since >= job.timing.absence_grace
    is_unstarted = any(node.state.started < number for node in seated)
    return is_late and is_unstarted and len(seated) < len(launch.seats)


def _trouble(job: Job, launch: stored.StoredLaunch, recovers: bool) -> Trouble | None:
    diagnosis, notes = round_workers.diagnosis_of(job, launch), job.nodes.notes
    if diagnosis is None or (recovers and round_workers.are_being_replaced(job, diagnosis)):
        return None
    # After a replacement the same hang goes on until the recovery is over, so it gets new time.
    since = max(diagnosis.since, notes.waits_count_from)
    timed_out_at = job.now if notes.timed_out_at is None else max(notes.timed_out_at, since)
    cause = causes.of_verdict(launch.seats, diagnosis, job.now)
    return Trouble(diagnosis.verdict, job.now - since, cause, job.now - timed_out_at)


def _awaits_a_node(job: Job, launch: stored.StoredLaunch, members: Members, ready: int) -> bool:
    now, number = job.now, launch.round.number
    here = [node for node in members.working if not node.is_gone]
    if launch.stage == stored.LAUNCH_STAGE_RUNNING:
        return any(node.is_leaving and node.state.stopped < number for node in here)
    grace = job.timing.absence_grace
    if any(not node.is_present(now) and node.absent_for(now) < grace for node in here):
        return True
    # A new leader has not heard from the spares yet, nor from the seats of a round that it took up.
    patience = grace if launch.adopted else job.timing.reconnect_grace
    if job.nodes.is_taken_over and ready < len(launch.seats) and now - job.nodes.since < patience:
        return True
    present = [node for node in here if node.is_present(now)]
    if launch.stage == stored.LAUNCH_STAGE_STOPPING:
        is_in_time = now - launch.since < _STOP_SECONDS
        return is_in_time and any(node.has_workers(number) for node in present)
    return any(
        launches.needs_check(launch, node) or node.state.phase == pb.NODE_PHASE_CHECKING
        for node in present
        if not node.is_leaving
    )
