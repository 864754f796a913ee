"""Looks over a job after its events, for all that no single message decides."""

from __future__ import annotations

from .groups import deadlock
from .membership import joining, presence, recovery, resizing, spares, suspects
from .state import Job
from .steps import Steps

# A review looks at everyone who waits. Spacing reviews by their size keeps them to a small share
# of the time for a huge job, and immediate for a small one.
_PAUSE_PER_RANK = 10e-6


def is_due(job: Job) -> bool:
    return job.unreviewed and job.now >= job.next_review and not job.unfinished


def review(job: Job) -> Steps[None]:
    began = job.now
    looked = yield from joining.review(job)
    job.unreviewed = False
    if job.generation and not job.generation.spares_told:
        yield from spares.tell_all(job, job.generation)
    if job.generation and job.generation.elastic:
        looked += yield from resizing.review(job, job.generation)
    if generation := job.generation:
        looked += yield from deadlock.review(job, generation)
        looked += yield from suspects.review(job, generation)
        if generation.recovery:
            looked += yield from recovery.review(job, generation, generation.recovery)
            job.unreviewed = True  # It has deadlines of its own.
        looked += yield from presence.review(job, generation)
    job.next_review = job.now + max(looked * _PAUSE_PER_RANK, job.now - began)
