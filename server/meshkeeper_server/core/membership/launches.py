"""Decides to which launch a worker without a launch id belongs.

Replacements and spares are often started by hand, and can't know the id of the launch that they are
for. So they adopt the one that runs. But a worker of another launch has other arguments, and would
train its replica differently with no error. Three rules keep such a worker out. A spare belongs to
the first launch that it sees running, and to no later one. Workers that also claim ranks which need
no replacement are a second launch, which waits for its turn whole. And a spare that comes while a
second launch waits is refused, since it may be meant for either.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..state import Generation, Job, Worker
from . import backoff


def may_adopt(spare: Worker, run_id: str, release: str | None) -> bool:
    return spare.claim.run_id in ("", run_id) and spare.claim.release == release


def belongs_to(spare: Worker, job: Job) -> bool:
    """Whether the spare has adopted the launch of the job's latest generation."""
    latest = job.record.roster
    return bool(spare.origin and latest and spare.origin.generation == latest.origin.generation)


def another_waits(job: Job, generation: Generation) -> bool:
    """Whether a second launch waits whose spares would have no id."""
    return any(
        launch.launch_id not in ("", generation.roster.launch_id)
        or any(worker.awaits_turn for workers in lobby.claims.values() for worker in workers)
        for launch, lobby in job.lobbies.items()
        if not launch.run_id
    )


def best_first(job: Job, spares: Iterable[Worker]) -> list[Worker]:
    """Those of one host stay together. Spares on a cordoned host are left out."""
    allowed = (spare for spare in spares if not job.hosts.is_cordoned(spare.claim.host))
    return sorted(allowed, key=lambda w: (doubts(job, w), w.claim.host, w.claim.pid))


def doubts(job: Job, spare: Worker) -> tuple[bool, int, bool]:
    """The lower the better. A spare that names its run is surely the job's."""
    return job.avoids(spare.claim.host), backoff.failures(job, spare), not spare.claim.run_id


def note_arrival(job: Job, worker: Worker) -> None:
    seats = job.generation.seats if job.generation and not worker.generation else []
    if worker.claim.rank < len(seats):
        holder = seats[worker.claim.rank]
        worker.came_early |= holder.stream is not None or not holder.has_said_hello


def rivals(job: Job, generation: Generation) -> list[Worker]:
    """The connected workers that were launched with a rank that a newcomer without an id claims."""
    claimed = {worker.claim.rank for worker in _without_id(job, generation)}
    return [
        seat
        for seat in (generation.seats if claimed else ())
        if seat.stream
        and (seat.claim.launch_rank if generation.elastic else seat.claim.rank) in claimed
    ]


def note_second_launch(job: Job) -> None:
    """Mark its workers for good, since they time out one by one, and the last would look alone."""
    generation = job.generation
    if generation is None or not (holders := rivals(job, generation)):
        return
    newcomers = _without_id(job, generation)
    is_whole = len({worker.claim.rank for worker in newcomers}) == generation.roster.launch_size
    # A holder that still runs may be frozen, and its replacement may have come early.
    if is_whole or any(holder.stage.is_parked for holder in holders):
        for newcomer in newcomers:
            # One that came after the loss may be a true replacement. Only an elastic job has
            # other ways to go on.
            newcomer.awaits_turn |= newcomer.came_early or generation.elastic


def _without_id(job: Job, generation: Generation) -> list[Worker]:
    launch = generation.roster.launch_size, "", ""
    return [
        worker
        for worker in job.newcomers.values()
        if worker.join
        and (worker.claim.world_size, worker.claim.run_id, worker.claim.launch_id) == launch
    ]
