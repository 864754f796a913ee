"""Quotas: what a token's jobs use together, and the refusal of more.

Use is counted over the jobs that a token may use, whoever started them. So nothing is stored about
tokens, and neither a new token nor a new leader starts the count afresh.

Only growth is refused, never a state. A reconnection or a replacement needs nothing that its job
doesn't have already, so it passes even if the quota was lowered meanwhile. Totals are kept up to
date as jobs change, and a check reads only those and its own job.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.protocol.messages import Acquire

from ..durable import JobRecord, size_of_mesh
from ..state import Job, Quota, Worker
from ..wording import quotas as wording

# Only one of a job's launches can run, and there may be a lobby for each of its workers.
_LOBBIES_SEEN = 8


class Usage(NamedTuple):
    jobs: int = 0
    ranks: int = 0
    meshes: int = 0
    bytes: int = 0


_NOTHING = Usage()


@dataclass(slots=True)
class _JobUsage:
    usage: Usage
    totals: list[list[int]]
    """The totals of the scopes that have the job."""


class Ledger:
    def __init__(self, records: Mapping[str, JobRecord], active: Mapping[str, Job]) -> None:
        self._records, self._active = records, active
        self._jobs: dict[str, _JobUsage] = {}
        """The jobs of the scopes in `_totals`, and any others that have changed, by name."""
        self._totals: dict[Container[str], list[int]] = {}
        """The sums for each token's scope, in the order of the fields of `Usage`."""

    def note(self, job: Job) -> None:
        """Update the totals after a job has changed."""
        if self._totals:
            self._set_usage(job.name, _usage(job.record, job))

    def admit_launch(self, job: Job, worker: Worker) -> None:
        """Check the quota of a worker that is about to enter a lobby."""
        quota = _quota_of(worker)
        if quota and not worker.stage.is_parked:
            self.admit_ranks(quota, job, worker.claim.world_size)

    def admit_ranks(self, quota: Quota, job: Job, size: int) -> None:
        """Check that a job may run with so many ranks."""
        used = self._used_by(job, quota)
        if size > used.ranks:
            # A job that has run before stores its roster in the place of the last one.
            more = Usage(1 - used.jobs, size - used.ranks, bytes=int(job.record.roster is None))
            self._check(quota, more, f"starting {job.name}")
            self._set_usage(job.name, used._replace(jobs=1, ranks=size))

    def admit_mesh(self, job: Job, worker: Worker, mesh: Mesh) -> None:
        """Check the quota before a worker's definition of a mesh is stored."""
        if (quota := _quota_of(worker)) and not _may_have_resized(job):
            used, more = self._used_by(job, quota), _growth(job.record, mesh)
            # Another layout brings other groups, however small it is itself.
            self._check(quota, more._replace(bytes=max(more.bytes, 1)), f"mesh {mesh.name}")
            self._set_usage(job.name, used._replace(meshes=used.meshes + more.meshes))

    def admit_groups(self, job: Job, worker: Worker, acquire: Acquire) -> None:
        """A mesh's groups are admitted with the mesh, or some ranks would wait for refused ones."""
        quota, record = _quota_of(worker), job.record
        if quota is None or acquire.mesh in record.pins or _may_have_resized(job):
            return
        if any(identity.key not in record.tags for identity, _ in acquire.wants):
            self._used_by(job, quota)
            self._check(quota, Usage(bytes=1), f"a new group in {job.name}")

    def admit_apply(self, quota: Quota, meshes: Sequence[Mesh]) -> None:
        each = [_growth(self._records.get(mesh.job), mesh) for mesh in meshes]
        self._check(quota, Usage(*_sum(each)), "applying these meshes")

    def _used_by(self, job: Job, quota: Quota) -> Usage:
        """Also adds to the totals what the job has done since the last `note`."""
        self._totals_of(quota.scope)
        self._set_usage(job.name, used := _usage(job.record, job))
        return used

    def _check(self, quota: Quota, more: Usage, what: str) -> None:
        totals = self._totals_of(quota.scope)
        for name, used, needed in zip(Usage._fields, totals, more, strict=True):
            limit = getattr(quota, name)
            if limit is not None and needed > 0 and used + needed > limit:
                raise wording.exceeded(what, name, limit, used, needed)

    def _totals_of(self, scope: Container[str]) -> list[int]:
        """The first call for a scope looks at every job. After that, `note` keeps them current."""
        if scope not in self._totals:
            totals = self._totals[scope] = list(_NOTHING)
            for name in [*self._jobs, *self._active, *self._records]:
                if name in scope:
                    self._add_to_totals(name, totals)
        return self._totals[scope]

    def _add_to_totals(self, name: str, totals: list[int]) -> None:
        if known := self._jobs.get(name):
            if not any(each is totals for each in known.totals):
                known.totals.append(totals)
                totals[:] = _sum([Usage(*totals), known.usage])
        elif job := self._active.get(name):
            self._set_usage(name, _usage(job.record, job))
        elif record := self._records.get(name):
            self._set_usage(name, _usage(record, None))

    def _set_usage(self, name: str, usage: Usage) -> None:
        known = self._jobs.get(name)
        if usage == (known.usage if known else _NOTHING):
            return
        if known is None:
            covering = [totals for scope, totals in self._totals.items() if name in scope]
            known = self._jobs[name] = _JobUsage(_NOTHING, covering)
        for totals in known.totals:
            totals[:] = (t + n - o for t, n, o in zip(totals, usage, known.usage, strict=True))
        known.usage = usage
        if usage == _NOTHING:
            del self._jobs[name]


def _usage(record: JobRecord, job: Job | None) -> Usage:
    ranks = job.generation.roster.launch_size if job and job.generation else 0
    for launch in islice(job.lobbies if job else (), _LOBBIES_SEEN):
        ranks = max(ranks, launch.world_size)
    if job and job.has_nodes:  # They keep their ranks while they gather, restart or have shrunk.
        ranks = max(ranks, job.nodes.most_ranks)
    return Usage(min(ranks, 1), ranks, len(record.meshes), record.size if record.activity else 0)


def _quota_of(worker: Worker) -> Quota | None:
    return worker.stream.quota if worker.stream else None


def _may_have_resized(job: Job) -> bool:
    """An elastic job can't go on at another size without new groups."""
    generation = job.generation
    return generation is not None and generation.elastic and generation.roster.recovered


def _growth(record: JobRecord | None, mesh: Mesh) -> Usage:
    old = record.meshes.get(mesh.name) if record else None
    freed = size_of_mesh(old.mesh) if old else 0
    return Usage(meshes=int(old is None), bytes=size_of_mesh(mesh) - freed)


def _sum(usages: Iterable[Usage]) -> list[int]:
    return [sum(column) for column in zip(_NOTHING, *usages, strict=True)]
