"""The watches of all jobs that have workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from meshkeeper_proto.protocol.messages import Crash, Progress

from ..facts.diagnosis import Numbering
from ..links.board import LinkBoard
from ..links.state import Directory
from ..state import Generation, Job, Worker
from . import failures, link_requests, lobby_watch
from .lobby_watch import LobbyWatch
from .reports import Reports
from .wait_graph import Scene
from .watch import JobWatch

_MOST_RANKS_WITH_MESHES = 64


class Watches:
    def __init__(self, links: LinkBoard, directory: Callable[[float], Directory]) -> None:
        self._by_job: dict[str, JobWatch | LobbyWatch] = {}
        self._links, self._directory = links, directory

    def on_message(self, job: Job, worker: Worker, message: Progress | Crash) -> None:
        generation = worker.generation
        if isinstance(message, Crash):
            if generation:
                failures.on_crash(job, generation, worker, message)
        elif generation is None:
            lobby_watch.on_progress(job, worker, message)
        elif message.generation == generation.roster.id and not worker.stage.is_parked:
            worker.exiting |= message.exiting
            rank, meshes = worker.claim.rank, generation.watched_meshes
            if message.meshes and (rank in meshes or len(meshes) < _MOST_RANKS_WITH_MESHES):
                meshes[rank] = message.meshes
            if isinstance(watch := self._watch(job), JobWatch):
                watch.reports.add(rank, message)

    def reports_of(self, job: str, generation: Generation) -> Reports | None:
        watch = self._by_job.get(job)
        if isinstance(watch, JobWatch) and watch.generation is generation:
            return watch.reports
        return None

    def last_operation_at(self, job: Job) -> float | None:
        reports = job.generation and self.reports_of(job.name, job.generation)
        return reports.last_operation_at if reports else None

    def with_work(self, job: Job, now: float) -> JobWatch | LobbyWatch | None:
        watch = self._watch(job)
        return watch if watch.has_work(now, bool(self._links.awaited_by(job.name))) else None

    def drop_ended(self, active: Mapping[str, Job]) -> None:
        for name in self._by_job.keys() - active.keys():
            self._by_job.pop(name).close()

    def _watch(self, job: Job) -> JobWatch | LobbyWatch:
        watch, generation = self._by_job.get(job.name), job.generation
        if watch is None or watch.job is not job or watch.generation is not generation:
            if watch:
                watch.close()
            watch = JobWatch(job, generation, self._add_links) if generation else LobbyWatch(job)
            self._by_job[job.name] = watch
        return watch

    def _add_links(self, job: Job, scene: Scene) -> tuple[Scene, Numbering]:
        """The verdict goes on the job's timeline, so it shows only what its workers may know."""
        if not (links := self._links.awaited_by(job.name)):
            return scene, Numbering()
        jobs = self._directory(job.now)
        askers = (p for link in links for p in link.askers.values() if p.member[0] == job.name)
        scope = next((party.may_see(jobs) for party in askers), ())
        return link_requests.add_to(scene, {job.name: scene.world_size}, jobs, self._links, scope)
