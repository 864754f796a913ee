"""Who is there: workers' arrivals and departures, and the end of a generation."""

from __future__ import annotations

from dataclasses import replace

from meshkeeper_proto.protocol.messages import (
    DISMISSED,
    Broken,
    Claim,
    Failure,
    Hello,
    Origin,
    Phase,
    Report,
)

from ..durable import EVICTED_WORKER, UNKNOWN_WORKER, Activity, DropPins, Roster
from ..events import EventKind
from ..facts.lifecycle import Change, Presence, Stage
from ..groups import grants, waits
from ..state import Generation, Job, Stream, Worker
from ..wording import errors
from . import growth, joining, recovery, spares

CROWD = 1024
"""More returning workers than this can't all be heard at once."""
# A sidecar waits a moment before it reports a death, so the peers' errors would seem to be first.
_SIDECAR_DELAY = 0.25


def reopen(job: Job, roster: Roster) -> None:
    """Take up a stored generation. Its workers all look disconnected until they say Hello."""
    size = len(roster.workers)
    ids = roster.run_id, roster.launch_id
    generation, evicted = Generation(roster, []), []
    stored = zip(
        roster.workers, roster.hosts, roster.pids, roster.agents or [0] * size, strict=True
    )
    for rank, (id_, host, pid, agent) in enumerate(stored):
        claim = Claim(job.name, rank, size, host, pid, *ids, agent=agent)
        seat = Worker(id_, claim, job, Presence.DISCONNECTED)
        seat.generation, generation.disconnected[rank] = generation, job.now
        generation.seats.append(seat)
        if id_ == EVICTED_WORKER:
            evicted.append(seat)
    job.generation = generation
    generation.be_patient(job.now + job.timing.takeover_grace)
    for seat in evicted:
        remove_evicted(job, generation, seat)


def _take_up(job: Job, worker_id: int, hello: Hello) -> None:
    """Open the generation that a worker has a seat in, if it isn't open."""
    roster = job.record.roster
    if _is_ahead_of_the_store(job, hello):
        _resume(job, hello)
    elif roster and not job.generation and _listed_rank(roster, worker_id, hello) is not None:
        job.write(Activity(True, job.now))
        reopen(job, roster)


def on_hello(job: Job, stream: Stream, worker_id: int, hello: Hello) -> Worker | None:
    """Attach a worker and take its state. Returns it if it now wants to enter a lobby."""
    _take_up(job, worker_id, hello)
    worker = _find(job, worker_id, hello)
    if hello.epoch <= worker.epoch:
        return None
    generation = worker.generation
    if generation and (not worker.has_said_hello or len(generation.disconnected) > CROWD):
        # While a crowd is still finding its way to this coordinator, the rest aren't late.
        generation.be_patient(job.now + job.timing.reconnect_grace)
    _detach(job, worker)
    # A worker that missed its generation's announcement still claims the rank that it had before.
    seat = worker.claim.rank, worker.claim.world_size
    worker.claim = hello.claim.seated(*seat) if generation else hello.claim
    worker.epoch, worker.stream, worker.terms = hello.epoch, stream, hello.terms
    worker.beacon, worker.origin = hello.beacon, hello.origin or worker.origin
    if worker.presence is Presence.LOST:
        job.note(EventKind.RETURNED, worker=hello.claim)
    worker.presence, worker.stage = worker.presence.after(Change.HELLO), Stage.of(hello)
    stream.workers[worker_id] = worker
    if generation is None:
        latest = job.record.roster
        if hello.claim.spare or (latest and _was_left_over(latest, worker_id, hello)):
            spares.add(job, worker)
            worker.offer = hello.join if hello.claim.spare else None
            return None
        job.newcomers[worker_id] = worker
        # Where the store has lost a job, survivors that called recover() can still form it afresh.
        replaced = latest is not None and latest.number >= hello.generation_number
        if hello.generation and (replaced or not hello.parked):
            joining.dismiss(job, worker, hello)
            return None
    else:
        _take_seat(job, generation, worker, hello)
    return worker if hello.join and (generation is None or worker.stage.is_parked) else None


def on_report(job: Job, generation: Generation, worker: Worker, report: Report) -> None:
    if report.standing and worker.stage is Stage.STARTING:
        worker.stage = Stage.RUNNING
    job.history.hits += report.hits
    for state in report.groups:
        group = grants.on_state(job, generation, worker, state)
        if state.traffic:  # A new leader may hear of a recovery from a running worker first.
            recovery.begin(job, generation)
        if generation.recovery:
            recovery.note_traffic(generation.recovery, worker, group, state.traffic)
    if generation.gone:
        job.unreviewed = True


def on_disconnect(job: Job, worker: Worker) -> None:
    if worker.exiting:
        on_goodbye(job, worker, died=False)
        return
    _detach(job, worker)
    worker.presence = worker.presence.after(Change.STREAM_ENDED)
    if worker.generation:
        worker.generation.disconnected[worker.claim.rank] = job.now
        job.unreviewed = True  # It may be a suspect now.


