"""Watches one generation: at each tick, it goes on with the searches that its reports call for."""

from __future__ import annotations

from ..facts.diagnosis import Cause, Culprit, Diagnosis, Verdict
from ..facts.job_status import SAMPLE_SIZE
from ..state import Generation, Job
from . import announcements, failures, known_waits, paces, quiet
from .hang_watch import AddLinkRequests, HangWatch, sleep
from .reports import Reports
from .steps import Steps, run_for_a_tick

_COMPARISON_PAUSE_PER_RANK = 250e-6
"""A large job's workers send their pace no more often than this."""


class JobWatch:
    def __init__(self, job: Job, generation: Generation, add_links: AddLinkRequests) -> None:
        self.job, self.generation = job, generation
        self.reports = Reports(job, generation)
        self._hangs = HangWatch(job, generation, self.reports, add_links)
        self._next_comparison = self._next_look = self._next_quiet_review = job.now
        self._searching: Steps[None] | None = None
        """The search for a hang, or the review of a quiet job. Only one can probe at a time."""
        self._had_stuck_ranks = False
        self._comparing: Steps[None] | None = None

    def close(self) -> None:
        """Its unfinished work refers to it, and would keep the generation in memory."""
        self._searching = self._comparing = None

    def has_work(self, now: float, asks_for_links: bool) -> bool:
        if self._searching or self._comparing or self.reports.stuck:
            return True
        generation, has_reports = self.generation, self.reports.last_operation_at is not None
        may_wait = asks_for_links or generation.handling or known_waits.may_have_any(generation)
        return now >= self._next_look and bool(may_wait or has_reports or self.job.diagnosis)

    def on_tick(self) -> None:
        job, reports = self.job, self.reports
        failures.confirm_for_lost_ranks(job, self.generation)
        if self._had_stuck_ranks and not reports.stuck:
            self._searching, self._next_look = None, job.now  # What it has seen is out of date.
        self._had_stuck_ranks = bool(reports.stuck)
        self._end_quiet()
        if not self._searching and (job.now >= self._next_look or self._hangs.has_long_wait()):
            self._searching = self._search()
        if self._searching and not run_for_a_tick(self._searching):
            pause = known_waits.seconds_between_looks(len(self.generation.seats))
            self._searching, self._next_look = None, job.now + pause
            if not self._comparing:  # That may be waiting for a slow rank's stack.
                reports.keep_only_the_stuck()
        if not self._comparing and job.now >= self._next_comparison:
            self._comparing = self._compare_paces()
        if self._comparing and not run_for_a_tick(self._comparing):
            self._comparing = None
        reports.end_tick()

    def _search(self) -> Steps[None]:
        job = self.job
        yield from self._hangs.follow()
        if job.now >= self._next_quiet_review and quiet.is_due(job, self.generation, self.reports):
            yield from quiet.review(job, self.generation, self.reports)
            if announcements.current(job, Verdict.QUIET):  # Its stacks are renewed now and then.
                self._next_quiet_review = job.now + job.timing.quiet_after

    def _end_quiet(self) -> None:
        job, last = self.job, self.reports.last_operation_at
        verdict = announcements.current(job, Verdict.QUIET)
        if verdict and last is not None and last > verdict.since + job.timing.quiet_after / 2:
            announcements.withdraw(job, resumed=not self.generation.crashed)
            self.reports.restart_paces()
            self._next_quiet_review = job.now

    def _compare_paces(self) -> Steps[None]:
        job, generation, reports = self.job, self.generation, self.reports
        window = job.timing.slow_after
        pause = max(window / 10, len(generation.seats) * _COMPARISON_PAUSE_PER_RANK)
        self._next_comparison = job.now + pause
        before = job.diagnosis
        if before and before.verdict is not Verdict.SLOW:
            return
        records, cause = dict(reports.paces), Cause.SLOW
        kinds = yield from paces.shares_by_kind(records, job.now, window)
        named = before.culprits if before and before.culprits[0].cause is cause else ()
        slow_before = {*before.culprit_ranks} if before and named else ()
        slow = yield from paces.find_slow(records, kinds, slow_before)
        if not slow:
            cause = Cause.STRAGGLER
            slow = yield from paces.find_stragglers(records, kinds, window, before is not None)
        first = sorted(slow)[:SAMPLE_SIZE]
        known = {c.rank: c.location for c in named if c.location.stack}
        # A slow rank is still training, so it is asked for its stack only when it is first named.
        if unseen := [rank for rank in first if rank not in known and cause is Cause.SLOW]:
            for rank in unseen:
                reports.probe(rank, stack=True)
            yield from sleep(job, min(window / 10, 0.5))
        if job.diagnosis is not before:
            return
        if slow:
            locations = (known.get(rank) or reports.location(rank) for rank in first)
            culprits = tuple(
                Culprit(rank, cause, generation.seats[rank].claim, location, slowdown=slow[rank])
                for rank, location in zip(first, locations, strict=True)
            )
            since = before.since if before else job.now - window
            diagnosis = Diagnosis(Verdict.SLOW, since, tuple(sorted(slow)), culprits)
            announcements.announce(job, diagnosis)
        elif before:
            is_moving = any(record.paces[-1].operations for record in records.values())
            announcements.withdraw(job, resumed=is_moving and not generation.gone)
