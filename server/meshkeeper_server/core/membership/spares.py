"""Workers without a rank: how they come to be spares, and what they are told while they wait."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from meshkeeper_proto.protocol.messages import Outlook, Standby

from ..facts.job_status import Launch
from ..facts.lifecycle import Stage
from ..state import Generation, Job, Worker
from . import backoff, joining, launches


def add(job: Job, worker: Worker) -> None:
    """Make a worker a spare. It is given a rank only once it asks, from inside `attempts()`."""
    if not worker.claim.spare:  # It had a rank in the latest launch, or came for one.
        assert job.record.roster
        joining.leave(job, worker)
        worker.claim, worker.origin = worker.claim.as_spare(), job.record.roster.origin
    job.newcomers.pop(worker.id, None)
    worker.stage, worker.outlook = Stage.STARTING, None
    job.spares[worker.id] = worker
    _update(job, [worker])
    job.unreviewed = True


def add_all(job: Job, workers: Iterable[Worker]) -> None:
    for worker in workers:
        add(job, worker)


def ready(job: Job) -> list[Worker]:
    """The spares that may be seated in the running launch now, the best first."""
    offering = (w for w in job.spares.values() if w.offer and launches.belongs_to(w, job))
    return launches.best_first(job, (w for w in offering if not backoff.is_paused(job, w)))


def review(job: Job) -> int:
    """Tell each spare what has changed for it. Returns how many it had to look at."""
    if job.spares:
        _update(job, job.spares.values())
        # Ranks say that they are elastic only once their first default group stands.
        if job.generation and job.generation.broken and ready(job):
            job.generation.elastic = True
    return len(job.spares)


def on_end(job: Job, generation: Generation, may_return: bool) -> None:
    """With `may_return`, some workers were only lost, and may be running still."""
    outcome = _outcome(generation) or (Outlook.NOT_RUNNING if may_return else Outlook.FAILED)
    for worker in job.spares.values():
        if launches.belongs_to(worker, job):
            _tell(job, worker, outcome)
            job.unreviewed = True


def tell_outcome(job: Job, generation: Generation, seats: Iterable[Worker]) -> None:
    """Parked workers wait for a next generation, and there is none if the job is over."""
    if outcome := _outcome(generation):
        for seat in seats:
            if seat.stage.is_parked and (seat.terms or generation.abandoned):
                job.send(seat, Standby(outcome, generation.roster.origin))
        review(job)


def take_in_latecomers(job: Job, generation: Generation) -> None:
    """A restarted worker whose rank went to a spare, or was dropped, becomes a spare itself."""
    seats, stored = generation.seats, generation.roster
    late = [w for w in job.newcomers.values() if w.join and not w.stage.is_parked]
    if not late or generation.abandoned or all(seat.stream is None for seat in seats):
        return
    if not all(seat.has_said_hello or not seat.alive for seat in seats):
        return
    launch = Launch(stored.launch_size, stored.run_id, stored.launch_id, generation.release or "")
    is_in_doubt = bool(launches.rivals(job, generation)) or job.now < generation.patient_until
    # If the first holder of its rank still runs, the newcomer is a stray, and no replacement.
    alive = [worker for worker in chain(seats, job.spares.values()) if worker.alive]
    running = {worker.claim.launch_rank for worker in alive}
    for worker in late:
        rank = worker.claim.rank
        if worker.launch == launch.without_id():
            # It may be the first of a second launch to come, so the others get a moment to follow.
            is_early = job.now < worker.since + job.timing.reconnect_grace
            is_ours = not (is_in_doubt or is_early or worker.awaits_turn)
            job.unreviewed = True
        else:
            is_ours = worker.launch == launch
        is_taken = is_ours and (len(seats) < stored.launch_size or seats[rank].stream)
        if is_taken and rank not in running:
            running.add(rank)
            add(job, worker)


def _update(job: Job, spares: Iterable[Worker]) -> None:
    # A launch that was just killed seems to run until its grace is over. A spare that comes in
    # that time is meant for the next one.
    generation = job.generation
    heard = generation if generation and any(seat.stream for seat in generation.seats) else None
    for spare in spares:
        if spare.outlook in (Outlook.FINISHED, Outlook.FAILED):
            continue
        may_adopt = heard and launches.may_adopt(spare, heard.roster.run_id, heard.release)
        if heard and may_adopt and spare.origin is None and not heard.abandoned:
            if not spare.claim.run_id and launches.another_waits(job, heard):
                _tell(job, spare, Outlook.FAILED)
                continue
            spare.origin = heard.roster.origin
        _tell(job, spare, _outlook(job, spare, is_heard=heard is not None))


def _outlook(job: Job, spare: Worker, is_heard: bool) -> Outlook:
    if not launches.belongs_to(spare, job):
        is_superseded = spare.origin is not None and is_heard
        return Outlook.FAILED if is_superseded else Outlook.NOT_RUNNING
    if job.generation:
        return _outcome(job.generation) or Outlook.RUNNING
    assert job.record.activity
    if job.now >= job.record.activity.at + job.timing.absence_grace:
        return Outlook.FAILED
    job.unreviewed = True  # The end of that grace comes without any message.
    return Outlook.NOT_RUNNING


def _outcome(generation: Generation) -> Outlook | None:
    if generation.finished:
        return Outlook.FINISHED
    return Outlook.FAILED if generation.abandoned else None


def _tell(job: Job, spare: Worker, outlook: Outlook) -> None:
    if outlook is not spare.outlook:
        spare.outlook = outlook
        job.send(spare, Standby(outlook, spare.origin))
