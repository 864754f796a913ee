"""Says what a run ended of, in the last entry that it puts on the timeline.

By the end, every rank of a failed job has raised or died, so the cause is whatever came first: a
hang, an exception or a loss. A rank that this leader has never heard from may have finished well.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from meshkeeper_proto.protocol.messages import Claim, Crash
from meshkeeper_proto.v1 import nodes_pb2

from ..events import Event, EventKind
from ..facts.diagnosis import (
    EXIT,
    Cause,
    Culprit,
    Diagnosis,
    Ending,
    Location,
    PostMortem,
    RankFailure,
    Verdict,
)
from ..facts.job_status import SAMPLE_SIZE
from ..facts.lifecycle import Presence
from ..state import Generation, Job, Worker
from ..status import timeline
from ..wording import verdicts
from . import announcements, failures

_AT_ONCE_SECONDS = 1.0
"""The order of two ranks' ends that are closer than this says nothing about their cause."""


def note_end(job: Job, generation: Generation) -> None:
    failures.confirm_for_lost_ranks(job, generation)
    lost = [seat for seat in generation.seats if seat.presence is Presence.LOST]
    is_unseen = not all(seat.has_said_hello for seat in lost)
    if not generation.crashed:
        lost = [seat for seat in lost if seat.has_said_hello]
    troubled = sorted({*(seat.claim.rank for seat in lost), *generation.crashed})
    hang = announcements.current_hang(job)
    kind, post_mortem = EventKind.ENDED, None
    if troubled or (hang and hang.wait_is_over and hang.last_wait != EXIT):
        post_mortem = _first_trouble(job, generation, lost)
    elif is_unseen:
        post_mortem = _unseen(job)
    elif all(s.claim.watch_only and s.watched and not s.exiting for s in generation.seats):
        job.diagnosis = None  # Its processes go on, and join again with a client or another group.
        return
    elif generation.finished or not generation.elastic:
        # Only the vote at the end of an attempt finishes an elastic job, and not a clean exit.
        kind = EventKind.FINISHED
        if hang and hang.last_wait == EXIT:
            post_mortem = PostMortem(Ending.HANG, hang)
        elif hang:  # Its last operation went through, and no rank stayed to say so.
            announcements.withdraw(job, resumed=True)
    if post_mortem and kind is EventKind.ENDED and not troubled:
        found = post_mortem.diagnosis
        troubled = [
            *(found.numbering.own(found.culprit_ranks) or found.numbering.own(found.blocked))
        ]
    _note(job, kind, tuple(troubled), post_mortem)


def note_empty_lobbies(job: Job, hang: Diagnosis) -> None:
    """The last worker has left a job that had no generation, and was stalled."""
    kind = EventKind.FINISHED if hang.last_wait == EXIT else EventKind.ENDED
    _note(job, kind, hang.culprit_ranks, PostMortem(Ending.HANG, hang.original or hang))


def of_launch(job: Job, cause: nodes_pb2.Cause) -> PostMortem | None:
    """Of a launch that gives up. Its workers are gone, and its nodes have said why."""
    if (hang := job.nodes.notes.hang) and cause.kind == "hang":
        return PostMortem(Ending.HANG, hang)
    if not cause.HasField("rank"):
        return None
    worker = Claim(job.name, cause.rank, cause.rank + 1, cause.host, cause.pid)
    found, reported = Diagnosis(Verdict.UNKNOWN, job.now), job.nodes.notes.failure
    if not cause.exception:
        culprits = (Culprit(cause.rank, Cause.LOST, worker),)
        return PostMortem(
            Ending.LOSS, replace(found, culprit_ranks=(cause.rank,), culprits=culprits)
        )
    if reported is None or reported.worker.rank != cause.rank:  # Only the report has a stack.
        reported = RankFailure(cause.at, worker, Crash(cause.exception, (), cause.site))
    return PostMortem(Ending.EXCEPTION, _blaming(found, reported))


def _note(job: Job, kind: EventKind, ranks: tuple[int, ...], found: PostMortem | None) -> None:
    job.diagnosis = None
    # A launch of nodes says itself how it ends, and until then the end of its workers is a restart.
    if not job.has_live_launch:
        job.journal.add(Event(job.now, kind, job.generation_number, ranks, post_mortem=found))


def _first_trouble(job: Job, generation: Generation, lost: list[Worker]) -> PostMortem:
    failure, hang = generation.first_failure, announcements.current_hang(job)
    hang = hang and (hang.original or hang)
    if hang and not (failure and (hang.failure or hang.verdict is Verdict.LOST)):
        return PostMortem(Ending.HANG, replace(hang, failure=failure))
    notes = tuple(islice(verdicts.last_operations(generation.crashed.values()), SAMPLE_SIZE))
    victims = tuple(sorted(rank for rank, f in generation.crashed.items() if f.crash.secondary))
    found = Diagnosis(Verdict.UNKNOWN, job.now, blocked=victims, notes=notes)
    if failure:
        return PostMortem(Ending.EXCEPTION, _blaming(found, failure))
    if quiet := announcements.current(job, Verdict.QUIET):
        return PostMortem(Ending.HANG, quiet)
    error = min(generation.crashed.values(), key=lambda failure: failure.at, default=None)
    died = [seat for seat in lost if seat.claim.rank not in generation.crashed]
    times = [seat.changed_at for seat in died]
    if error and not (died and min(times) <= error.at + _AT_ONCE_SECONDS):
        return PostMortem(Ending.COMMUNICATION, replace(found, failure=error))
    if len(died) == len(generation.seats) > 1 and max(times) - min(times) < _AT_ONCE_SECONDS:
        return PostMortem(Ending.ALL_LOST, found)
    # Any rank that this leader never heard from may have been the first.
    heard = (seat.changed_at for seat in died if seat.has_said_hello)
    until = min(heard, default=job.now) + _AT_ONCE_SECONDS / 10
    first = [seat.claim for seat in died if not seat.has_said_hello or seat.changed_at <= until]
    culprits = tuple(Culprit(claim.rank, Cause.LOST, claim) for claim in first[:SAMPLE_SIZE])
    ranks = tuple(claim.rank for claim in first)
    return PostMortem(Ending.LOSS, replace(found, culprit_ranks=ranks, culprits=culprits))


def _blaming(diagnosis: Diagnosis, failure: RankFailure) -> Diagnosis:
    worker, location = failure.worker, Location(failure.crash.stack, failure.crash.user_frame)
    culprit = Culprit(worker.rank, Cause.RAISED, worker, location)
    return replace(diagnosis, culprit_ranks=(worker.rank,), culprits=(culprit,), failure=failure)


def _unseen(job: Job) -> PostMortem:
    """An earlier leader may have seen the run fail or hang, but not what came of that."""
    entry = timeline.open_trouble(job.record)
    notes = (f"when it was last seen, it {entry.text}",) if entry else ()
    return PostMortem(Ending.UNSEEN, Diagnosis(Verdict.UNKNOWN, job.now, notes=notes))
