"""Keeps one job's account. After each batch of the job's events, it looks at what the job does."""

from __future__ import annotations

from dataclasses import replace

from meshkeeper_proto.v1 import nodes_pb2
from meshkeeper_proto.v1 import stored_pb2 as stored
from meshkeeper_proto.v1.goodput_pb2 import LostTime, Occupation

from ..durable import PutAccount
from ..events import Event, EventKind
from ..facts.diagnosis import Diagnosis, Verdict
from ..facts.lifecycle import Presence
from ..nodes import admission, causes, launches, round_workers
from ..state import Generation, Job
from ..status import timeline
from ..watching.reports import Reports
from . import origins
from .account import (
    REDONE,
    RESTARTING,
    SLOW,
    STALLED,
    STARTING,
    UNKNOWN,
    USEFUL,
    WAITING,
    Account,
)
from .origins import TroubleOrigin
from .slowness import Slowness, earliest_measurable

LONGEST_RESTART = 3600.0
"""A failed job that has no workers for longer than this was idle, and not restarting."""

_BEGINNINGS = (EventKind.FORMED, EventKind.RECOVERED, EventKind.RESIZED)
_JUDGEMENTS = (EventKind.RESTARTED, EventKind.REPLACED, EventKind.SEATED, EventKind.ENDED)
_SHARE_WORTH_STORING = 0.01


