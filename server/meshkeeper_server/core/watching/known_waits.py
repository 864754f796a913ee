"""The waits that the coordinator knows of without asking: joins, recoveries, requests and exits.

They are read from the same state as those that `describe` shows. Working one out takes a look at
all of its ranks, so those that are far too young to count are left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation, Phase, Position

from ..facts.diagnosis import BUILD, EXIT, INIT_PROCESS_GROUP, JOIN, RECOVERY, REQUEST
from ..facts.lifecycle import Presence, Stage
from ..groups.waits import missing_members
from ..membership import lobby_waits
from ..state import RETRY_SECONDS, Generation, Group, Job, Worker
from .wait_graph import KnownWait


def seconds_between_looks(world_size: int) -> float:
    """A large job's healthy start is full of waits, and looking at them must not slow it."""
    return max(0.5, world_size * 200e-6)


def may_have_any(generation: Generation) -> bool:
    """A test that is quick enough for every tick."""
    return bool(generation.open or generation.gone) or _builds_default_group(generation)


def of_generation(
    job: Job, generation: Generation, last_operation_at: float | None, has_stuck_ranks: bool
) -> list[KnownWait]:
    not_after = job.now - min(job.timing.stall_after, job.timing.start_exit_after) / 2
    waits = list(_rejoins(job, generation, not_after))
    if _builds_default_group(generation) and job.record.activity:
        waits += _default_group(generation, job.record.activity.at, not_after)
    if (left_at := last_exit(job, generation, last_operation_at)) is not None:
        running = (seat for seat in generation.seats if seat.stream and not seat.stage.is_parked)
        staying = _ranks(seat for seat in running if seat.watched)
        if staying and left_at <= job.now - job.timing.start_exit_after / 2:
            waits.append(of_world(EXIT, len(generation.seats), left_at, (), staying))
    # A rank that others wait for is no culprit while it waits itself, however briefly.
    if waits or has_stuck_ranks:
        not_after = job.now
    retrying = _between_tries(job, generation)
    for group in dict.fromkeys([*generation.open, *retrying]):
        waits += _request(generation, group, retrying.get(group, {}), not_after)
        waits += _build(generation, group, not_after)
    return waits


def last_exit(job: Job, generation: Generation, last_operation_at: float | None) -> float | None:
    """When the latest worker left or died, unless the others have gone on without it."""
    if generation.recovery or not generation.gone:
        return None
    # A worker that this leader never heard from was missed when the grace for returning ended.
    ends = (
        seat.changed_at if seat.has_said_hello else generation.patient_until
        for seat in generation.gone.values()
        if not seat.alive
    )
    left_at = max(ends, default=None)
    if left_at is None or (last_operation_at or left_at) > left_at + job.timing.stall_after:
        return None
    return left_at


def of_world(
    kind: str,
    size: int,
    since: float,
    waiting: Iterable[int],
    awaited: Iterable[int],
    site: str = "",
) -> KnownWait:
    world, operation = Position(kind, "", Ranks.of(range(size)), 0), Operation(kind, 0, site=site)
    return KnownWait(world, operation, since, sorted(waiting), sorted(awaited), kind != RECOVERY)


def _rejoins(job: Job, generation: Generation, not_after: float) -> Iterator[KnownWait]:
    """Survivors wait in a lobby for the ranks that still run, and for replacements."""
    seats, recovery = generation.seats, generation.recovery
    for launch, lobby in job.lobbies.items():
        if not lobby.survivors:
            continue
        if generation.rejoining_since is None:
            generation.rejoining_since = min(some[0].since for some in lobby.claims.values())
        if (since := recovery.since if recovery else generation.rejoining_since) > not_after:
            continue
        wait = lobby_waits.for_lobby(job, launch)
        # A survivor whose join has timed out still waits, and may be about to ask again.
        parked = {r for r, seat in generation.gone.items() if seat.stream and seat.stage.is_parked}
        awaited = [r for r in wait.missing or wait.culprits if r < len(seats) and r not in parked]
        running = [rank for rank in awaited if seats[rank].alive]
        if running and wait.spares >= len(awaited) - len(running):
            awaited = running  # The dead ranks' replacements are ready.
        yield of_world(RECOVERY if recovery else JOIN, len(seats), since, parked, awaited)


def _between_tries(job: Job, generation: Generation) -> dict[Group, dict[int, float]]:
    """By group, the ranks whose request has just timed out, and when each first asked."""
    found: dict[Group, dict[int, float]] = {}
    if job.history.errors and job.now < job.history.errors[-1][0] + RETRY_SECONDS:
        for rank, seat in enumerate(generation.seats):
            failed = seat.failed if seat.stream and rank not in generation.gone else None
            if failed and failed.may_be_retried(job.now):
                found.setdefault(failed.groups[0], {})[rank] = failed.first_tried_at
    return found


def _request(
    generation: Generation, group: Group, retrying: Mapping[int, float], not_after: float
) -> Iterator[KnownWait]:
    first = next((worker.request for worker in group.waiting.values()), None)
    since = min([first.first_tried_at if first else math.inf, *retrying.values()])
    if since <= not_after:
        waiting = {*group.waiting, *retrying}
        missing = _ranks(missing_members(generation, group)) or sorted({*group.members} - waiting)
        operation = Operation(REQUEST, 0, site=first.site if first else group.site)
        yield KnownWait(_position(group), operation, since, sorted(waiting), missing)


def _build(generation: Generation, group: Group, not_after: float) -> Iterator[KnownWait]:
    if group.building and not group.waiting and group.granted_at <= not_after:
        members = [generation.seats[rank] for rank in group.members]
        builders = [w for w in members if w.groups.get(group, (0, None))[1] is Phase.BUILDING]
        waiting, awaited = _by_connection(builders)
        if waiting:
            operation = Operation(BUILD, 0, site=group.site)
            yield KnownWait(_position(group), operation, group.granted_at, waiting, awaited)


def _builds_default_group(generation: Generation) -> bool:
    """Rank 0 has the store, so it builds the default group for as long as any rank does."""
    first = generation.seats[0]
    return bool(generation.roster.store_address and first.stream) and first.stage is Stage.STARTING


def _default_group(generation: Generation, since: float, not_after: float) -> Iterator[KnownWait]:
    if since <= not_after:
        builders = _by_connection([w for w in generation.seats if w.stage is Stage.STARTING])
        yield of_world(INIT_PROCESS_GROUP, len(generation.seats), since, *builders)


def _by_connection(workers: list[Worker]) -> tuple[list[int], list[int]]:
    """The ranks that are connected, and those that are not."""
    connected = _ranks(worker for worker in workers if worker.presence is Presence.CONNECTED)
    return connected, sorted({*_ranks(workers)} - {*connected})


def _position(group: Group) -> Position:
    return Position(group.tag, "", group.identity.ranks, 0)


def _ranks(workers: Iterable[Worker]) -> list[int]:
    return sorted(worker.claim.rank for worker in workers)
