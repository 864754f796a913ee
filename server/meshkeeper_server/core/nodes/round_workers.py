"""The workers of a round, as the rest of the core knows them. Their run id is the round's id."""

from __future__ import annotations

from meshkeeper_proto.v1 import stored_pb2 as stored

from ..facts.diagnosis import Diagnosis, Verdict
from ..membership import eviction, presence
from ..state import Generation, Job
from . import launches

PROGRESS_SECONDS = 60.0
"""Operations that go on for this long count as progress."""


def generation_of(job: Job, launch: stored.StoredLaunch) -> Generation | None:
    generation = job.generation
    return generation if generation and generation.roster.run_id == launch.round.id else None


def diagnosis_of(job: Job, launch: stored.StoredLaunch) -> Diagnosis | None:
    if job.generation:
        return job.diagnosis if generation_of(job, launch) else None
    is_joining = any(joining.run_id == launch.round.id for joining in job.lobbies)
    return job.diagnosis if is_joining else None


def observe(job: Job, launch: stored.StoredLaunch, last_operation_at: float | None) -> None:
    """Note what a running round's workers do, since they may be gone a tick later."""
    notes, generation = job.nodes.notes, generation_of(job, launch)
    diagnosis = diagnosis_of(job, launch)
    if diagnosis and diagnosis.verdict is not Verdict.SLOW:
        notes.hang = diagnosis.original or diagnosis
        notes.wait_ended_at = (notes.wait_ended_at or job.now) if diagnosis.wait_is_over else None
    elif generation and not (generation.gone or generation.crashed):
        notes.hang = notes.wait_ended_at = None
    has_progressed = notes.checkpoint_at is not None
    if generation:
        notes.failure = generation.first_failure
        if last_operation_at is not None:
            notes.first_operation_at = notes.first_operation_at or last_operation_at
            has_progressed |= last_operation_at - notes.first_operation_at >= PROGRESS_SECONDS
        if generation.elastic and not launch.terms.torchrun:
            has_progressed |= _observe_attempts(job, launch, generation)
    if has_progressed and launch.failures_in_a_row:
        with launches.changing(job) as changed:
            changed.failures_in_a_row = 0
            del changed.exceptions[:]


def _observe_attempts(job: Job, launch: stored.StoredLaunch, generation: Generation) -> bool:
    """Returns whether the job has committed since its last failure."""
    notes, roster = job.nodes.notes, generation.roster
    if not launch.elastic:
        with launches.changing(job) as changed:
            changed.elastic = True
    if generation.finished and not notes.finished:
        notes.finished = job.effects.has_orders = True
    unwanted = [loss.worker for loss in job.history.lost if loss.evicted]
    if notes.seated_up_to != roster.number:
        notes.seated_up_to, seats = roster.number, set(zip(roster.hosts, roster.pids, strict=True))
        # A frozen worker that has lost its rank still holds its GPU.
        lost = (loss.worker for loss in job.history.lost)
        unwanted += (claim for claim in lost if (claim.host, claim.pid) not in seats)
        notes.seated |= seats
    for claim in unwanted:
        if (claim.host, claim.pid) in notes.seated:
            _kill(job, claim.host, claim.pid)
    first = generation.seats[0].terms
    return roster.number > notes.blamed_generation > 0 and bool(first and first.committed)


def end_late_spares(job: Job, launch: stored.StoredLaunch) -> None:
    """A spare that came after attempts() had finished would wait for the job to start."""
    for spare in job.spares.values():
        claim = spare.claim
        if (
            claim.run_id == launch.round.id
            and (claim.host, claim.pid) not in job.nodes.notes.seated
        ):
            _kill(job, claim.host, claim.pid)


def _kill(job: Job, host: str, pid: int) -> None:
    if (host, pid) not in job.nodes.notes.to_kill:
        job.nodes.notes.to_kill.add((host, pid))
        job.effects.has_orders = True


def evict_culprits(job: Job, diagnosis: Diagnosis) -> None:
    for rank in diagnosis.numbering.own(diagnosis.culprit_ranks):
        eviction.evict(job, rank, 0)


def dismiss(job: Job, launch: stored.StoredLaunch) -> None:
    """Forget the round's workers, whose deaths from here on are no news."""
    if diagnosis_of(job, launch):
        job.diagnosis = None
    presence.dismiss_launch(job, launch.round.id)
