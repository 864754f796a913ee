"""Lobbies, where workers wait until every rank is claimed, and the generations that they form."""

from __future__ import annotations

import hashlib
import struct

from meshkeeper_proto.errors import DuplicateRankError, MissingRanksError, RankLostError
from meshkeeper_proto.messages import DISMISSED, Failure, Join, Joined

from . import explain
from .durable import Activity, DropPins, Roster
from .state import Generation, Job, Lobby, Worker


def enter(job: Job, worker: Worker, join: Join) -> None:
    worker.join, worker.since = join, job.now
    key = _key(worker)
    lobby = job.lobbies.get(key) or job.lobbies.setdefault(key, Lobby())
    lobby.claims.setdefault(worker.claim.rank, []).append(worker)
    lobby.gave_up.discard(worker.claim.rank)
    job.unreviewed = True


def leave(job: Job, worker: Worker) -> None:
    if worker.join is None:
        return
    worker.join = None
    lobby = job.lobbies[_key(worker)]
    claimants = lobby.claims[worker.claim.rank]
    claimants.remove(worker)
    if not claimants:
        del lobby.claims[worker.claim.rank]
    if not lobby.claims:
        del job.lobbies[_key(worker)]
    job.unreviewed = True


def progress(job: Job, worker: Worker) -> str:
    if holder := explain.live_holder(job, job.lobbies[_key(worker)], worker):
        return f"{job.name} waits for {holder} to go: this process claims the same rank"
    return f"{job.name} waits for {explain.join_wait(job, _key(worker))}"


def withdraw(job: Job, worker: Worker) -> None:
    """End a join whose deadline has passed."""
    assert worker.join
    lobby = job.lobbies[_key(worker)]
    waited = f"{job.name} waited {job.now - worker.since:.0f} s"
    advice = "Stop the other process, or give this launch a job name of its own."
    if holder := explain.live_holder(job, lobby, worker):
        kind: type[DuplicateRankError | MissingRanksError] = DuplicateRankError
        headline = f"{waited} for rank {worker.claim.rank}, which another live process holds:"
        text = explain.message(job, headline, [f"{holder} holds it", f"{worker} claims it"], advice)
    else:
        complete = len(lobby.claims) == worker.claim.world_size
        kind = DuplicateRankError if complete else MissingRanksError
        wait = explain.join_wait(job, _key(worker))
        advice = advice if complete else "Every rank of the world must join."
        text = explain.message(job, f"{waited} for {wait}", [], advice)
        lobby.gave_up.add(worker.claim.rank)
    job.refuse(worker, worker.join.request, kind(text))
    leave(job, worker)


def review(job: Job) -> int:
    """Form a generation if one is complete. Returns how many ranks it had to look at."""
    looked = 0
    for key, lobby in job.lobbies.items():
        if len(lobby.claims) == key[0]:
            workers = [lobby.claims[rank][0] for rank in range(key[0])]
            if not (job.generation and any(explain.live_holder(job, lobby, w) for w in workers)):
                _form(job, workers)
                return 0
            looked += key[0]
    return looked


def announce(job: Job, worker: Worker, roster: Roster, request: int) -> None:
    job.send(
        worker, Joined(request, roster.id, roster.number, roster.store_address, roster.recovered)
    )


def dismiss(job: Job, worker: Worker) -> None:
    """Tell a worker that its generation is not the job's latest."""
    roster = job.record.roster
    if roster:
        cause = f"generation {roster.number} of {job.name} has taken the place of this worker's"
    else:
        cause = f"the coordinator has no record of {job.name}: it was deleted, or the store changed"
    advice = "The worker's groups still work, but it can get no new ones until it is restarted."
    job.send(
        worker, Failure(DISMISSED, RankLostError(explain.message(job, f"{cause}.", [], advice)))
    )


def _form(job: Job, workers: list[Worker]) -> None:
    old, last = job.generation, job.record.roster
    number = last.number + 1 if last else 1
    ids = tuple(worker.id for worker in workers)
    # Workers' ids are random, so this is too, and the core needs no randomness of its own.
    digest = hashlib.sha256(struct.pack(f"<dQ{len(ids)}Q", job.now, number, *ids))
    assert workers[0].join
    roster = Roster(
        digest.hexdigest()[:16],
        number,
        workers[0].join.store_address,
        any(worker.recovering for worker in workers),
        ids,
        tuple(worker.claim.host for worker in workers),
        tuple(worker.claim.pid for worker in workers),
    )
    if not roster.recovered:
        job.write(DropPins())
    job.write(roster)
    job.write(Activity(True, job.now))
    generation = job.generation = Generation(roster, workers)
    for worker in workers:
        assert worker.join
        announce(job, worker, roster, worker.join.request)
        job.effects.latencies["join"].append(job.now - worker.since)
        leave(job, worker)
        job.newcomers.pop(worker.id, None)
        worker.generation, worker.groups, worker.failed = generation, {}, None
        worker.standing = worker.parked = worker.recovering = False
    job.newcomers = dict(job.newcomers)  # An emptied table keeps its size.
    if old:
        if roster.recovered:
            held = {key for key, group in old.groups.items() if group.live or group.orphaned}
            generation.inherited = old.inherited | held
        for seat in old.seats:
            if seat.generation is old:
                _unseat(job, seat)


def _unseat(job: Job, seat: Worker) -> None:
    seat.generation = seat.request = seat.failed = None
    seat.groups = {}
    if seat.link:
        job.newcomers[seat.id] = seat
        if not seat.parked:
            dismiss(job, seat)
    elif seat.alive:
        job.history.lost.append((job.now, f"{seat} was lost, and replaced"))


def _key(worker: Worker) -> tuple[int, str]:
    return worker.claim.world_size, worker.claim.run_id
