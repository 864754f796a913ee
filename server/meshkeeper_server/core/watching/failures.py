"""Puts workers' exceptions on the timeline, the cause first.

When one rank raises, its peers' operations fail as soon as it closes its groups, and their errors
may arrive before its own. So workers mark such errors as secondary, and report an exception that
they are still handling as tentative. A tentative one counts only once the job fails or hangs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from meshkeeper_proto.protocol.messages import Crash

from ..events import Event, EventKind
from ..facts.diagnosis import RankFailure
from ..facts.lifecycle import Presence
from ..state import Generation, Job, Worker

_LONGEST_DELAY = 30.0
"""An exception that comes later than this after a secondary one is not taken for its cause."""


def on_crash(job: Job, generation: Generation, sender: Worker, crash: Crash) -> None:
    rank = sender.claim.rank if crash.rank is None else crash.rank
    if rank >= len(generation.seats) or generation.seats[rank].claim.host != sender.claim.host:
        return
    earlier = generation.handling.pop(rank, None)
    if not crash.exception:  # It has survived after all.
        if generation.crashed.pop(rank, None) is generation.first_failure:
            generation.first_failure = None
        return
    if rank in generation.crashed:
        return
    failure = RankFailure(job.now, generation.seats[rank].claim, crash)
    # An error of communication inside a `finally` hides the exception that led there.
    if earlier and crash.secondary and not earlier.crash.secondary:
        failure = earlier
    elif earlier and earlier.crash.exception == crash.exception:
        failure = replace(failure, at=earlier.at)
    if crash.tentative:
        generation.handling[rank] = failure
        return
    if failure.crash.secondary and not generation.crashed:
        confirm(job, generation, list(generation.handling))
    _record(job, generation, failure)


def confirm(job: Job, generation: Generation, ranks: Iterable[int]) -> None:
    """Count the exceptions that these ranks are handling, unless another rank caused them."""
    handled = filter(None, map(generation.handling.get, set(ranks)))
    for failure in sorted(handled, key=lambda failure: failure.at):
        if not failure.crash.secondary:
            _record(job, generation, generation.handling.pop(failure.worker.rank))


def confirm_for_lost_ranks(job: Job, generation: Generation) -> None:
    for rank in list(generation.handling):
        if generation.seats[rank].presence is Presence.LOST:
            _record(job, generation, generation.handling.pop(rank))


def _record(job: Job, generation: Generation, failure: RankFailure) -> None:
    first = generation.first_failure
    is_the_cause = not failure.crash.secondary and (first is None or failure.at < first.at)
    if is_the_cause:
        earliest = min((other.at for other in generation.crashed.values()), default=None)
        if earliest is not None and 0 <= failure.at - earliest < _LONGEST_DELAY:
            failure = replace(failure, at=earliest - 0.001)
        generation.first_failure = failure
    worker, number = failure.worker, job.generation_number
    event = Event(failure.at, EventKind.FAILED, number, worker=worker, crash=failure.crash)
    job.journal.add(event, alone=is_the_cause)
    generation.crashed[worker.rank] = failure
