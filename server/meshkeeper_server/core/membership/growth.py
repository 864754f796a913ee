"""Offers a shrunk job to grow. Its workers decide among themselves when to take the offer."""

from __future__ import annotations

from meshkeeper_proto.protocol.messages import Growth

from ..facts.lifecycle import Stage
from ..state import Generation, Job, Worker
from . import backoff, seating, spares


def review(job: Job, generation: Generation) -> None:
    if generation.recovery:
        return
    is_shrunk = len(generation.seats) < generation.roster.launch_size
    slices = seating.slices_of(job, generation.seats) if is_shrunk and job.spares else None
    offered = (
        slices is not None
        and len(spares.ready(job)) >= slices.size
        and backoff.may_grow(job)
        and not (generation.gone or generation.disconnected or generation.finished)
        and all(seat.stage is Stage.RUNNING for seat in generation.seats)
    )
    # Neither the end of a pause nor a rank's first report brings a review.
    job.unreviewed |= slices is not None and len(job.spares) >= slices.size
    if offered != generation.growth_offered:
        generation.growth_offered = offered
        for seat in generation.seats:
            job.send(seat, Growth(generation.roster.id, offered))


def tell(job: Job, generation: Generation, worker: Worker) -> None:
    if generation.growth_offered:
        job.send(worker, Growth(generation.roster.id, offered=True))
