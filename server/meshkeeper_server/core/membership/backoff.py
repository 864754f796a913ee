"""Keeps the workers that make generations fail out of the next ones.

A spare that can't reach its peers, or that raises in its set-up and is restarted, fails every
generation that it is seated in. So does a rank with a bad GPU. The job would try again until it
gave up, though it could go on without them. So each failure is counted against its likely cause,
which then gets no seat for a while. Each further failure makes that pause longer.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..events import EventKind
from ..state import Backoff, Generation, Job, Worker
from ..wording import seats as wording

FAILURES_TO_GIVE_WAY = 3
"""A rank that has the training's state keeps its seat until it has failed first this often."""
_FIRST_PAUSE = 5.0
# Each try at growing costs every rank a step.
_FIRST_PAUSE_OF_GROWTH = 30.0
_LONGEST_PAUSE = 900.0
_FORGOTTEN_AFTER = 3600.0
_GROWTH = None
"""The key of growth in `Job.backoffs`. A live worker's is its id, and a dead one's is its host."""


def blame(job: Job, generation: Generation, survivors: Sequence[Worker]) -> None:
    """Count a generation's failure, once, when each of its workers is parked or gone."""
    if generation.is_blamed:
        return
    generation.is_blamed = True
    came_back = set(survivors)
    lost = [seat for seat in generation.seats if seat not in came_back]
    has_trained = any(worker.terms.committed for worker in survivors if worker.terms)
    if not lost:
        for worker in _likely_causes(generation, has_trained):
            backoff = _add_failure(job, worker.id, _FIRST_PAUSE)
            if worker.on_probation:
                _note_pause(job, worker, backoff)
    elif not has_trained:
        for host, worker in {w.claim.host: w for w in lost if w.on_probation}.items():
            backoff = _add_failure(job, host, _FIRST_PAUSE)
            backoff.last_at = worker.since
            _note_pause(job, worker, backoff)


def _likely_causes(generation: Generation, has_trained: bool) -> Sequence[Worker]:
    """The workers to blame for a failure that all of them have survived."""
    first, seats = generation.first_to_fail, generation.seats
    if first is None:  # They left to grow.
        return []
    # The first to time out has only waited for the culprit.
    timed_out = any(worker.terms.timed_out for worker in seats if worker.terms)
    if first.stage.has_stood and not timed_out:
        return [first]
    # The workers could not reach each other, which those that are new are the likeliest to cause.
    # Rank 0 is next after the first to fail, since it hosts the store.
    new = [] if has_trained else [worker for worker in seats if worker.on_probation]
    likeliest = [worker for worker in (first, seats[0]) if worker in new][:1]
    return likeliest or new or ([] if timed_out else [first])


def is_paused(job: Job, worker: Worker) -> bool:
    return any(job.now < backoff.until for backoff in _backoffs(job, worker))


def failures(job: Job, worker: Worker) -> int:
    return sum(backoff.failures for backoff in _backoffs(job, worker))


def should_give_way(job: Job, worker: Worker) -> bool:
    own = job.backoffs.get(worker.id)
    return own is not None and own.failures >= FAILURES_TO_GIVE_WAY and job.now < own.until


def note_given_way(job: Job, worker: Worker) -> None:
    _note_pause(job, worker, job.backoffs[worker.id])


def pause_growth(job: Job) -> None:
    _add_failure(job, _GROWTH, _FIRST_PAUSE_OF_GROWTH)


def may_grow(job: Job) -> bool:
    return _GROWTH not in job.backoffs or job.now >= job.backoffs[_GROWTH].until


def _backoffs(job: Job, worker: Worker) -> list[Backoff]:
    own, of_host = job.backoffs.get(worker.id), job.backoffs.get(worker.claim.host)
    # A worker that was waiting before the dead one got its seat can't be that one's restart.
    may_be_restart = of_host and not worker.generation and worker.since >= of_host.last_at
    return [backoff for backoff in (own, of_host if may_be_restart else None) if backoff]


def _add_failure(job: Job, key: object, first_pause: float) -> Backoff:
    job.backoffs = {k: b for k, b in job.backoffs.items() if job.now < b.until + _FORGOTTEN_AFTER}
    backoff = job.backoffs.setdefault(key, Backoff())
    backoff.until = job.now + min(first_pause * 4 ** min(backoff.failures, 8), _LONGEST_PAUSE)
    backoff.failures += 1
    return backoff


def _note_pause(job: Job, worker: Worker, backoff: Backoff) -> None:
    error = wording.paused(worker.claim, backoff.failures, backoff.until - job.now)
    job.note(EventKind.REFUSED, worker=worker.claim, error=error)
