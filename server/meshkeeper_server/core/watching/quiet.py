"""Finds that a job has stopped although nobody is blocked, as when every rank's loader hangs."""

from __future__ import annotations

from collections import defaultdict

from ..facts.diagnosis import Diagnosis, Location, Verdict
from ..facts.job_status import SAMPLE_SIZE
from ..state import Generation, Job
from . import announcements, known_waits
from .reports import Reports
from .steps import Steps

_MOST_ASKED = 256
"""The stacks of a larger job come from an even sample of its ranks."""


def is_due(job: Job, generation: Generation, reports: Reports) -> bool:
    last = reports.last_operation_at
    if last is None or job.now - last < job.timing.quiet_after or reports.stuck:
        return False
    return known_waits.last_exit(job, generation, last) is None


def review(job: Job, generation: Generation, reports: Reports) -> Steps[None]:
    """Paces can be dropped, so the ranks are asked before the verdict is given."""
    connected = [seat.claim.rank for seat in generation.seats if seat.stream and seat.watched]
    # With an even stride, every rank of the sample could have the same place in its node.
    asked = connected[:: len(connected) // _MOST_ASKED | 1]
    yield len(generation.seats) // 4
    yield from reports.ask(asked, with_stack=set(asked))
    by_line: defaultdict[object, list[int]] = defaultdict(list)
    for rank in asked:
        if seen := reports.sighting(rank):
            reports.note_operation(seen.moved_at)
        if (location := reports.location(rank)).stack:
            by_line[location.user_frame or location.stack].append(rank)
    since = reports.last_operation_at
    if asked and since is not None and is_due(job, generation, reports):
        commonest = sorted(by_line.values(), key=len, reverse=True)[:SAMPLE_SIZE]
        stacks: list[tuple[tuple[int, ...], Location]] = [
            (tuple(ranks), reports.location(ranks[0])) for ranks in commonest
        ]
        failure = generation.first_failure
        announcements.announce(
            job, Diagnosis(Verdict.QUIET, since, stacks=tuple(stacks), failure=failure)
        )
