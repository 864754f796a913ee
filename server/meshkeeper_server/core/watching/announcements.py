"""Sets a job's verdict, and puts its changes on the timeline."""

from __future__ import annotations

from ..events import Event, EventKind
from ..facts.diagnosis import Diagnosis, Verdict
from ..state import Job

_EVENTS = {
    Verdict.SLOW: EventKind.SLOW,
    Verdict.QUIET: EventKind.QUIET,
    Verdict.STALLED: EventKind.STALLED,
    Verdict.MISMATCH: EventKind.MISMATCH,
    Verdict.LOST: EventKind.BLOCKED_BY_LOSS,
}


def announce(job: Job, diagnosis: Diagnosis) -> None:
    before, job.diagnosis = job.diagnosis, diagnosis
    ranks = diagnosis.culprit_ranks
    is_news = (
        before is None
        or before.verdict is not diagnosis.verdict
        or (ranks != before.culprit_ranks and set(ranks).isdisjoint(before.culprit_ranks))
    )
    if is_news:
        _note(job, _EVENTS[diagnosis.verdict], diagnosis)


def withdraw(job: Job, resumed: bool) -> None:
    diagnosis, job.diagnosis = job.diagnosis, None
    if diagnosis and resumed:
        _note(job, EventKind.RESUMED, diagnosis)


def current(job: Job, verdict: Verdict) -> Diagnosis | None:
    return job.diagnosis if job.diagnosis and job.diagnosis.verdict is verdict else None


def current_hang(job: Job) -> Diagnosis | None:
    return job.diagnosis if job.diagnosis and job.diagnosis.verdict.is_hang else None


def _note(job: Job, kind: EventKind, diagnosis: Diagnosis) -> None:
    ranks = tuple(diagnosis.numbering.own(diagnosis.culprit_ranks))
    job.journal.add(Event(job.now, kind, job.generation_number, ranks, diagnosis=diagnosis))
