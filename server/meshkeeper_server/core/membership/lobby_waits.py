"""Works out whom a worker in a lobby waits for. It only reads the job's state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR
from meshkeeper_proto.protocol.messages import Claim

from ..facts.job_status import (
    SAMPLE_SIZE,
    JoinWait,
    Launch,
    LaunchStatus,
    RankWait,
    Sample,
    sample,
)
from ..groups.waits import absentees, cached, ranks_of
from ..state import Job, Worker
from . import roster


def of_joiner(job: Job, worker: Worker) -> RankWait | JoinWait:
    """What one worker in a lobby is waiting for."""
    launch = worker.launch
    if rival := _rival(job, worker):
        return RankWait(worker.claim, launch, rival.claim, _running_launch(job, launch))
    return for_lobby(job, lobby_of(job, worker))


def lobby_of(job: Job, worker: Worker) -> Launch:
    """The launch that a worker would form a generation with: its own, or one that adopts it."""
    own = worker.launch
    adopters = (k for k, lobby in job.lobbies.items() if lobby.survivors and k.without_id() == own)
    return next(adopters, own)


def for_lobby(job: Job, launch: Launch) -> JoinWait:
    return cached(job, launch, launch.world_size, lambda: _for_lobby(job, launch))


def _for_lobby(job: Job, launch: Launch) -> JoinWait:
    lobby, generation = job.lobbies[launch], job.generation
    choice = roster.choose(launch, job.lobbies, generation)
    running = _running_launch(job, launch)
    holders = dict(tuple((seat.claim.rank, seat) for seat in choice.still_running))
    blocked = [worker for worker in choice.workers if worker.claim.rank in holders]
    held = tuple((worker, holders[worker.claim.rank]) for worker in blocked)
    rivals = [*chain.from_iterable((*held, *choice.contested, *choice.split_nodes))]
    # Those who came and gave up aren't the cause, unless nothing else is.
    missing = tuple([rank for rank in choice.unclaimed if rank not in lobby.gave_up])
    if not (missing or rivals or running):
        missing = tuple(choice.unclaimed)
    seats = generation.seats if generation else []
    had_seats = [rank for rank in missing if rank < len(seats)]
    old_seats = tuple(map(seats.__getitem__, had_seats))
    adopted = [w for w in choice.workers if w.claim.rank not in lobby.claims]
    taken_in = {launch, *(worker.launch for worker in adopted[:1])}
    others = [other for other in {**lobby.others_seen, **job.lobbies} if other not in taken_in]
    shown = []
    for other in others[:SAMPLE_SIZE]:
        is_there = other in job.lobbies
        shown.append(lobby_status(job, other) if is_there else lobby.others_seen[other])
    culprits = running.ranks if running else missing or ranks_of(rivals or choice.still_running)
    elastic = [worker for worker in choice.workers if worker.terms]
    offers = [worker for worker in job.spares.values() if worker.offer]
    return JoinWait(
        launch,
        first=next(iter(lobby.claims.values()))[0].claim,
        missing=missing,
        running_launch=running,
        generation=generation.roster.number if generation else 0,
        in_recovery=generation is not None and generation.recovery is not None,
        old_seats=absentees(old_seats),
        held=_pairs(held),
        contested=_pairs(choice.contested),
        split_nodes=_pairs(choice.split_nodes),
        other_lobbies=sample(shown, len(others)),
        culprits=culprits[:MAX_RANKS_PER_ERROR],
        terms=elastic[0].terms if elastic else None,
        spares=len(offers),
    )


def lobby_status(job: Job, launch: Launch) -> LaunchStatus:
    claims = job.lobbies[launch].claims
    return _launch_status(launch, (claimants[0] for claimants in claims.values()))


def _rival(job: Job, worker: Worker) -> Worker | None:
    if worker.generation:  # It has the rank itself.
        return None
    rank, seats = worker.claim.rank, job.generation.seats if job.generation else []
    if rank < len(seats) and roster.holds_its_rank(seats[rank]):
        return seats[rank]
    return next((w for w in job.lobbies[worker.launch].claims[rank] if w is not worker), None)


def _running_launch(job: Job, ours: Launch) -> LaunchStatus | None:
    """The live workers of the current generation, if they are known to be of another launch."""
    seats = job.generation.seats if job.generation else []

    def find() -> LaunchStatus | None:
        live = list(filter(roster.holds_its_rank, seats))
        theirs = next((seat.launch for seat in live if seat.has_said_hello), ours)
        if ours in (theirs, theirs.without_id()):
            return None
        return _launch_status(theirs, live)

    return cached(job, ("running", ours), len(seats), find)


def _launch_status(launch: Launch, workers: Iterable[Worker]) -> LaunchStatus:
    claims = tuple(worker.claim for worker in workers)
    hosts = dict.fromkeys(tuple(claim.host for claim in claims))
    ranks = tuple(claim.rank for claim in claims)
    return LaunchStatus(launch, tuple(sorted(ranks)), sample(hosts, len(hosts)))


def _pairs(pairs: Sequence[tuple[Worker, Worker]]) -> Sample[tuple[Claim, Claim]]:
    return sample(((one.claim, other.claim) for one, other in pairs), len(pairs))
