"""Forms an elastic job's next generation, at whatever size, from the workers that can go on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from meshkeeper_proto.model.slices import Slices

from ..durable import DropPins, Pin
from ..facts.job_status import Launch
from ..facts.lifecycle import Presence
from ..state import Generation, Job, Worker
from ..wording import errors
from ..wording import seats as wording
from . import backoff, eviction, growth, joining, launches, roster, seating, spares
from .seating import Candidates, Reason, Seating


def review(job: Job, generation: Generation) -> int:
    """Returns how many ranks it had to look at."""
    looked = len(generation.seats) * bool(job.newcomers or job.spares or generation.gone)
    if not (generation.finished or generation.abandoned):
        for launch in [launch for launch, lobby in job.lobbies.items() if lobby.survivors]:
            job.unreviewed = True  # The time to shrink comes without any message.
            if _reform(job, generation, launch):
                return 0
    spares.take_in_latecomers(job, generation)
    growth.review(job, generation)
    return looked


def _reform(job: Job, generation: Generation, launch: Launch) -> bool:
    is_overdue = _is_overdue(job, generation)
    some_run = len(generation.gone) + len(generation.disconnected) < len(generation.seats)
    if some_run and not is_overdue:
        return False
    claims = roster.choose(launch, job.lobbies, generation)
    survivors = [worker for worker in claims.workers if worker.generation is generation]
    hung = [w for w in claims.still_running if is_overdue and w.stream and not w.stage.is_parked]
    if len(hung) < len(claims.still_running) or not survivors:
        return False
    if _has_no_state(survivors):
        _abandon_in_time(job, generation)
        return False
    backoff.blame(job, generation, survivors)
    candidates = _candidates(job, generation, claims, survivors)
    chosen = _choose(job, candidates)
    if chosen.reason is Reason.CLAIMS_OUTDATED:
        spares.add_all(job, candidates.replacements)
    elif chosen.reason is Reason.NO_SLICES and not hung:
        error = errors.cannot_shrink(job.name, job.record.pins.get(job.name), claims.unclaimed)
        for worker in survivors:
            assert worker.join
            job.refuse(worker, worker.join.request, error)
            joining.leave(job, worker)
    elif chosen.workers:
        for seat in hung:
            eviction.expel(job, generation, seat, wording.hung(seat.claim, candidates.waited))
        if chosen.reason is Reason.GROWTH_FAILED:
            backoff.pause_growth(job)
        if len(chosen.workers) != len(generation.seats):
            _unpin_fixed_meshes(job)
        seated = set(chosen.workers)
        left_over = [worker for worker in survivors if worker not in seated]
        joining.form(job, launch, list(chosen.workers), left_over)
        spares.add_all(job, left_over)
    return bool(chosen.workers)


def _has_no_state(workers: Sequence[Worker]) -> bool:
    return all(worker.on_probation for worker in workers)


def _is_overdue(job: Job, generation: Generation) -> bool:
    """Whether the parked workers have waited so long that those who still run must be hung."""
    limits = (worker.terms.hung_after for worker in generation.gone.values() if worker.terms)
    limit = min((seconds for seconds in limits if seconds is not None), default=math.inf)
    return generation.recovery is not None and job.now >= generation.recovery.since + limit


def _abandon_in_time(job: Job, generation: Generation) -> None:
    """Workers that never got the training's state would start from nothing, so the job ends.

    A worker that has the state and is only out of reach gets some time to come back.
    """
    began = generation.recovery.since if generation.recovery else 0.0
    absent = [w for w in generation.seats if not w.join and w.presence is not Presence.LEFT]
    grace = job.timing.absence_grace
    if not any(w.alive or job.now < max(w.changed_at, began) + grace for w in absent):
        generation.abandoned = True
        spares.tell_outcome(job, generation, generation.gone.values())


def _candidates(
    job: Job, generation: Generation, claims: roster.RosterChoice, survivors: Sequence[Worker]
) -> Candidates:
    in_doubt = {worker for pair in (*claims.contested, *claims.split_nodes) for worker in pair}
    replacements = [w for w in claims.workers if w.generation is None and w not in in_doubt]
    ready = spares.ready(job)
    replacements = _without_bad_hosts(job, replacements, ready, len(claims.unclaimed))
    doubts = [launches.doubts(job, spare) for spare in ready]
    recovery = generation.recovery
    since = recovery.since if recovery else min(worker.since for worker in survivors)
    return Candidates(
        [w for w in survivors if not (w.on_probation and backoff.is_paused(job, w))],
        [worker for worker in replacements if not backoff.is_paused(job, worker)],
        ready,
        len(generation.seats),
        generation.roster.launch_size,
        seating.slices_of(job, survivors),
        waited=job.now - since,
        may_grow=backoff.may_grow(job),
        hosts=[seat.claim.host for seat in generation.seats],
        best_spares=doubts.count(doubts[0]) if doubts else 0,
    )


def _without_bad_hosts(
    job: Job, replacements: list[Worker], ready: Sequence[Worker], unclaimed: int
) -> list[Worker]:
    """A restarted worker on a host with repeated faults gives way, while good spares are left."""
    good_spares = sum(not job.avoids(spare.claim.host) for spare in ready) if replacements else 0
    allowed = [worker for worker in replacements if not job.hosts.is_cordoned(worker.claim.host)]
    to_spare = good_spares - unclaimed - (len(replacements) - len(allowed))
    avoided = [worker for worker in allowed if job.avoids(worker.claim.host)]
    passed_over = set(avoided[: max(to_spare, 0)])
    return [worker for worker in allowed if worker not in passed_over]


def _choose(job: Job, candidates: Candidates) -> Seating:
    """A rank that keeps failing first is left out, if the job can go on without it at once."""
    failing = {worker for worker in candidates.survivors if backoff.should_give_way(job, worker)}
    others = [worker for worker in candidates.survivors if worker not in failing]
    if failing and not _has_no_state(others):
        waited = math.inf if len(candidates.survivors) == candidates.world_size else 0.0
        rest = replace(candidates, survivors=others, waited=max(waited, candidates.waited))
        if (chosen := seating.choose(rest)).workers:
            for worker in failing:
                backoff.note_given_way(job, worker)
            return chosen
    return seating.choose(candidates)


def _unpin_fixed_meshes(job: Job) -> None:
    """Code that works out a mesh's shape from the world size must be able to define it anew."""
    kept = [pin for pin in job.record.pins.values() if pin.applied or Slices.of(pin.mesh)]
    if len(kept) < len(job.record.pins):
        job.write(DropPins())
        for pin in kept:
            job.write(Pin(pin))
