"""Follows one generation's waits: announces a hang, and decides when the job has resumed.

Reports can be dropped or out of date. So a hang is announced only after its witnesses have been
probed, and it is found again with their answers.

A wait also ends when it times out, and then the ranks that were in it raise, die or recover. They
are the hang's victims and no new culprits. So a verdict stands until ranks are seen to move again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from meshkeeper_proto.protocol.messages import Blame

from ..facts.diagnosis import (
    BUILD,
    EXIT,
    JOIN,
    LINK,
    RECOVERY,
    REQUEST,
    Cause,
    Culprit,
    Diagnosis,
    Numbering,
    Verdict,
)
from ..facts.job_status import SAMPLE_SIZE
from ..facts.lifecycle import Presence
from ..state import Generation, Job
from ..status.snapshot import join_notes
from ..wording import verdicts
from . import announcements, failures, hangs, known_waits
from .reports import Reports
from .steps import SEND_COST, TICK_BUDGET, Steps
from .wait_graph import Scene, Sighting

_REFRESHED_PER_ROUND = 64
_LARGE_JOB = 1024
_FEW = 16
_CALM_TICKS = 3
_FAILURE_DELAY = 1.0
"""How long the news of an exception may follow the end of the wait that raised it."""
_LONGEST_PAUSE = 1.0

AddLinkRequests = Callable[[Job, Scene], tuple[Scene, Numbering]]


def sleep(job: Job, seconds: float) -> Steps[None]:
    until = job.now + seconds
    while job.now < until:
        yield TICK_BUDGET


class HangWatch:
    def __init__(
        self, job: Job, generation: Generation, reports: Reports, add_links: AddLinkRequests
    ) -> None:
        self._job, self._generation, self._reports = job, generation, reports
        self._add_links = add_links
        self._stall_after = job.timing.stall_after
        self._told: set[int] = set()
        self._confirmed_at = job.now
        """When the current hang was last found."""
        self._errors_then = 0
        self._started_then: dict[int, int] = {}
        """For a few of its blocked ranks: how many collectives each had started."""
        self._wait_ended_at: float | None = None

    def has_long_wait(self) -> bool:
        """Whether a worker has reported one."""
        now = self._job.now
        return now - min(self._reports.stuck.values(), default=now) >= self._stall_after / 2

    def follow(self) -> Steps[None]:
        """Goes on for as long as the job hangs, or has a wait that may become a hang."""
        job, generation, reports = self._job, self._generation, self._reports
        if len(generation.seats) > _LARGE_JOB and reports.stuck:
            yield from self._await_reports()
        asked: set[int] = set()  # The witnesses that were probed since the last verdict.
        doubt_again_at = job.now
        while True:
            # After a change of leader, a rank that hasn't reconnected yet is not missing.
            while generation.disconnected and job.now < generation.patient_until:
                yield TICK_BUDGET
            began = job.now
            scene, numbering = self._add_links(job, (yield from reports.scene()))
            if not (scene.known_waits or self.has_long_wait() or announcements.current_hang(job)):
                return
            finding = yield from hangs.find(scene, job.timing)
            hang, took = finding.hang, job.now - began
            witnesses = set(filter(numbering.is_own, hang.witnesses)) if hang else set()
            if hang is None or self._blames_only_victims(hang):
                asked.clear()
                yield from self._look_for_movement()
                if not finding.due:
                    yield from sleep(job, took + self._pause())
            elif witnesses <= asked and None not in hang.culprits.values():
                yield from self._announce(hang, numbering)
                asked.clear()
                yield from sleep(job, took + min(self._stall_after / 5, _LONGEST_PAUSE))
            asked |= witnesses
            stale = reports.oldest(_REFRESHED_PER_ROUND) if hang else []
            doubted: Sequence[int] = ()
            if finding.doubted and job.now >= doubt_again_at:
                doubted, doubt_again_at = finding.doubted, job.now + self._stall_after
            yield from reports.ask(
                [*witnesses, *finding.due, *doubted, *stale], with_stack=witnesses
            )

    def _pause(self) -> float:
        hang = announcements.current_hang(self._job)
        if self._reports.stuck or (hang and not hang.wait_is_over):
            return self._stall_after / 20
        return known_waits.seconds_between_looks(len(self._generation.seats))

    def _await_reports(self) -> Steps[None]:
        """A large job's ranks take a while to report a hang, and would be probed for nothing."""
        at_the_latest = self._job.now + hangs.PATIENCE * self._stall_after
        while self._job.now < at_the_latest:
            before = len(self._reports.stuck)
            for _ in range(_CALM_TICKS):
                yield TICK_BUDGET
            if len(self._reports.stuck) <= before + _FEW:
                return

    # ---- Announcing a hang

    def _announce(self, hang: hangs.Hang, numbering: Numbering) -> Steps[None]:
        job, generation = self._job, self._generation
        if generation.handling:
            others = hang.blocked if hang.verdict is Verdict.MISMATCH else ()
            failures.confirm(job, generation, [*hang.culprits, *others])
        failure = generation.first_failure
        if failure and failure.worker.rank in hang.culprits:
            rank = failure.worker.rank
            hang = replace(hang, culprits={rank: hang.culprits[rank]})
        culprits = (
            self._culprit(hang, rank, cause, numbering)
            for rank, cause in islice(hang.culprits.items(), SAMPLE_SIZE)
            if cause
        )
        diagnosis = hang.diagnosis(culprits, numbering)
        diagnosis = self._continued(replace(diagnosis, failure=failure, notes=join_notes(job)))
        announcements.announce(job, diagnosis)
        blocked = numbering.own(hang.blocked)
        self._confirmed_at, self._wait_ended_at = job.now, None
        self._errors_then = job.history.error_counts.total()
        seen = ((rank, self._reports.sighting(rank)) for rank in blocked[:SAMPLE_SIZE])
        self._started_then = {rank: _started(sighting) for rank, sighting in seen if sighting}
        if untold := [rank for rank in blocked if rank not in self._told]:
            say = verdicts.in_full if len(blocked) <= _LARGE_JOB else verdicts.headline
            blame = Blame(generation.roster.id, say(job.name, diagnosis, job.now))
            for rank in untold:
                self._told.add(rank)
                if (seat := generation.seats[rank]).watched and not seat.stage.is_parked:
                    job.send(seat, blame)
                yield SEND_COST

    def _culprit(self, hang: hangs.Hang, rank: int, cause: Cause, numbering: Numbering) -> Culprit:
        if not numbering.is_own(rank):
            return Culprit(rank, cause, operation=hang.operations.get(rank))
        seat = self._generation.seats[rank]
        if seat.exiting and cause in (Cause.IDLE, Cause.SILENT):
            cause = Cause.EXITING
        location = self._reports.location(rank)
        return Culprit(rank, cause, seat.claim, location, hang.operations.get(rank))

    def _continued(self, diagnosis: Diagnosis) -> Diagnosis:
        """Carry over what is known of the hang so far, if this is the same one."""
        before, generation = announcements.current_hang(self._job), self._generation
        if before is None:
            return diagnosis
        original = before.original or before
        if {*original.culprit_ranks, *original.blocked}.isdisjoint(diagnosis.culprit_ranks):
            return diagnosis
        # A culprit that has stopped answering is still where it was.
        known = {culprit.rank: culprit.location for culprit in before.culprits}
        culprits = tuple(
            replace(c, location=known[c.rank]) if c.rank in known and not c.location.stack else c
            for c in diagnosis.culprits
        )
        is_breaking_up = (
            before.original
            or before.wait_is_over
            or len(diagnosis.blocked) < len(before.blocked)
            or (generation.crashed or generation.gone or generation.disconnected)
        )
        return replace(
            diagnosis,
            since=min(before.since, diagnosis.since),
            culprits=culprits,
            timed_out=self._has_timed_out(before),
            original=original if is_breaking_up else None,
        )

    def _has_timed_out(self, hang: Diagnosis) -> bool:
        """Whether a rank that was blocked in an operation has since raised, or gone to recover."""
        original, generation = hang.original or hang, self._generation
        if hang.timed_out or original.verdict is Verdict.LOST:
            return hang.timed_out
        failures_now = {**generation.handling, **generation.crashed}
        failed = {rank for rank, failure in failures_now.items() if failure.crash.secondary}
        if original.last_wait not in (JOIN, RECOVERY):
            failed.update(rank for rank, seat in generation.gone.items() if seat.stage.is_parked)
        return not failed.isdisjoint(original.blocked)

    # ---- Its end

    def _blames_only_victims(self, hang: hangs.Hang) -> bool:
        before = announcements.current_hang(self._job)
        if before is None or not hang.culprits:
            return False
        original = before.original or before
        return (
            hang.culprits.keys() <= {*original.blocked}
            and {*original.culprit_ranks}.isdisjoint(hang.blocked)
            and not self._culprits_have_moved(before)
        )

    def _look_for_movement(self) -> Steps[None]:
        """The waits of the announced hang are gone. Withdraw it if the job has really moved on."""
        job = self._job
        if (hang := announcements.current_hang(job)) is None:
            return
        if self._wait_ended_at is None:
            self._wait_ended_at = job.now
        culprits = hang.numbering.own([culprit.rank for culprit in hang.culprits])
        blocked = hang.numbering.own(hang.blocked)[:SAMPLE_SIZE]
        may_have_ended_well = not hang.wait_is_over or hang.last_wait in (EXIT, REQUEST, BUILD)
        if hang.last_wait in (REQUEST, BUILD, LINK):
            had_no_error = job.history.error_counts.total() == self._errors_then
            ended_well = had_no_error or self._is_built(hang.chain[-1].group.name)
        else:
            yield from self._reports.ask(culprits, with_stack=())
            ended_well = self._culprits_have_moved(hang)
        if ended_well and may_have_ended_well and not any(map(self._has_failed, blocked)):
            self._withdraw(resumed=True)
        elif blocked and not any(seat.watched for seat in self._generation.seats):
            self._withdraw(resumed=False)  # Nothing more will be heard of it.
        elif job.now >= self._wait_ended_at + _FAILURE_DELAY:
            went_on_after = self._wait_ended_at + self._stall_after
            yield from self._reports.ask(blocked, with_stack=())
            if any(self._has_gone_on(rank, went_on_after) for rank in blocked):
                self._withdraw(resumed=True)
            else:
                timed_out = self._has_timed_out(hang)
                job.diagnosis = replace(hang, wait_is_over=True, timed_out=timed_out)

    def _is_built(self, tag: str) -> bool:
        groups = self._generation.groups.values()
        return any(group.tag == tag and group.live == len(group.members) for group in groups)

    def _culprits_have_moved(self, hang: Diagnosis) -> bool:
        """False if they were blocked themselves, since then a timeout moves them too."""

        def has_moved(rank: int) -> bool:
            if self._has_failed(rank) or rank in hang.blocked:
                return False
            if self._generation.seats[rank].presence is Presence.LEFT:
                return hang.last_wait != EXIT and not any(c.cause is Cause.LEFT for c in named)
            seen = self._reports.sighting(rank)
            return seen is not None and seen.moved_at > self._confirmed_at - self._stall_after / 2

        named = [culprit for culprit in hang.culprits if hang.numbering.is_own(culprit.rank)]
        return bool(named) and all(has_moved(culprit.rank) for culprit in named)

    def _has_gone_on(self, rank: int, after: float) -> bool:
        """A rank that has failed may still start an operation or two, as in a `finally`."""
        if (seen := self._reports.sighting(rank)) is None:
            return False
        has_started_more = _started(seen) > self._started_then.get(rank, _started(seen))
        return seen.moved_at > after or (has_started_more and not self._has_failed(rank))

    def _has_failed(self, rank: int) -> bool:
        generation = self._generation
        seat = generation.seats[rank]
        is_away = seat.presence in (Presence.DISCONNECTED, Presence.LOST) or seat.stage.is_parked
        return is_away or rank in generation.crashed or rank in generation.handling

    def _withdraw(self, resumed: bool) -> None:
        announcements.withdraw(self._job, resumed)
        self._told, self._wait_ended_at = set(), None
        self._reports.restart_paces()


def _started(seen: Sighting) -> int:
    return sum(position.started for position in seen.positions.values())
