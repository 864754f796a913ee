"""Export and import of all durable state."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from meshkeeper_proto.errors import (
    CoordinatorUnavailableError,
    InvalidConfigError,
    MeshConflictError,
)
from meshkeeper_proto.model.mesh import MeshVersion

from ..core.durable import TEMPLATES, Activity, JobRecord, Pin, PutMesh, PutTemplate, Write
from ..core.steps import Steps, collect
from ..store.base import Store, StoreError
from . import archive, records
from .fairness import with_pauses
from .merging import Merge
from .term import Term

_JOBS_NAMED = 5


async def export_jobs(term: Term, store: Store) -> bytes:
    await term.settled()
    try:
        values = await store.load()
    except StoreError as error:
        raise CoordinatorUnavailableError(str(error)) from error
    return await asyncio.to_thread(archive.write, values)


async def import_archive(term: Term, data: bytes) -> tuple[list[str], list[str]]:
    """Add all of its jobs and templates, or none, and return their names. It may be repeated."""
    jobs, templates = await asyncio.to_thread(_read, data)
    names = await with_pauses(collect(job.name for job in jobs))
    unused = jobs
    try:
        while True:
            plan = await with_pauses(_plan(term, jobs))
            await term.at_rest([*plan.running, *plan.merges])
            if not plan.is_outdated(term.core.records):
                break
        _carry_out(term, plan, templates)
        unused = plan.stored
    finally:
        term.core.discard(unused)
    await term.settled({TEMPLATES, *names})
    return list(names), sorted(templates)


@dataclass(slots=True)
class _Plan:
    """An archive's jobs, by what they need."""

    idle: dict[str, JobRecord] = field(default_factory=dict)
    """New ones that don't run. They may be very many."""
    writes: dict[str, list[Write]] = field(default_factory=dict)
    """For each of those."""
    running: dict[str, JobRecord] = field(default_factory=dict)
    """The other new ones."""
    stored: list[JobRecord] = field(default_factory=list)
    """Those that aren't new."""
    merges: dict[str, Merge] = field(default_factory=dict)
    """For each of those that differs, and may be added to."""
    taken: list[str] = field(default_factory=list)
    """Those that differ, and may not."""

    def is_outdated(self, stored: Mapping[str, JobRecord]) -> bool:
        return (
            not stored.keys().isdisjoint(self.idle.keys())
            or not stored.keys().isdisjoint(self.running.keys())
            or any(merge.is_outdated(stored.get(name)) for name, merge in self.merges.items())
        )


def _plan(term: Term, jobs: Iterable[JobRecord]) -> Steps[_Plan]:
    plan = _Plan()
    for job in jobs:
        # Idle time starts anew, or retention would remove an old backup's jobs at once.
        job.activity = Activity(job.is_running, term.now())
        if stored := term.core.records.get(job.name):
            plan.stored.append(job)
            merge, is_busy = Merge(job, stored), term.core.view(job.name, term.now()).in_use
            if not (yield from merge.is_alike()):
                if is_busy and (yield from merge.work_out()):
                    plan.merges[job.name] = merge
                else:
                    plan.taken.append(job.name)
        elif job.is_running:
            plan.running[job.name] = job
        else:
            plan.writes[job.name] = list((yield from collect(_writes(job))))
            plan.idle[job.name] = job
        yield 10
    return plan


def _carry_out(term: Term, plan: _Plan, templates: dict[str, MeshVersion]) -> None:
    """In one step, from the check until the writes are queued, so that they form one commit."""
    taken = plan.taken
    known = term.core.templates.record
    taken += (
        f"template {n}" for n, t in templates.items() if known.templates.get(n, t).mesh != t.mesh
    )
    if taken:
        more = f" and {len(taken) - _JOBS_NAMED} more" if len(taken) > _JOBS_NAMED else ""
        raise MeshConflictError(
            f"nothing was imported: the coordinator has other contents for "
            f"{', '.join(taken[:_JOBS_NAMED])}{more}.\n"
            "Import into an empty store, or first run `meshkeeper delete job|template NAME`."
        )
    for merge in plan.merges.values():
        term.core.add_to(merge.additions, merge.writes, term.now())
    term.adopt_idle(plan.idle, plan.writes)
    for job in plan.running.values():
        term.adopt(job, _writes(job))
    if added := [PutTemplate(t) for name, t in templates.items() if name not in known.templates]:
        for write in added:
            known.apply(write)
        term.adopt(known, added)


def _read(data: bytes) -> tuple[list[JobRecord], dict[str, MeshVersion]]:
    try:
        jobs = records.decode(archive.read(data), own=False)
    except StoreError as error:
        raise InvalidConfigError(f"the archive is damaged: {error}") from error
    templates = jobs.pop(TEMPLATES, JobRecord(TEMPLATES)).templates
    for job in jobs.values():
        if any(m.mesh.job != job.name for m in [*job.meshes.values(), *job.pins.values()]):
            raise InvalidConfigError(f"the archive is damaged: {job.name} has another job's mesh")
        if any(job.name not in link.definition.jobs for link in job.links.values()):
            raise InvalidConfigError(f"the archive is damaged: {job.name} has other jobs' link")
    return [jobs[name] for name in sorted(jobs)], templates


def _writes(job: JobRecord) -> Iterator[Write]:
    yield from map(PutMesh, job.meshes.values())
    yield from map(Pin, job.pins.values())
    yield from job.tags.values()
    yield from job.links.values()
    yield from job.timeline.values()
    yield from (write for write in (job.roster, job.activity) if write)
