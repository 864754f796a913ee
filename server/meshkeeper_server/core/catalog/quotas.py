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
class _Share:
    """One job's."""

    usage: Usage
    totals: list[list[int]]
    """Those that it is a part of."""


class Ledger:
    def __init__(self, records: Mapping[str, JobRecord], active: Mapping[str, Job]) -> None:
        self._records, self._active = records, active
        self._shares: dict[str, _Share] = {}
        """Of the jobs in these scopes, and of others that have changed since one was counted."""
        self._totals: dict[Container[str], list[int]] = {}
        """By a token's scope, in the order of `Usage`."""

    def note(self, job: Job) -> None:
        """Call it after a job has changed."""
        if self._totals:
            self._book(job.name, _usage(job.record, job))

    def start_afresh(self) -> None:
        """In place of a `note` for each of many jobs."""
        self._shares, self._totals = {}, {}

    def admit_launch(self, job: Job, worker: Worker) -> None:
        """For a worker that is about to enter a lobby."""
        quota = _quota_of(worker)
        if quota is None or worker.stage.is_parked:
            return
        used, size = self._used_by(job, quota), worker.claim.world_size
        if size > used.ranks:
            # A job that has run before stores its roster in the place of the last one.
            more = Usage(1 - used.jobs, size - used.ranks, bytes=int(job.record.roster is None))
            self._check(quota, more, f"starting {job.name}")
            self._book(job.name, used._replace(jobs=1, ranks=size))

    def admit_mesh(self, job: Job, worker: Worker, mesh: Mesh) -> None:
        """For a worker's definition that is about to be stored."""
        if (quota := _quota_of(worker)) and not _may_have_resized(job):
            used, more = self._used_by(job, quota), _growth(job.record, mesh)
            # Another layout brings other groups, however small it is itself.
            self._check(quota, more._replace(bytes=max(more.bytes, 1)), f"mesh {mesh.name}")
            self._book(job.name, used._replace(meshes=used.meshes + more.meshes))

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
        """It also enters what the job has done since the last `note`."""
        self._totals_of(quota.scope)
        self._book(job.name, used := _usage(job.record, job))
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
            for name in [*self._shares, *self._active, *self._records]:
                if name in scope:
                    self._enter(name, totals)
        return self._totals[scope]

    def _enter(self, name: str, totals: list[int]) -> None:
        if share := self._shares.get(name):
            if not any(each is totals for each in share.totals):
                share.totals.append(totals)
                totals[:] = _sum([Usage(*totals), share.usage])
        elif job := self._active.get(name):
            self._book(name, _usage(job.record, job))
        elif record := self._records.get(name):
            self._book(name, _usage(record, None))

    def _book(self, name: str, usage: Usage) -> None:
        share = self._shares.get(name)
        if usage == (share.usage if share else _NOTHING):
            return
        if share is None:
            covering = [totals for scope, totals in self._totals.items() if name in scope]
            share = self._shares[name] = _Share(_NOTHING, covering)
        for totals in share.totals:
            totals[:] = (t + n - o for t, n, o in zip(totals, usage, share.usage, strict=True))
        share.usage = usage
        if usage == _NOTHING:
            del self._shares[name]


def _usage(record: JobRecord, job: Job | None) -> Usage:
    ranks = job.generation.roster.launch_size if job and job.generation else 0
    for launch in islice(job.lobbies if job else (), _LOBBIES_SEEN):
        ranks = max(ranks, launch.world_size)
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
