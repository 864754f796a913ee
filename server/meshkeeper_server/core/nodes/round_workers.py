"""The workers of a round, as the rest of the core knows them. Their run id is the round's id."""

from __future__ import annotations

from meshkeeper_proto.protocol.messages import Claim
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..durable import EVICTED_WORKER
from ..facts.diagnosis import Diagnosis, Verdict
from ..membership import eviction, presence
from ..node_state import Node, Process
from ..state import Generation, Job
from . import causes, launches

PROGRESS_SECONDS = 60.0
"""Operations that go on for this long count as progress."""
_REPORT_SECONDS = 2.0
"""How long an agent has to report a lost worker's death, before the worker counts as frozen."""


def generation_of(job: Job, launch: stored.StoredLaunch) -> Generation | None:
    generation = job.generation
    return generation if generation and generation.roster.run_id == launch.round.id else None


def diagnosis_of(job: Job, launch: stored.StoredLaunch) -> Diagnosis | None:
    if job.generation:
        return job.diagnosis if generation_of(job, launch) else None
    is_joining = any(joining.run_id == launch.round.id for joining in job.lobbies)
    return job.diagnosis if is_joining else None


def observe(job: Job, launch: stored.StoredLaunch, last_operation_at: float | None) -> None:
    """Note what the round's workers do, since they may be gone a tick later."""
    notes, generation = job.nodes.notes, generation_of(job, launch)
    diagnosis = diagnosis_of(job, launch)
    if diagnosis and diagnosis.verdict is not Verdict.SLOW:
        notes.hang = diagnosis.original or diagnosis
        notes.timed_out_at = (notes.timed_out_at or job.now) if diagnosis.timed_out else None
    elif generation and not (generation.gone or generation.crashed):
        notes.hang = notes.timed_out_at = None
    if generation is None:
        # While a node is out of touch, the ranks that seem to be late may be training already, or
        # may not have been told to start.
        seated = (job.nodes.by_id[id_] for id_ in launches.ranks(job))
        if not all(node.is_present(job.now) for node in seated):
            notes.waits_count_from = job.now
    elif not any(seat.stream for seat in generation.seats):
        notes.waits_count_from = job.now  # No worker could say that a wait has ended.
    has_progressed = notes.checkpoint_at is not None
    if generation:
        notes.failure = generation.first_failure
        if last_operation_at is not None:
            notes.first_operation_at = notes.first_operation_at or last_operation_at
            has_progressed |= last_operation_at - notes.first_operation_at >= PROGRESS_SECONDS
        if generation.elastic and not launch.terms.torchrun:
            has_progressed |= _observe_attempts(job, launch, generation)
    if notes.finished:
        _end_late_spares(job, launch)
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
    if notes.seated_up_to != roster.number:
        notes.seated_up_to, workers = roster.number, (_process(s.claim) for s in generation.seats)
        notes.seated.update((worker, (rank, roster.number)) for rank, worker in enumerate(workers))
    for loss in job.history.lost:
        worker = _process(loss.worker)
        if (seat := notes.seated.get(worker)) and worker not in notes.replaced:
            # A frozen worker that has lost its rank still holds its GPU.
            is_frozen = seat[1] < roster.number and job.now - loss.at >= _REPORT_SECONDS
            if loss.evicted or is_frozen:
                _kill(job, loss.worker)
    first = generation.seats[0].terms
    return roster.number > notes.blamed_generation > 0 and bool(first and first.committed)


def _end_late_spares(job: Job, launch: stored.StoredLaunch) -> None:
    """A spare that came after attempts() had finished would wait for the job to start."""
    for spare in job.spares.values():
        claim = spare.claim
        if claim.run_id == launch.round.id and _process(claim) not in job.nodes.notes.seated:
            _kill(job, claim)


def _process(worker: Claim) -> Process:
    return worker.agent, worker.pid


def _kill(job: Job, worker: Claim) -> None:
    pids = job.nodes.notes.to_kill.setdefault(worker.agent, set())
    job.effects.has_orders |= worker.pid not in pids
    pids.add(worker.pid)


def cause_of(
    job: Job, launch: stored.StoredLaunch, node: Node, failure: pb.WorkerFailure
) -> pb.Cause | None:
    """Under attempts(), a spare's failure is no fault of the job, and nor is an ordered kill."""
    notes = job.nodes.notes
    rank = failure.rank if failure.HasField("rank") else None
    if launch.elastic:
        worker, to_kill = (node.id, failure.pid), notes.to_kill.get(node.id, ())
        rank, _ = notes.seated.get(worker, (rank, 0))
        if rank is None or worker in notes.replaced or failure.pid in to_kill:
            return None
    return causes.of_failure(node.id, node.state.host, failure, rank)


def generation_hit(job: Job, cause: pb.Cause | None) -> int:
    """The generation that a fault has hit. A spare may have its rank before its node reports it."""
    seat = cause and job.nodes.notes.seated.get((cause.node, cause.pid))
    return seat[1] if seat else job.generation_number


def are_being_replaced(job: Job, diagnosis: Diagnosis) -> bool:
    """Whether a hang is only the wait for workers that have been given up already."""
    roster, replaced = job.record.roster, job.nodes.notes.replaced
    if roster is None or not (culprits := diagnosis.numbering.own(diagnosis.culprit_ranks)):
        return False
    staying = {node.id for node in job.nodes.by_id.values() if node.stays}
    return all(
        rank >= len(roster.agents)
        or roster.workers[rank] == EVICTED_WORKER
        or roster.agents[rank] not in staying
        or (roster.agents[rank], roster.pids[rank]) in replaced
        for rank in culprits
    )


def evict_culprits(job: Job, diagnosis: Diagnosis) -> None:
    for rank in diagnosis.numbering.own(diagnosis.culprit_ranks):
        if (generation := job.generation) and rank < len(generation.seats):
            _kill(job, eviction.evict(job, rank, 0).claim)


def dismiss(job: Job, launch: stored.StoredLaunch) -> None:
    """Forget the round's workers, whose deaths from here on are no news."""
    if diagnosis_of(job, launch):
        job.diagnosis = None
    presence.dismiss_launch(job, launch.round.id)
