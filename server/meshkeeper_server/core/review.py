"""Looks over a job after its events, for all that no single message decides."""

from __future__ import annotations

from .groups import deadlock
from .membership import joining, presence, recovery, resizing, spares, suspects
from .state import Job
from .watching import post_mortems

# A review looks at everyone who waits. Spacing reviews by their size keeps them to a small share
# of the time for a huge job, and immediate for a small one.
_PAUSE_PER_RANK = 10e-6


def is_due(job: Job) -> bool:
    return (job.unreviewed and job.now >= job.next_review) or _ended_before_it_began(job)


def _ended_before_it_began(job: Job) -> bool:
    return job.diagnosis is not None and not (job.generation or job.newcomers)


def review(job: Job) -> None:
    job.unreviewed = False
    looked = joining.review(job)
    looked += spares.review(job)
    if job.generation and job.generation.elastic:
        looked += resizing.review(job, job.generation)
    if generation := job.generation:
        looked += deadlock.review(job, generation)
        looked += suspects.review(job, generation)
        if generation.recovery:
            looked += recovery.review(job, generation, generation.recovery)
            job.unreviewed = True  # It has deadlines of its own.
        looked += presence.review(job, generation)
        if job.generation is None:
            post_mortems.note_end(job, generation)
    elif job.diagnosis and _ended_before_it_began(job):
        post_mortems.note_empty_lobbies(job, job.diagnosis)
    job.next_review = job.now + looked * _PAUSE_PER_RANK
