"""Export and import of all durable state."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from meshkeeper_proto.errors import (
    CoordinatorUnavailableError,
    InvalidConfigError,
    MeshConflictError,
)
from meshkeeper_proto.model.mesh import MeshVersion

from ..core.durable import TEMPLATES, Activity, JobRecord, Pin, PutMesh, PutTemplate, Write
from ..core.steps import Steps, collect, every
from ..store.base import Store, StoreError
from . import archive, records
from .fairness import with_pauses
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
            await term.at_rest(job.name for job in plan.others)
            if term.core.records.keys().isdisjoint(plan.idle.keys()):
                break
        _carry_out(term, plan, templates)
        unused = plan.alike
    finally:
        term.core.discard(unused)
    await term.settled({TEMPLATES, *names})
    return list(names), sorted(templates)


@dataclass(slots=True)
class _Plan:
    """An archive's jobs, by what they need."""

    alike: list[JobRecord] = field(default_factory=list)
    """Those that are stored already."""
    idle: dict[str, JobRecord] = field(default_factory=dict)
    """New ones that don't run. They may be very many."""
    writes: dict[str, list[Write]] = field(default_factory=dict)
    """For each of those."""
    others: list[JobRecord] = field(default_factory=list)


def _plan(term: Term, jobs: Iterable[JobRecord]) -> Steps[_Plan]:
    plan = _Plan()
    for job in jobs:
        # Idle time starts anew, or retention would remove an old backup's jobs at once.
        job.activity = Activity(job.is_running, term.now())
        stored = term.core.records.get(job.name)
        if stored is None and not job.is_running:
            plan.writes[job.name] = list((yield from collect(_writes(job))))
            plan.idle[job.name] = job
        elif stored and (yield from _same(job, stored)):
            plan.alike.append(job)
        else:
            plan.others.append(job)
        yield 10
    return plan


def _carry_out(term: Term, plan: _Plan, templates: dict[str, MeshVersion]) -> None:
    """In one step, from the check until the writes are queued, so that they form one commit."""
    stored = term.core.records
    taken = [job.name for job in plan.others if job.name in stored and not _can_merge(term, job)]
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
    term.adopt_idle(plan.idle, plan.writes)
    for job in plan.others:
        if running := stored.get(job.name):
            writes = list(_additions(job, running))
            for write in writes:
                running.apply(write)
            term.adopt(running, writes)
        else:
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


def _same(job: JobRecord, stored: JobRecord) -> Steps[bool]:
    meshes, tags = stored.meshes, stored.tags
    return (
        (len(job.meshes), len(job.tags)) == (len(meshes), len(tags))
        and (yield from every(job.meshes, lambda name: job.meshes[name] == meshes.get(name)))
        and (yield from every(job.tags, lambda key: job.tags[key] == tags.get(key)))
    )


def _can_merge(term: Term, job: JobRecord) -> bool:
    """A job that outlived its store has stored a little anew, and can't be deleted: it runs."""
    running = term.core.view(job.name, term.now())
    meshes, tags = running.record.meshes, running.record.tags
    return (
        running.in_use
        and all(meshes.get(name, mine).mesh == mine.mesh for name, mine in job.meshes.items())
        and all(tags.get(key, mine).name == mine.name for key, mine in job.tags.items())
    )


def _additions(job: JobRecord, stored: JobRecord) -> Iterator[Write]:
    yield from (PutMesh(mesh) for name, mesh in job.meshes.items() if name not in stored.meshes)
    yield from (tag for key, tag in job.tags.items() if key not in stored.tags)
    yield from (link for key, link in job.links.items() if key not in stored.links)
    if job.roster and stored.roster and job.roster.id == stored.roster.id:
        yield from (Pin(pin) for name, pin in job.pins.items() if name not in stored.pins)


def _writes(job: JobRecord) -> Iterator[Write]:
    yield from map(PutMesh, job.meshes.values())
    yield from map(Pin, job.pins.values())
    yield from job.tags.values()
    yield from job.links.values()
    yield from job.timeline.values()
    yield from (write for write in (job.roster, job.activity) if write)
