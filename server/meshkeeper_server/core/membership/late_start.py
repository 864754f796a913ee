"""Chooses the first generation of a launch that some ranks never join. It only reads.

Ranks come unevenly, so nothing happens while they are still arriving. After that, spares take the
absent ranks, or the job starts smaller if its ranks have said that it may shrink. A rank that comes
after all becomes a spare.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.model.slices import Slices

from ..facts.job_status import Launch
from ..state import Job, Worker
from . import launches, roster, seating


def is_possible(job: Job, launch: Launch) -> bool:
    """A quick test, which leaves out how long the ranks have waited."""
    lobby, latest = job.lobbies[launch], job.record.roster
    # A replacement that comes after its launch has ended must not begin the training again.
    ids = launch.run_id, launch.launch_id
    has_run = latest is not None and any(ids) and ids == (latest.run_id, latest.launch_id)
    return (
        job.generation is None
        and not (has_run or lobby.survivors)
        and 2 * len(lobby.claims) >= launch.world_size
        and bool(job.spares or next(iter(lobby.claims.values()))[0].terms)
    )


def choose(job: Job, launch: Launch) -> Sequence[Worker]:
    """The workers by rank, or none if the job has to go on waiting."""
    claims = roster.choose(launch, job.lobbies, None)
    if claims.contested or claims.split_nodes:
        return ()
    spares = [
        spare
        for spare in job.spares.values()
        if spare.offer
        and spare.origin is None
        and launches.may_adopt(spare, launch.run_id, launch.release)
    ]
    # Code defines its mesh only after the join. If the size that is chosen here then has half a
    # slice, the ranks recover, and say how large a slice is.
    slices = seating.slices_of(job, ()) or Slices(1, 1)
    candidates = seating.Candidates(
        claims.workers,
        (),
        launches.best_first(job, spares),
        launch.world_size,
        launch.world_size,
        slices if len(claims.workers) + len(spares) < launch.world_size else None,
        waited=job.now - job.lobbies[launch].last_arrival,
        may_grow=False,
    )
    may_move = all(worker.terms for worker in claims.workers)
    chosen = seating.choose(candidates).workers
    return chosen if may_move or len(chosen) == launch.world_size else ()