class Bookkeeper:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._account = Account(job.record.account)
        self._data = self._account.data
        self._is_changed = self._is_unstored = False
        self._generation: Generation | None = None
        self._generation_since = job.now
        """When it formed, or when this leader took it over."""
        self._is_taken_over = False
        self._hang: Diagnosis | None = None
        """The one that the job is in, or that it failed in, as it began."""
        self._slowness: Slowness | None = None
        self._left_in_order: set[int] | None = None
        """The ranks that said goodbye to the last generation. None if this round had none."""
        self._faulted_in: dict[str, int] = {}
        """By host: the last generation that it has made fail. However it did, that is one fault."""

    def update(self, reports: Reports | None) -> None:
        job, events = self.job, self.job.effects.events
        if job.generation is not self._generation:
            kinds = {event.kind for event in events}
            if self._generation and self._data.is_open:
                self._end_generation(self._generation, kinds)
            self._begin_generation(is_new=not kinds.isdisjoint(_BEGINNINGS))
        if events:
            job.effects.events = [self._take(event) for event in events]
        self._follow_hang()
        self._follow_occupation(reports)
        self._store()

    def note_restored(self, saved_at: float) -> None:
        """The job goes on from the state that it had then."""
        data, account, now = self._data, self._account, self.job.now
        if not data.HasField("latest_maybe_redone") or saved_at > data.failed_at:
            return
        account.book(now)
        account.blame(self._last_blamed)
        account.move(saved_at, data.failed_at, [USEFUL], self._after_failure(REDONE))
        account.move(data.failed_at, now, [USEFUL], self._after_failure(RESTARTING))
        if not data.is_restarting:
            account.end_trouble()
        data.maybe_redone_seconds -= data.latest_maybe_redone
        data.ClearField("latest_maybe_redone")
        data.useful_before, self._is_changed = account.useful_seconds, True

    def note_unseen(self, since: float) -> None:
        """The coordinator has stood still since then."""
        if self._data.is_open and self._data.occupation.cause in (USEFUL, SLOW):
            self._account.book(self.job.now)
            self._account.move(since, self.job.now, [USEFUL], Occupation(cause=UNKNOWN))
            self._is_changed = True

    # ---- Generations

    def _begin_generation(self, is_new: bool) -> None:
        job, data = self.job, self._data
        self._generation, self._generation_since = job.generation, job.now
        self._is_taken_over = not is_new
        if job.generation is None:
            return
        if self._hang and not data.is_restarting:  # Its last rank has come after all.
            self._note_wait(self._hang)
        self._hang = self._left_in_order = None
        if is_new and data.is_restarting:
            self._account.book(job.now)  # A further failure may have another origin.
            self._doubt_the_last_run()
        elif not (is_new or data.is_open):  # Its workers were only out of reach.
            data.is_restarting = False
            data.occupation.CopyFrom(Occupation(cause=UNKNOWN))

    def _end_generation(self, ended: Generation, kinds: set[EventKind]) -> None:
        job, data = self.job, self._data
        launch = job.record.launch if job.nodes.by_id else None
        gone = ended.gone.items()
        self._left_in_order = {rank for rank, seat in gone if seat.presence is Presence.LEFT}
        have_all_left = len(self._left_in_order) == len(ended.seats) and not ended.crashed
        if EventKind.FINISHED in kinds:
            self._finish()
            return
        if have_all_left and not self._hang and EventKind.ENDED not in kinds:
            self._close(job.now)  # A launch says only later whether it has finished.
            return
        if not any(seat.has_said_hello for seat in ended.seats):
            self._close(self._generation_since)
            self._fail(self._generation_since, TroubleOrigin())
            data.occupation.CopyFrom(Occupation(cause=UNKNOWN))
            return
        origin = origins.of_generation(ended, self._hang)
        if not (launch or job.generation or job.lobbies):  # Its workers' grace is no part of it.
            last_exit = max(seat.changed_at for seat in ended.seats)
            self._fail(origins.failed_at(ended, last_exit), origin, noticed_at=last_exit)
            self._close(last_exit)
        else:
            self._fail(origins.failed_at(ended, job.now), origin)
        # A launch knows better how workers died, and says so in its decisions.
        cause = launch.cause.kind if launch else ""
        if not launch or cause == causes.HANG or (origin.fault == origins.HANG and not cause):
            self._add_faults(origin, ended.roster.number)

    def _fail(self, at: float, origin: TroubleOrigin, noticed_at: float | None = None) -> None:
        """Training has stopped. As more becomes known, this is called again with its origin."""
        data = self._data
        if data.occupation.cause not in (USEFUL, SLOW, STARTING):  # A stall lasts until its end.
            at = self.job.now if noticed_at is None else noticed_at
        if not data.is_restarting:
            data.failed_at = max(at, data.booked_until)
            data.is_restarting, data.failed_host, data.failed_site = True, "", ""
        if origin.host or origin.site:
            data.failed_host, data.failed_site = origin.host, origin.site
        if data.occupation.cause in (RESTARTING, WAITING):
            data.occupation.host, data.occupation.site = data.failed_host, data.failed_site
        else:
            self._switch(self._after_failure(RESTARTING), at)
        self._is_changed = True

    def _finish(self) -> None:
        data = self._data
        self._close(self.job.now)
        data.ClearField("occupation")
        data.ClearField("latest_maybe_redone")
        data.is_restarting, data.useful_before = False, self._account.useful_seconds
        self._account.end_trouble()
        self._hang, self._is_changed = None, True

    def _doubt_the_last_run(self) -> None:
        """Any of it may be done again, unless the checkpoint that is loaded becomes known."""
        data = self._data
        doubted = max(self._account.useful_seconds - data.useful_before, 0.0)
        data.useful_before += doubted
        data.maybe_redone_seconds += doubted
        data.latest_maybe_redone = doubted or data.latest_maybe_redone
        self._is_changed = True

    def _after_failure(self, cause: str) -> Occupation:
        return Occupation(cause=cause, host=self._data.failed_host, site=self._data.failed_site)

    @property
    def _last_blamed(self) -> list[str]:
        """Work that is redone is counted after its trouble has ended."""
        data = self._data
        faulty = (record for record in data.hosts if record.host == data.failed_host)
        return [*data.blamed] or [r.host for r in faulty if r.latest[-1].at >= data.failed_at]

    # ---- Events

    def _take(self, event: Event) -> Event:
        """Returns the event with its host, site and duration."""
        data, duration = self._data, None
        if event.kind is EventKind.RESUMED and event.diagnosis:
            self._note_wait(event.diagnosis)
        elif event.kind is EventKind.RESTORED and event.saved_at is not None:
            self.note_restored(event.saved_at)
        elif event.kind is EventKind.SLOW and event.diagnosis and data.occupation.cause == SLOW:
            self._begin_slowness(event.diagnosis, self.job.now)  # Other ranks are slow now.
        elif event.decision and event.kind is EventKind.FINISHED:
            self._finish()
        elif event.decision and event.kind in _JUDGEMENTS and event.decision.cause.kind:
            self._take_judgement(event.decision.cause, event.kind)
        origin = origins.of_event(event)
        if found := event.diagnosis or (event.post_mortem and self._hang):
            duration = event.at - found.since
        elif event.kind in _BEGINNINGS and data.is_restarting and not self._was_idle():
            origin = TroubleOrigin(data.failed_host, data.failed_site)
            duration = event.at - data.failed_at
        return replace(event, host=origin.host, site=origin.site, duration=duration)

    def _take_judgement(self, cause: nodes_pb2.Cause, kind: EventKind) -> None:
        origin = origins.of_cause(cause, self._left_in_order)
        # Under attempts(), the job may have recovered before the node reports the death.
        if self._data.is_restarting or self.job.generation is None:
            self._fail(self.job.now, origin)
        self._add_faults(origin, round_workers.generation_hit(self.job, cause))
        if kind is EventKind.RESTARTED:
            if not origin.fault and cause.kind not in (causes.HANG, causes.SLOW):
                self._account.end_trouble()
            self._faulted_in, self._left_in_order = {}, None

    def _add_faults(self, origin: TroubleOrigin, failed_generation: int | None = None) -> None:
        for host in origin.faulty_hosts:
            if failed_generation is None or self._faulted_in.get(host) != failed_generation:
                self._account.add_fault(host, origin.fault, self.job.now)
            if failed_generation is not None:
                self._faulted_in[host] = failed_generation
        if origin.faulty_hosts:
            self._account.blame(origin.faulty_hosts)
            self._is_changed = True

    # ---- Hangs and slowness

    def _follow_hang(self) -> None:
        diagnosis = self.job.diagnosis
        if diagnosis and diagnosis.verdict is not Verdict.SLOW:
            self._hang = diagnosis.original or diagnosis
        elif self.job.generation or not self.job.in_use:
            self._hang = None

    def _note_wait(self, diagnosis: Diagnosis) -> None:
        """A wait has ended by itself."""
        seconds, origin = self.job.now - diagnosis.since, origins.of_verdict(diagnosis)
        if diagnosis.verdict is not Verdict.SLOW and seconds > self._data.longest_wait.seconds:
            wait = LostTime(cause=STALLED, host=origin.host, site=origin.site, seconds=seconds)
            self._data.longest_wait.CopyFrom(wait)
            self._is_changed = True

    def _begin_slowness(self, diagnosis: Diagnosis, since: float) -> None:
        origin = origins.of_verdict(diagnosis)
        self._switch(Occupation(cause=SLOW, host=origin.host, site=origin.site), since)
        self._slowness = Slowness(self._data.booked_until)
        # A new leader gives its own verdict on a spell that has been counted already.
        earlier = timeline.open_slowness(self.job.record)
        if earlier and origin.host and earlier.host == origin.host:
            self._account.blame(origin.faulty_hosts)
        else:
            self._add_faults(origin)

    def _measure_slowness(self, diagnosis: Diagnosis, reports: Reports) -> None:
        job, occupation, slowness = self.job, self._data.occupation, self._slowness
        if slowness and job.now >= slowness.measured_until + job.timing.slow_after / 5:
            occupation.useful_share = slowness.measure(diagnosis, reports.paces)
        elif slowness and not occupation.useful_share:
            occupation.useful_share = 1 / max(culprit.slowdown for culprit in diagnosis.culprits)
        before = job.record.account.occupation.useful_share if job.record.account else 0.0
        self._is_changed |= abs(occupation.useful_share - before) > _SHARE_WORTH_STORING

    # ---- The occupation

    def _follow_occupation(self, reports: Reports | None) -> None:
        job, data, generation = self.job, self._data, self.job.generation
        launch = launches.live(job) if job.nodes.by_id else None
        has_failed = generation is not None and bool(generation.recovery or generation.crashed)
        is_parked = generation is not None and has_failed and _is_empty(generation)
        is_stopped = launch is not None and launch.stage != stored.LAUNCH_STAGE_RUNNING
        hang = self._hang if job.diagnosis else None
        if launch and is_stopped:
            self._open()
            if not data.is_restarting:
                self._fail(job.now, origins.of_cause(launch.cause, None))
            lacks_nodes = any(d.kind == EventKind.WAITING.value for d in launch.decisions[-1:])
            self._go_on_with(WAITING if lacks_nodes else RESTARTING)
        elif hang and not (is_parked or (has_failed and hang.verdict is Verdict.LOST)):
            self._stall(hang)
        elif generation and has_failed:
            self._open()
            if not data.is_restarting:
                origin = origins.of_generation(generation, hang)
                self._fail(origins.failed_at(generation, job.now), origin)
            awaits_workers = is_parked and generation.recovery and not generation.finished
            self._go_on_with(WAITING if awaits_workers and job.lobbies else RESTARTING)
        elif generation:
            self._follow_generation(generation, reports)
        elif job.lobbies or (launch and not self._has_run(launch)):
            # Under plain torchrun, the script need not be watched at all.
            is_seen = bool(job.lobbies) or not (launch and launch.terms.torchrun)
            self._go_on_with(self._starting() if is_seen else UNKNOWN)
        elif job.nodes.by_id and job.nodes.reviewed_at < job.now:
            return  # A look at every node has to wait for their next review.
        elif not launch and admission.gathering(job):
            self._go_on_with(WAITING)
        else:
            self._close(job.now)

    def _follow_generation(self, generation: Generation, reports: Reports | None) -> None:
        job, data, first = self.job, self._data, generation.seats[0]
        if not data.is_open and _is_empty(generation):
            return  # It is known only from the store so far.
        operated_at = reports.last_operation_at if reports else None
        if reports is None or operated_at is None or operated_at < self._generation_since:
            is_seen = first.watched and not self._is_taken_over
            self._go_on_with(self._starting() if is_seen else UNKNOWN)
            return
        is_still_slow = job.diagnosis is not None and data.occupation.cause == SLOW
        if not (data.is_open and (is_still_slow or data.occupation.cause == USEFUL)):
            self._resume_training(operated_at)
        if job.diagnosis:
            if data.occupation.cause != SLOW:
                self._begin_slowness(
                    job.diagnosis, earliest_measurable(job.diagnosis, reports.paces)
                )
            self._measure_slowness(job.diagnosis, reports)

    def _resume_training(self, operated_at: float) -> None:
        job, data, at = self.job, self._data, self.job.now
        self._open()
        if data.occupation.cause == UNKNOWN:  # The ranks have come straight back to a new leader.
            at = max(self._generation_since, at - job.timing.takeover_grace)
        elif data.occupation.cause in (STARTING, RESTARTING):
            at = operated_at
        self._switch(Occupation(cause=USEFUL), at)
        data.is_restarting = False
        self._account.end_trouble()

    def _stall(self, hang: Diagnosis) -> None:
        self._open()
        data, origin = self._data, origins.of_verdict(hang)
        current = data.occupation
        if current.cause != STALLED or origin.host not in ("", current.host):
            stalled = Occupation(cause=STALLED, host=origin.host, site=origin.site)
            is_next_culprit = current.cause == STALLED and hang.since <= data.booked_until
            self._switch(stalled, self.job.now if is_next_culprit else hang.since)
            self._account.move(hang.since, data.booked_until, [USEFUL, UNKNOWN], stalled)
        elif origin.site and not current.site:
            current.site, self._is_changed = origin.site, True

    def _starting(self) -> str:
        return RESTARTING if self._data.is_restarting and not self._was_idle() else STARTING

    def _has_run(self, launch: stored.StoredLaunch) -> bool:
        """Whether the workers of the launch's round have come and gone."""
        roster = self.job.record.roster
        return roster is not None and roster.run_id == launch.round.id

    def _go_on_with(self, cause: str) -> None:
        self._open()
        if self._data.occupation.cause != cause:
            follows_failure = self._data.is_restarting and cause in (RESTARTING, WAITING)
            occupation = self._after_failure(cause) if follows_failure else Occupation(cause=cause)
            self._switch(occupation, self.job.now)

    def _switch(self, occupation: Occupation, at: float) -> None:
        data = self._data
        was_slow = data.occupation.cause == SLOW
        if was_slow and self._slowness and self._slowness.measured_until > self._slowness.since:
            self._account.switch(Occupation(cause=USEFUL), min(at, self._slowness.measured_until))
        self._account.switch(occupation, at)
        if was_slow:
            self._account.end_trouble()
        self._slowness, self._is_changed = None, True

    def _was_idle(self) -> bool:
        return not self._data.is_open and self.job.now - self._data.booked_until > LONGEST_RESTART

    def _open(self) -> None:
        data = self._data
        if data.is_open:
            return
        if self._was_idle() and data.is_restarting:
            self._doubt_the_last_run()
            data.is_restarting = False
        if self._was_idle() or data.occupation.cause not in (RESTARTING, UNKNOWN):
            data.booked_until = max(data.booked_until, self.job.now)
            data.occupation.CopyFrom(Occupation(cause=STARTING))
            self._account.end_trouble()
        data.is_open = self._is_changed = True

    def _close(self, at: float) -> None:
        data = self._data
        if data.is_open:
            self._account.book(at)
            if data.is_restarting and data.occupation.cause != UNKNOWN:
                data.occupation.CopyFrom(self._after_failure(RESTARTING))
            data.is_open, self._is_changed = False, True

    # ---- The store

    def _store(self) -> None:
        job, data = self.job, self._data
        if self._is_changed:
            data.ranks = _size(job) or data.ranks
            data.is_scoped |= job.scope is not None
            job.record.apply(PutAccount(Account(data).data))
            self._is_changed, self._is_unstored = False, True
        # Anyone can try to join under any name, so a lobby alone causes no write.
        has_begun = job.effects.writes or job.generation or job.has_live_launch
        if self._is_unstored and job.record.activity and job.record.account and has_begun:
            job.effects.writes.append(PutAccount(job.record.account))
            self._is_unstored = False


def _is_empty(generation: Generation) -> bool:
    return len(generation.gone) + len(generation.disconnected) == len(generation.seats)


def _size(job: Job) -> int:
    if job.generation:
        return len(job.generation.seats)
    if job.lobbies:
        return next(iter(job.lobbies)).world_size
    launch = launches.live(job)
    return launch.round.world_size if launch else job.nodes.most_ranks
