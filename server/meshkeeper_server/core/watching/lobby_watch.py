"""Watches a job that has no generation, because some of its ranks have not joined.

A worker that is only watched joins in the background, and waits for nobody by doing so. It says
when its script is blocked, as in `init_process_group`. One that has left its job and doesn't exit
comes back to a lobby to say that.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from meshkeeper_proto.protocol.messages import Progress

from ..facts.diagnosis import EXIT, JOIN, Cause, Culprit, Location, Numbering
from ..facts.job_status import SAMPLE_SIZE, Launch
from ..membership import lobby_waits
from ..state import Job, Worker
from ..status.snapshot import join_notes
from . import announcements, hangs, known_waits
from .reports import location_of
from .steps import Steps, run_for_a_tick
from .wait_graph import Absence, KnownWait, Scene


class LobbyWatch:
    generation = None

    def __init__(self, job: Job) -> None:
        self.job = job
        self._next_look = job.now
        self._searching: Steps[None] | None = None
        self._first_tried_at: dict[Worker, float] = {}
        """A worker whose join has timed out still waits, and may be about to ask again."""

    def close(self) -> None:
        self._searching = None

    def has_work(self, now: float, asks_for_links: bool) -> bool:
        return bool(self._searching) or (bool(self.job.lobbies) and now >= self._next_look)

    def on_tick(self) -> None:
        self._searching = self._searching or self._search()
        if not run_for_a_tick(self._searching):
            self._searching = None

    def _search(self) -> Steps[None]:
        job = self.job
        launch = max(job.lobbies, key=lambda launch: len(job.lobbies[launch].claims))
        self._next_look = job.now + known_waits.seconds_between_looks(launch.world_size)
        workers = {rank: some[0] for rank, some in job.lobbies[launch].claims.items()}
        tried = {w: at for w, at in self._first_tried_at.items() if w.id in job.newcomers}
        tried = self._first_tried_at = {w: w.since for w in workers.values()} | tried
        came = {w.claim.rank: (w, at) for w, at in tried.items() if w.launch == launch}
        wait, causes = _exit(job, launch, workers) or _join(job, launch, came) or (None, {})
        absences = {rank: Absence(cause, job.now) for rank, cause in causes.items()}
        scene = Scene(job.now, 0, {}, absences, [wait] if wait else [])
        hang = (yield from hangs.find(scene, job.timing)).hang
        if hang and job.newcomers:
            culprits = [
                _culprit(rank, causes[rank], workers.get(rank))
                for rank in islice(hang.culprits, SAMPLE_SIZE)
            ]
            diagnosis, before = hang.diagnosis(culprits, Numbering()), job.diagnosis
            has_shrunk = before is not None and len(hang.blocked) < len(before.blocked)
            original = before and (before.original or (before if has_shrunk else None))
            notes = () if diagnosis.last_wait == EXIT else join_notes(job)
            announcements.announce(job, replace(diagnosis, notes=notes, original=original))
        elif job.diagnosis:
            job.diagnosis = replace(job.diagnosis, wait_is_over=True)


def on_progress(job: Job, worker: Worker, progress: Progress) -> None:
    if progress.exiting or progress.replaces_positions:
        worker.lobby_report = (
            (job.now, progress) if progress.exiting or progress.positions else None
        )


_Wait = tuple[KnownWait, dict[int, Cause]]


def _exit(job: Job, launch: Launch, workers: dict[int, Worker]) -> _Wait | None:
    reports = ((rank, w.lobby_report) for rank, w in workers.items() if w.lobby_report)
    ended_at = {rank: at - report.still_seconds for rank, (at, report) in reports if report.exiting}
    if not ended_at:
        return None
    wait = known_waits.of_world(EXIT, launch.world_size, min(ended_at.values()), (), ended_at)
    return wait, dict.fromkeys(ended_at, Cause.EXITING)


def _join(job: Job, launch: Launch, came: dict[int, tuple[Worker, float]]) -> _Wait | None:
    kind, site, waiting_since = JOIN, "", {}
    for rank, (worker, first_tried_at) in came.items():
        if not worker.claim.watch_only:
            waiting_since[rank] = first_tried_at
        elif worker.lobby_report:
            at, report = worker.lobby_report
            if position := next((p for p in report.positions if p.pending), None):
                waiting_since[rank] = at - position.pending_seconds
                kind, site = position.pending[0].kind, position.pending[0].site
    if not waiting_since:
        return None
    since = min(waiting_since.values())
    if job.diagnosis:
        since = min(since, job.diagnosis.since)
    if job.now - since < job.timing.start_exit_after:
        return None
    wait = lobby_waits.for_lobby(job, launch)
    awaited = {*wait.missing} - came.keys() or {*(wait.missing or wait.culprits)}
    # Ranks that waited and were then ended are missing too, but they aren't the cause.
    awaited = awaited.intersection(job.diagnosis.culprit_ranks if job.diagnosis else ()) or awaited
    waiting = waiting_since.keys() - awaited
    causes = dict.fromkeys(awaited, Cause.ABSENT if wait.missing else Cause.CONTESTED)
    return known_waits.of_world(kind, launch.world_size, since, waiting, awaited, site), causes


def _culprit(rank: int, cause: Cause, worker: Worker | None) -> Culprit:
    if worker is None:
        return Culprit(rank, cause)
    location = location_of(worker.lobby_report[1]) if worker.lobby_report else None
    return Culprit(rank, cause, worker.claim, location or Location())
