"""The watches of all running jobs."""

from __future__ import annotations

from collections.abc import Mapping

from meshkeeper_proto.protocol.messages import Progress

from ..state import Generation, Job, Worker
from .reports import Reports
from .watch import JobWatch


class Watches:
    def __init__(self) -> None:
        self._by_job: dict[str, JobWatch] = {}

    def on_progress(
        self, job: Job, generation: Generation, worker: Worker, progress: Progress
    ) -> None:
        if progress.generation != generation.roster.id:
            return
        watch = self._by_job.get(job.name)
        if watch is None or watch.generation is not generation:
            self._drop(job.name)
            watch = self._by_job[job.name] = JobWatch(job, generation)
        watch.reports.add(worker.claim.rank, progress)

    def reports_of(self, job: str, generation: Generation) -> Reports | None:
        watch = self._by_job.get(job)
        return watch.reports if watch and watch.generation is generation else None

    def with_work(self, job: Job, now: float) -> JobWatch | None:
        watch = self._by_job.get(job.name)
        if watch and watch.generation is job.generation and watch.has_work(now):
            return watch
        return None

    def drop_ended(self, active: Mapping[str, Job]) -> None:
        for name, watch in list(self._by_job.items()):
            if name not in active or active[name].generation is not watch.generation:
                self._drop(name)

    def _drop(self, name: str) -> None:
        if watch := self._by_job.pop(name, None):
            watch.close()