def on_goodbye(job: Job, worker: Worker, died: bool) -> None:
    _detach(job, worker)
    if worker.generation:
        change = Change.DIED if died and not worker.exiting else Change.GOODBYE
        _depart(job, worker.generation, worker, change)


def lose(job: Job, generation: Generation, worker: Worker) -> None:
    """Declare a worker lost without its grace."""
    if worker.presence is Presence.CONNECTED:
        on_disconnect(job, worker)
    if worker.alive:
        _depart(job, generation, worker, Change.GRACE_OVER)


def remove_evicted(job: Job, generation: Generation, seat: Worker) -> None:
    _detach(job, seat)
    if seat.alive:
        _depart(job, generation, seat, Change.EVICTED)
    recovery.begin(job, generation)


def expire(job: Job, generation: Generation) -> None:
    """Declare lost the workers whose grace is over."""
    if job.now < generation.patient_until:
        return
    overdue = []
    for rank, since in generation.disconnected.items():
        if job.now < since + job.timing.reconnect_grace:
            break
        overdue.append(generation.seats[rank])
    for worker in overdue:
        _depart(job, generation, worker, Change.GRACE_OVER)


def review(job: Job, generation: Generation) -> int:
    """End the generation, or send it back to the lobby, if need be. Returns the ranks looked at."""
    gone = generation.gone
    is_empty = len(gone) == len(generation.seats)
    if is_empty and all(not worker.alive for worker in gone.values()):
        lost = [rank for rank in gone if gone[rank].presence is Presence.LOST]
        job.generation, job.recent_waits = None, {}
        job.write(Activity(False, job.now))
        spares.on_end(job, generation, may_return=bool(lost) and not generation.crashed)
        for seat in generation.seats:
            seat.leave_generation()
    elif recovery.is_possible(generation) and generation.broken is None:
        _check_default_group(job, generation)
    return len(gone)


def dismiss_launch(job: Job, run_id: str) -> None:
    """Forget all workers with this run id, which their launcher is about to end."""
    for worker in [*job.newcomers.values(), *job.spares.values()]:
        if worker.claim.run_id == run_id:
            _detach(job, worker)
    roster, generation = job.record.roster, job.generation
    if roster is None or roster.run_id != run_id:
        return
    if generation:
        for seat in generation.seats:
            _detach(job, seat)
            seat.leave_generation()
        job.generation, job.recent_waits, job.unreviewed = None, {}, True
        job.write(Activity(False, job.now))
    # A worker on a node that was given up must not take the generation up again.
    if roster.workers != (evicted := (EVICTED_WORKER,) * len(roster.workers)):
        job.write(replace(roster, workers=evicted))


def _check_default_group(job: Job, generation: Generation) -> None:
    if unfinished := [w for w in generation.gone.values() if not w.stage.has_stood]:
        gone, culprits = waits.absentees(unfinished), waits.ranks_of(unfinished)
        generation.broken = errors.default_group_lost(job.name, gone, culprits)
        for worker in generation.seats:
            _tell_broken(job, generation, worker)


def _was_left_over(latest: Roster, worker_id: int, hello: Hello) -> bool:
    # One that was seated again has left the list, so it can't come back after it was replaced.
    return hello.parked and worker_id in latest.left_over_ids


def _is_ahead_of_the_store(job: Job, hello: Hello) -> bool:
    """Whether a worker is in a newer generation than the store, which is a backup or is empty."""
    latest = job.record.roster
    if hello.generation_number <= (latest.number if latest else 0):
        return False
    if latest and job.generation and any(seat.stream for seat in job.generation.seats):
        # A worker that had been replaced long ago may have been the first to come.
        origin = hello.origin.generation if hello.terms and hello.origin else None
        return origin == latest.origin.generation
    # Any other job of which nothing is stored stays unknown, so that its backup can still come.
    # An elastic job can't wait for that: it needs its seats to use spares, or to shrink.
    return hello.terms is not None or (job.record.activity is not None and not hello.parked)


def _resume(job: Job, hello: Hello) -> None:
    """Take up a generation on one worker's word. The others prove their seats by its id."""
    for seat in job.generation.seats if job.generation else ():
        error = errors.dismissed(seat.claim, hello.generation_number, should_exit=True)
        job.send(seat, Failure(DISMISSED, error))
        _detach(job, seat)
    claim, size = hello.claim, hello.claim.world_size
    origin = hello.origin or Origin("", size, claim.run_id, claim.launch_id)
    roster = Roster(
        hello.generation,
        hello.generation_number,
        store_address="",
        recovered=False,
        workers=(UNKNOWN_WORKER,) * size,
        hosts=("unknown",) * size,
        pids=(0,) * size,
        run_id=origin.run_id,
        launch_id=origin.launch_id,
        shrunk_from=origin.world_size if origin.world_size > size else 0,
        first_generation=origin.generation,
    )
    for write in (DropPins(), roster, Activity(True, job.now)):
        job.write(write)
    job.note(EventKind.ADOPTED)
    reopen(job, roster)


