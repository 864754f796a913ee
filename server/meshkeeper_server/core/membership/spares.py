"""Workers without a rank: how they come to be spares, and what they are told while they wait."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from meshkeeper_proto.protocol.messages import Outlook, Standby

from ..facts.job_status import Launch
from ..facts.lifecycle import Stage
from ..state import Generation, Job, Worker
from . import joining


def add(job: Job, worker: Worker) -> None:
    """It is given a rank only once it asks for one, from inside `attempts()`."""
    if not worker.claim.spare:
        joining.leave(job, worker)
        worker.claim = worker.claim.as_spare()
    job.newcomers.pop(worker.id, None)
    worker.stage = Stage.STARTING
    job.spares[worker.id] = worker
    job.send(worker, Standby(_outlook(job.generation, worker)))
    job.unreviewed = True


def add_all(job: Job, workers: Iterable[Worker]) -> None:
    for worker in workers:
        add(job, worker)


def ready(job: Job, generation: Generation) -> list[Worker]:
    return [w for w in job.spares.values() if w.offer and _may_join(generation, w)]


def tell_all(job: Job, generation: Generation) -> None:
    generation.spares_told = True
    for worker in job.spares.values():
        job.send(worker, Standby(_outlook(generation, worker)))


def on_end(job: Job, generation: Generation, outlook: Outlook) -> None:
    for worker in job.spares.values():
        if _may_join(generation, worker) and not generation.finished:
            job.send(worker, Standby(outlook))


def on_finished(job: Job, generation: Generation) -> None:
    """One rank's last vote has passed, so all ranks got there, even if theirs then failed."""
    if not generation.finished:
        generation.finished = True
        tell_all(job, generation)
        for seat in generation.gone.values():
            tell_if_finished(job, generation, seat)


def tell_if_finished(job: Job, generation: Generation, seat: Worker) -> None:
    if generation.finished and seat.stage.is_parked and seat.terms:
        job.send(seat, Standby(Outlook.FINISHED))


def take_in_latecomers(job: Job, generation: Generation) -> None:
    """A restarted worker whose rank went to a spare, or was dropped, becomes a spare itself."""
    seats, stored = generation.seats, generation.roster
    late = [w for w in job.newcomers.values() if w.join and not w.stage.is_parked]
    if not late or all(seat.stream is None for seat in seats):
        return
    if not all(seat.has_said_hello or not seat.alive for seat in seats):
        return
    launch = Launch(stored.launch_size, stored.run_id, stored.launch_id, generation.release or "")
    # If the first holder of its rank still runs, the newcomer is a stray, and no replacement.
    alive = [worker for worker in chain(seats, job.spares.values()) if worker.alive]
    running = {worker.claim.launch_rank for worker in alive}
    for worker in late:
        rank = worker.claim.rank
        is_ours = worker.launch in (launch, launch.without_id()) and rank not in running
        if is_ours and (len(seats) < stored.launch_size or seats[rank].stream):
            running.add(rank)
            add(job, worker)


def _outlook(generation: Generation | None, spare: Worker) -> Outlook:
    if generation is None or not _may_join(generation, spare):
        return Outlook.NOT_RUNNING
    return Outlook.FINISHED if generation.finished else Outlook.RUNNING


def _may_join(generation: Generation, spare: Worker) -> bool:
    is_same_run = spare.claim.run_id in ("", generation.roster.run_id)
    return is_same_run and generation.release in (None, spare.claim.release)
