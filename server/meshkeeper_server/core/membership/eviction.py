"""Makes a live rank count as lost, on an operator's word or because its peers found it hung."""

from __future__ import annotations

from dataclasses import replace

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.protocol.messages import DISMISSED, Failure, Recovering

from ..durable import EVICTED_WORKER
from ..events import Event, EventKind
from ..facts.job_status import Loss
from ..state import Generation, Job, Worker
from ..wording import errors
from . import presence


def evict(job: Job, rank: int, generation_number: int) -> Worker:
    """`generation_number` is the one that the caller saw, or 0 for whichever runs."""
    generation = job.generation
    if generation is None or generation_number not in (0, generation.roster.number):
        raise errors.not_evicted(job.name, rank, is_running=generation is not None)
    if rank >= len(generation.seats):
        raise errors.no_such_rank(job.name, rank, len(generation.seats))
    seat, ids = generation.seats[rank], generation.roster.workers
    if ids[rank] != EVICTED_WORKER:
        ids = (*ids[:rank], EVICTED_WORKER, *ids[rank + 1 :])
        generation.roster = replace(generation.roster, workers=ids)
        job.write(generation.roster)
        expel(job, generation, seat, errors.evicted(seat.claim))
    return seat


def expel(job: Job, generation: Generation, seat: Worker, error: MeshkeeperError) -> None:
    """The caller stores a roster without the worker, or another leader would give its seat back."""
    job.history.evictions += 1
    job.history.lost.append(Loss(job.now, seat.claim, evicted=True))
    evicted = Event(job.now, EventKind.EVICTED, job.generation_number, worker=seat.claim)
    job.journal.add(evicted, alone=True)
    # The worker closes its own groups too. On NCCL it would otherwise wait in them for ever.
    keys = tuple(group.identity.key for group in seat.groups)
    job.send(seat, Recovering(generation.roster.id, keys))
    job.send(seat, Failure(DISMISSED, error))
    presence.remove_evicted(job, generation, seat)
