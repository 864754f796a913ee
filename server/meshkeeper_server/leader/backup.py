"""Export and import of all durable state."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from meshkeeper_proto.errors import (
    CoordinatorUnavailableError,
    InvalidConfigError,
    MeshConflictError,
)
from meshkeeper_proto.model.mesh import MeshVersion

from ..core.durable import (
    CLUSTER,
    TEMPLATES,
    Activity,
    Cordon,
    JobRecord,
    Pin,
    PutAccount,
    PutLaunch,
    PutMesh,
    PutTemplate,
    Write,
)
from ..core.goodput.account import interrupted
from ..store.base import Store, StoreError
from . import archive, records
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
    """Add all of the archive's jobs and templates, or none, and return their names."""
    jobs, templates, cordons = await asyncio.to_thread(_read, data)
    # Nothing is awaited from the check until the writes are queued, so they form one commit.
    term.flush()
    _refuse_conflicts(term, jobs, templates)
    for job in jobs:
        if not (stored := term.core.records.get(job.name)):
            # Idle time starts anew, or retention would remove an old backup's jobs at once.
            job.activity = Activity(job.is_running, term.now())
            term.adopt(job, _writes(job))
        elif not _is_same(job, stored):
            term.core.add_to(job.name, _missing_writes(job, stored), term.now())
    known = term.core.templates.record
    if added := [PutTemplate(t) for name, t in templates.items() if name not in known.templates]:
        for write in added:
            known.apply(write)
        term.adopt(known, added)
    for host in cordons.keys() - term.core.hosts.record.cordons.keys():
        term.core.hosts.write(Cordon(host, cordons[host]))
    names = [job.name for job in jobs]
    await term.settled({TEMPLATES, CLUSTER, *names})
    return names, sorted(templates)


def _refuse_conflicts(term: Term, jobs: list[JobRecord], templates: dict[str, MeshVersion]) -> None:
    taken = [job.name for job in jobs if not _may_import(term, job)]
    known = term.core.templates.record.templates
    taken += (f"template {n}" for n, t in templates.items() if known.get(n, t).mesh != t.mesh)
    if taken:
        more = f" and {len(taken) - _JOBS_NAMED} more" if len(taken) > _JOBS_NAMED else ""
        raise MeshConflictError(
            f"nothing was imported: the coordinator has other contents for "
            f"{', '.join(taken[:_JOBS_NAMED])}{more}.\n"
            "Import into an empty store, or first run `meshkeeper delete job|template NAME`."
        )


def _may_import(term: Term, job: JobRecord) -> bool:
    """A job that outlived its store has stored a little anew, and can't be deleted while it runs.

    So the archive may add to a job that is in use, as long as the two contradict in nothing.
    """
    stored = term.core.records.get(job.name)
    if stored is None or _is_same(job, stored):
        return True
    return (
        term.core.view(job.name, term.now()).in_use
        and all(stored.meshes.get(name, m).mesh == m.mesh for name, m in job.meshes.items())
        and all(stored.tags.get(key, tag).name == tag.name for key, tag in job.tags.items())
    )


def _is_same(job: JobRecord, stored: JobRecord) -> bool:
    return job.meshes == stored.meshes and job.tags == stored.tags


def _missing_writes(job: JobRecord, stored: JobRecord) -> list[Write]:
    writes: list[Write] = [PutMesh(m) for n, m in job.meshes.items() if n not in stored.meshes]
    writes += (tag for key, tag in job.tags.items() if key not in stored.tags)
    writes += (link for key, link in job.links.items() if key not in stored.links)
    if job.roster and stored.roster and job.roster.id == stored.roster.id:
        writes += (Pin(pin) for name, pin in job.pins.items() if name not in stored.pins)
    return writes


def _read(data: bytes) -> tuple[list[JobRecord], dict[str, MeshVersion], dict[str, float]]:
    """The jobs, the templates and the cordons."""
    try:
        jobs = records.decode(archive.read(data), own=False)
    except StoreError as error:
        raise InvalidConfigError(f"the archive is damaged: {error}") from error
    templates = jobs.pop(TEMPLATES, JobRecord(TEMPLATES)).templates
    cluster = jobs.pop(CLUSTER, JobRecord(CLUSTER))
    for job in jobs.values():
        if job.account and job.account.is_open:  # The archive may be months old.
            account = interrupted(job.account, cluster.heartbeat_at)
            account.is_open = False
            job.apply(PutAccount(account))
        if any(m.mesh.job != job.name for m in [*job.meshes.values(), *job.pins.values()]):
            raise InvalidConfigError(f"the archive is damaged: {job.name} has another job's mesh")
        if any(job.name not in link.definition.jobs for link in job.links.values()):
            raise InvalidConfigError(f"the archive is damaged: {job.name} has other jobs' link")
    return [jobs[name] for name in sorted(jobs)], templates, cluster.cordons


def _writes(job: JobRecord) -> Iterator[Write]:
    yield from map(PutMesh, job.meshes.values())
    yield from map(Pin, job.pins.values())
    yield from job.tags.values()
    yield from job.links.values()
    yield from job.timeline.values()
    launch = job.launch and PutLaunch(job.launch)
    account = job.account and PutAccount(job.account)
    yield from (write for write in (job.roster, launch, account, job.activity) if write)
