"""Watches one generation: looks at its reports when they call for it, and announces verdicts.

Reports can be dropped or out of date. So a hang is announced only after its witnesses have been
probed, and it is found again with their answers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from meshkeeper_proto.protocol.messages import Blame

from ..events import Event, EventKind
from ..facts.diagnosis import Cause, Culprit, Diagnosis, Verdict
from ..facts.job_status import SAMPLE_SIZE
from ..state import Generation, Job
from ..steps import SEND_COST, TICK_BUDGET, Steps, run_for_a_tick, those
from ..wording import verdicts
from . import hangs, paces
from .reports import Reports

_REFRESHED_PER_ROUND = 64
_CROWD = 1024
_FEW = 16
_QUIET_TICKS = 3
_COMPARISON_PAUSE_PER_RANK = 250e-6
"""A large job's workers send their pace no more often than this."""
_EVENTS = {
    Verdict.SLOW: EventKind.SLOW,
    Verdict.STALLED: EventKind.STALLED,
    Verdict.MISMATCH: EventKind.MISMATCH,
    Verdict.LOST: EventKind.BLOCKED_BY_LOSS,
}


class JobWatch:
    def __init__(self, job: Job, generation: Generation) -> None:
        self.generation = generation
        self.reports = Reports(job, generation)
        self._job = job
        self._stall_after, self._slow_after = job.timing.stall_after, job.timing.slow_after
        self._told: set[int] = set()
        self._next_comparison = job.now
        self._following: Steps[None] | None = None
        self._comparing: Steps[None] | None = None

    def close(self) -> None:
        """Its unfinished work refers to it, and would keep the generation in memory."""
        self._following = self._comparing = None

    def has_work(self, now: float) -> bool:
        is_busy = self._following or self._comparing or self.reports.stuck
        return bool(is_busy) or now >= self._next_comparison

    def on_tick(self) -> None:
        if not self._following and self._has_long_wait():
            self._following = self._follow_waits()
        if self._following and not (self.reports.stuck and run_for_a_tick(self._following)):
            self._following = None
            self._end_hang()
            self.reports.keep_only_the_stuck()
        if not self._comparing and self._job.now >= self._next_comparison:
            self._comparing = self._compare_paces()
        if self._comparing and not run_for_a_tick(self._comparing):
            self._comparing = None
        self.reports.end_tick()

    def _has_long_wait(self) -> bool:
        now = self._job.now
        return now - min(self.reports.stuck.values(), default=now) >= self._stall_after / 2

    def _sleep(self, seconds: float) -> Steps[None]:
        until = self._job.now + seconds
        while self._job.now < until:
            yield TICK_BUDGET

    # ---- Hangs

    def _follow_waits(self) -> Steps[None]:
        job, generation, reports = self._job, self.generation, self.reports
        if len(generation.seats) > _CROWD:
            yield from self._await_reports()
        asked: set[int] = set()  # The witnesses that were probed since the last verdict.
        doubt_again_at = job.now
        while self._has_long_wait():
            # After a change of leader, a rank that hasn't reconnected yet is not missing.
            while generation.disconnected and job.now < generation.patient_until:
                yield TICK_BUDGET
            began = job.now
            finding = yield from hangs.find((yield from reports.scene()), self._stall_after)
            hang, took = finding.hang, job.now - began
            yield len(hang.culprits) // 8 if hang else 0  # The last one has just been freed.
            if hang is None:
                self._end_hang()
                asked.clear()
                if not finding.due:
                    yield from self._sleep(took + self._stall_after / 20)
            elif hang.witnesses <= asked and None not in hang.culprits.values():
                yield from self._announce_hang(hang)
                asked.clear()
                yield from self._sleep(took + self._stall_after / 5)
            witnesses = hang.witnesses if hang else frozenset()
            asked |= witnesses
            stale = reports.oldest(_REFRESHED_PER_ROUND) if hang else []
            doubted: Sequence[int] = ()
            if finding.doubted and job.now >= doubt_again_at:
                doubted, doubt_again_at = finding.doubted, job.now + self._stall_after
            yield from reports.ask(
                [*witnesses, *finding.due, *doubted, *stale], with_stack=witnesses
            )

    def _await_reports(self) -> Steps[None]:
        """A large job's ranks take a while to report a hang, and would be probed for nothing."""
        at_the_latest = self._job.now + hangs.PATIENCE * self._stall_after
        while self._job.now < at_the_latest:
            before = len(self.reports.stuck)
            for _ in range(_QUIET_TICKS):
                yield TICK_BUDGET
            if len(self.reports.stuck) <= before + _FEW:
                return

    def _announce_hang(self, hang: hangs.Hang) -> Steps[None]:
        job, seats = self._job, self.generation.seats
        culprits = tuple(
            Culprit(seats[rank].claim, cause, self.reports.stack(rank), hang.operations.get(rank))
            for rank, cause in islice(hang.culprits.items(), SAMPLE_SIZE)
            if cause
        )
        diagnosis = Diagnosis(
            hang.verdict,
            hang.since,
            tuple(hang.culprits),
            culprits,
            hang.blocked,
            hang.chain,
            hang.bystanders,
        )
        self.reports.has_moved = False
        self._announce(diagnosis)
        yield len(hang.culprits) // 8
        if untold := (yield from those(hang.blocked, lambda rank: rank not in self._told)):
            say = verdicts.in_full if len(hang.blocked) <= _CROWD else verdicts.headline
            blame = Blame(self.generation.roster.id, say(job.name, diagnosis, job.now))
            for rank in untold:
                self._told.add(rank)
                job.send(seats[rank], blame)
                yield SEND_COST

    def _end_hang(self) -> None:
        diagnosis = self.generation.diagnosis
        if diagnosis and diagnosis.verdict.is_hang:
            # A wait also ends when its ranks die or raise, and that is no resumption.
            self._withdraw(
                diagnosis, resumed=self.reports.has_moved and not self.generation.crashed
            )
            self._told = set()
            self.reports.restart_paces()

    # ---- Slow ranks

    def _compare_paces(self) -> Steps[None]:
        job, generation, reports, window = (
            self._job,
            self.generation,
            self.reports,
            self._slow_after,
        )
        pause = max(window / 10, len(generation.seats) * _COMPARISON_PAUSE_PER_RANK)
        self._next_comparison = job.now + pause
        before = generation.diagnosis
        if before and before.verdict.is_hang:
            return
        slow_before = set(before.culprit_ranks if before else ())
        slow = yield from paces.find_slow(dict(reports.paces), job.now, window, slow_before)
        ranks = sorted(slow)
        first = ranks[:SAMPLE_SIZE]
        # A slow rank is still training, so it is rarely asked for its stack.
        if unseen := [rank for rank in first if not reports.stack(rank, job.now - window)]:
            for rank in unseen:
                reports.probe(rank, stack=True)
            yield from self._sleep(min(window / 10, 0.5))
        if generation.diagnosis is not before:
            return
        if slow:
            culprits = tuple(
                Culprit(generation.seats[r].claim, Cause.SLOW, reports.stack(r), slowdown=slow[r])
                for r in first
            )
            since = before.since if before else job.now - window
            self._announce(Diagnosis(Verdict.SLOW, since, tuple(ranks), culprits))
        elif before:
            self._withdraw(before, resumed=not generation.gone)

    # ---- Verdicts

    def _announce(self, diagnosis: Diagnosis) -> None:
        before, self.generation.diagnosis = self.generation.diagnosis, diagnosis
        ranks = diagnosis.culprit_ranks
        is_news = (
            before is None
            or before.verdict is not diagnosis.verdict
            or (ranks != before.culprit_ranks and set(ranks).isdisjoint(before.culprit_ranks))
        )
        if is_news:
            self._note(_EVENTS[diagnosis.verdict], diagnosis)

    def _withdraw(self, diagnosis: Diagnosis, resumed: bool) -> None:
        self.generation.diagnosis = None
        if resumed:
            self._note(EventKind.RESUMED, diagnosis)

    def _note(self, kind: EventKind, diagnosis: Diagnosis) -> None:
        job, ranks = self._job, diagnosis.culprit_ranks
        job.journal.add(Event(job.now, kind, job.generation_number, ranks, diagnosis=diagnosis))
