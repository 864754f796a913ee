"""Forms an elastic job's next generation, at whatever size, and offers a shrunk job to grow."""

from __future__ import annotations

from meshkeeper_proto.protocol.messages import Growth

from ..durable import DropPins, Pin
from ..facts.job_status import Launch
from ..facts.lifecycle import Stage
from ..state import Generation, Job, Worker
from ..wording import errors
from . import joining, roster, seating, spares
from .seating import Reason, Slices

# Each try costs every rank a step, and the spare that failed it may still be there.
_PAUSE_AFTER_FAILED_GROWTH = 30.0


def review(job: Job, generation: Generation) -> int:
    """Returns how many ranks it had to look at."""
    looked = len(generation.seats) * bool(job.newcomers or job.spares or generation.gone)
    if not generation.finished:
        for launch in [launch for launch, lobby in job.lobbies.items() if lobby.survivors]:
            job.unreviewed = True  # The time to shrink comes without any message.
            if _reform(job, generation, launch):
                return 0
    spares.take_in_latecomers(job, generation)
    _offer_growth(job, generation)
    return looked


def tell(job: Job, generation: Generation, worker: Worker) -> None:
    if generation.growth_offered:
        job.send(worker, Growth(generation.roster.id, offered=True))


def _reform(job: Job, generation: Generation, launch: Launch) -> bool:
    if len(generation.gone) + len(generation.disconnected) < len(generation.seats):
        return False
    claims = roster.choose(launch, job.lobbies, generation)
    survivors = [worker for worker in claims.workers if worker.generation is generation]
    if claims.still_running or not survivors:
        return False
    in_doubt = {worker for pair in (*claims.contested, *claims.split_nodes) for worker in pair}
    replacements = [w for w in claims.workers if w.generation is None and w not in in_doubt]
    if generation.recovery:
        since = generation.recovery.since
    else:
        since = min(tuple(worker.since for worker in survivors))
    chosen = seating.choose(
        seating.Candidates(
            survivors,
            replacements,
            spares.ready(job, generation),
            len(generation.seats),
            generation.roster.launch_size,
            _slices(job),
            waited=job.now - since,
            may_grow=job.now >= job.no_growth_until,
        )
    )
    if chosen.reason is Reason.CLAIMS_OUTDATED:
        spares.add_all(job, replacements)
    elif chosen.reason is Reason.NO_SLICES:
        error = errors.cannot_shrink(job.name, job.record.pins.get(job.name), claims.unclaimed)
        for worker in survivors:
            assert worker.join
            job.refuse(worker, worker.join.request, error)
            joining.leave(job, worker)
    elif chosen.workers:
        if chosen.reason is Reason.GROWTH_FAILED:
            job.no_growth_until = job.now + _PAUSE_AFTER_FAILED_GROWTH
        if len(chosen.workers) != len(generation.seats):
            _unpin_fixed_meshes(job)
        joining.form(job, launch, list(chosen.workers), chosen.left_over)
        spares.add_all(job, chosen.left_over)
    return bool(chosen.workers)


def _slices(job: Job) -> Slices | None:
    stored = job.record.pins.get(job.name) or job.record.meshes.get(job.name)
    return Slices.of(stored.mesh if stored else None)


def _unpin_fixed_meshes(job: Job) -> None:
    """Code that works out a mesh's shape from the world size must be able to define it anew."""
    kept = [pin for pin in job.record.pins.values() if pin.applied or Slices.of(pin.mesh)]
    if len(kept) < len(job.record.pins):
        job.write(DropPins())
        for pin in kept:
            job.write(Pin(pin))


def _offer_growth(job: Job, generation: Generation) -> None:
    if generation.recovery:
        return
    slices = _slices(job) if len(generation.seats) < generation.roster.launch_size else None
    possible = slices is not None and len(spares.ready(job, generation)) >= slices.size
    offered = (
        possible
        and job.now >= job.no_growth_until
        and not (generation.gone or generation.disconnected or generation.finished)
        and all(seat.stage is Stage.RUNNING for seat in generation.seats)
    )
    job.unreviewed |= possible
    if offered != generation.growth_offered:
        generation.growth_offered = offered
        for seat in generation.seats:
            job.send(seat, Growth(generation.roster.id, offered))
