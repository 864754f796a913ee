"""Takes a `JobStatus` of a job's live state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from meshkeeper_proto.model.mesh import Mesh

from ..events import EventKind
from ..facts.diagnosis import Diagnosis, Verdict
from ..facts.job_status import (
    Counts,
    GroupWait,
    JobState,
    JobStatus,
    JoinWait,
    RecoveryStatus,
    Sample,
    sample,
)
from ..groups import waits
from ..membership import lobby_waits
from ..state import Generation, Job, Recovery, Worker
from ..wording import lines
from . import timeline

_LOBBIES_NOTED = 2


@dataclass(slots=True)
class _Census:
    ranks_connected: set[int] = field(default_factory=set)
    waiting_since: list[float] = field(default_factory=list)
    is_watched: bool = False
    live: Counter[str] = field(default_factory=Counter)
    connected: Counter[str] = field(default_factory=Counter)


def status_of(job: Job, with_waits: bool = False) -> JobStatus:
    record, history, generation = job.record, job.history, job.generation
    launches = list(job.lobbies)
    join_waits: Sample[JoinWait] = Sample((), 0)
    group_waits: Sample[GroupWait] = Sample((), 0)
    if with_waits:
        join_waits = sample((lobby_waits.for_lobby(job, each) for each in launches), len(launches))
    if with_waits and generation:
        awaited = generation.awaited()
        group_waits = sample((waits.for_group(job, generation, g) for g in awaited), len(awaited))
    census = _count(job, generation)
    recovery = None
    if generation and generation.recovery:
        recovery = _recovery_status(job, generation, generation.recovery)
    expected = max((launch.world_size for launch in launches), default=0)
    expected = len(generation.roster.workers) if generation else expected
    trouble = job.diagnosis
    ending = timeline.last_ending(record) if _state(job) is JobState.IDLE else None
    return JobStatus(
        name=job.name,
        state=_state(job),
        failed=ending is not None and ending.kind == EventKind.ENDED.value and bool(ending.ranks),
        post_mortem=ending.post_mortem if ending else b"",
        watched_meshes=_watched_meshes(generation) if generation and with_waits else (),
        generation=job.generation_number,
        world_size=expected or (len(record.roster.workers) if record.roster else 0),
        workers_expected=expected,
        workers_connected=len(census.ranks_connected),
        launch_size=max(record.roster.shrunk_from if generation and record.roster else 0, expected),
        spares=len(job.spares),
        active_at=job.now if job.in_use or not record.activity else record.activity.at,
        meshes=tuple(mesh for _, mesh in sorted(record.meshes.items())),
        pins={name: pin.version for name, pin in record.pins.items()},
        groups_live={backend: census.live[backend] for backend in sorted(history.backends)},
        groups_connected={name: census.connected[name] for name in sorted(history.backends)},
        requests_waiting=len(census.waiting_since),
        oldest_wait=job.now - min(census.waiting_since, default=job.now),
        join_waits=join_waits,
        group_waits=group_waits,
        recovery=recovery,
        diagnosis=trouble or _untroubled(census.is_watched),
        trouble_seconds=job.now - trouble.since if trouble else 0.0,
        errors=tuple(history.errors),
        losses=tuple(history.lost),
        counts=Counts(
            history.built,
            history.hits,
            history.kept,
            history.rebuilt,
            history.spares_used,
            history.resizes,
            history.evictions,
            history.links_built,
            history.links_broken,
            dict(history.error_counts),
        ),
    )


def _watched_meshes(generation: Generation) -> tuple[Mesh, ...]:
    by_rank = sorted(generation.watched_meshes.items())
    return tuple(mesh for _, meshes in by_rank for mesh in meshes)


def _count(job: Job, generation: Generation | None) -> _Census:
    census = _Census()
    joining = (worker for worker in job.newcomers.values() if worker.join)
    for worker in chain(generation.seats if generation else (), joining):
        if worker.stream:
            census.ranks_connected.add(worker.claim.rank)
            census.is_watched |= worker.watched and worker.generation is not None
        if worker.request or worker.join:
            census.waiting_since.append(worker.request.since if worker.request else worker.since)
    for group in generation.groups.values() if generation else ():
        if group.live:
            census.live[group.identity.backend] += 1
            census.connected[group.identity.backend] += group.is_connected
    return census


def diagnosis_of(job: Job) -> Diagnosis:
    if job.diagnosis:
        return job.diagnosis
    seats = job.generation.seats if job.generation else ()
    return _untroubled(any(worker.watched and worker.stream for worker in seats))


def join_notes(job: Job) -> tuple[str, ...]:
    """What `describe` says of the job's lobbies, which a chain of waits is too short for."""
    waits = (lobby_waits.for_lobby(job, launch) for launch in islice(job.lobbies, _LOBBIES_NOTED))
    return tuple(lines.progress(job.name, wait) for wait in waits)


def _untroubled(is_watched: bool) -> Diagnosis:
    return Diagnosis(Verdict.HEALTHY if is_watched else Verdict.UNKNOWN)


def workers_of(job: Job) -> Iterator[Worker]:
    """Those with a seat, by rank, then those who wait to join, and then the spares."""
    seats, spares = list(job.generation.seats if job.generation else ()), list(job.spares.values())
    newcomers = sorted(job.newcomers.values(), key=lambda worker: worker.claim.rank)
    return chain(seats, (worker for worker in newcomers if worker.join), spares)


def _state(job: Job) -> JobState:
    if job.generation is None:
        return JobState.JOINING if job.lobbies else JobState.IDLE
    if job.generation.recovery:
        return JobState.RECOVERING
    is_whole = not (job.generation.gone or job.generation.disconnected)
    return JobState.RUNNING if is_whole else JobState.DEGRADED


def _recovery_status(job: Job, generation: Generation, recovery: Recovery) -> RecoveryStatus:
    parked, running, absent = list[int](), list[int](), list[int]()
    for rank, worker in enumerate(generation.seats):
        ranks = absent if not worker.stream else parked if worker.stage.is_parked else running
        ranks.append(rank)
    claimed = {w.claim.rank for w in job.newcomers.values() if w.join}
    return RecoveryStatus(
        seconds=job.now - recovery.since,
        parked=tuple(parked),
        running=tuple(running),
        to_be_replaced=tuple(absent),
        replacements=tuple(sorted(claimed)),
        groups_closed=len(recovery.closed),
    )