def _find(job: Job, worker_id: int, hello: Hello) -> Worker:
    roster, generation = job.record.roster, job.generation
    if roster and generation and (rank := _listed_rank(roster, worker_id, hello)) is not None:
        seat = generation.seats[rank]
        if seat.id in (worker_id, UNKNOWN_WORKER):
            if earlier := job.newcomers.get(worker_id):  # It was dismissed before the resume.
                _detach(job, earlier)
            seat.id = worker_id
            return seat
    known = job.newcomers.get(worker_id) or job.spares.get(worker_id)
    return known or Worker(worker_id, hello.claim, job, Presence.CONNECTED, since=job.now)


def _listed_rank(roster: Roster, worker_id: int, hello: Hello) -> int | None:
    rank, ids = hello.claim.rank, roster.workers
    if rank < len(ids) and ids[rank] == worker_id:
        return rank
    if hello.generation == roster.id:
        is_unknown = len(ids) == hello.claim.world_size and ids[rank] == UNKNOWN_WORKER
        return rank if is_unknown else None
    may_have_moved = roster.recovered and (hello.parked or hello.claim.spare)
    return roster.ranks_by_id.get(worker_id) if may_have_moved else None


def _take_seat(job: Job, generation: Generation, worker: Worker, hello: Hello) -> None:
    rank = worker.claim.rank
    generation.disconnected.pop(rank, None)
    generation.gone.pop(rank, None)
    if generation.release is None:
        generation.release = worker.claim.release
    for group in list(worker.groups):
        grants.set_phase(generation, worker, group, None)
    told = hello.generation == generation.roster.id
    if not told:  # What it says of its stage is about the generation before.
        worker.stage = Stage.STARTING
    is_new = worker.on_probation or (generation.roster.recovered and not hello.generation)
    worker.on_probation = hello.on_probation or (is_new and not worker.stage.has_stood)
    job.unreviewed |= bool(job.spares)  # They may have been waiting to hear from this launch.
    if worker.terms:
        job.unreviewed |= not generation.elastic
        generation.elastic = True
    if worker.terms and worker.terms.finished and not generation.finished:
        # One rank's last vote has passed, so all ranks got there, even if theirs then failed.
        generation.finished = True
        spares.tell_outcome(job, generation, generation.gone.values())
    has_failed = worker.terms is not None and worker.terms.failed
    if told and (has_failed or (worker.stage.is_parked and not worker.stage.has_stood)):
        generation.first_to_fail = generation.first_to_fail or worker
    if worker.stage.is_parked:
        spares.tell_outcome(job, generation, [worker])
        generation.gone[rank] = worker
        if worker.stage.is_recovering:
            recovery.begin(job, generation)
        job.unreviewed = True
    elif hello.join:
        joining.announce(job, worker, generation, hello.join.request)
    if told and hello.report:
        on_report(job, generation, worker, hello.report)
    _tell_broken(job, generation, worker)
    recovery.tell(job, generation, worker)
    growth.tell(job, generation, worker)


def _tell_broken(job: Job, generation: Generation, worker: Worker) -> None:
    if generation.broken and worker.stage is Stage.STARTING:
        job.send(worker, Broken(generation.roster.id, generation.broken))


def _detach(job: Job, worker: Worker) -> None:
    """Forget a worker's stream and what it awaited there. It asks again if it comes back."""
    if worker.stream:
        del worker.stream.workers[worker.id]
        worker.stream = None
    job.newcomers.pop(worker.id, None)
    if job.spares.pop(worker.id, None):
        worker.offer, job.unreviewed = None, True
    joining.leave(job, worker)
    grants.cancel(worker)


def _depart(job: Job, generation: Generation, worker: Worker, change: Change) -> None:
    worker.presence, worker.reported_dead = worker.presence.after(change), change is Change.DIED
    silent_since = generation.disconnected.pop(worker.claim.rank, job.now - _SIDECAR_DELAY)
    generation.gone[worker.claim.rank] = worker
    for group, (consumed, phase) in list(worker.groups.items()):
        if phase is Phase.LIVE:
            group.orphaned = True
            grants.set_phase(generation, worker, group, (consumed, Phase.RELEASED))
        elif phase is Phase.BUILDING:
            grants.set_phase(generation, worker, group, None)
    # A job may have finished while no coordinator ran. Then its silence is no loss.
    is_deserted = len(generation.gone) + len(generation.disconnected) == len(generation.seats)
    is_missed = worker.has_said_hello or not is_deserted or generation.crashed or job.lobbies
    if worker.presence is Presence.LOST and change is not Change.EVICTED and is_missed:
        job.note_loss(worker, job.now if worker.claim.rank in generation.crashed else silent_since)
    job.unreviewed = True
