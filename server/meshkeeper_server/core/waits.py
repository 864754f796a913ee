"""Works out who waits for whom. It only reads the job's state."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import TypeVar

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR
from meshkeeper_proto.protocol.messages import Claim, Phase

from . import roster
from .state import Generation, Group, Job, Worker
from .status import (
    SAMPLE_SIZE,
    Absentee,
    Ask,
    GroupWait,
    JoinWait,
    Launch,
    LaunchStatus,
    RankWait,
    Sample,
    sample,
)
from .steps import Steps, ascending, collect, those

Answer = TypeVar("Answer")

_MOST_GROUPS_FOLLOWED = 64
_SECONDS_CACHED_PER_RANK = 20e-6

_rank_of = attrgetter("claim.rank")


def ranks_of(workers: Iterable[Worker]) -> tuple[int, ...]:
    """As an error carries them."""
    return tuple(sorted(set(map(_rank_of, workers)))[:MAX_RANKS_PER_ERROR])


def ask_of(worker: Worker) -> Ask | None:
    request = worker.request
    return Ask(worker.claim, request.head.identity, request.site) if request else None


def first_ask(group: Group) -> Ask | None:
    return next(map(ask_of, group.waiting.values()), None)


def absentees(workers: Sequence[Worker], group: Group | None = None) -> Sample[Absentee]:
    return sample((_absentee(worker, group) for worker in workers), len(workers))


def _absentee(worker: Worker, group: Group | None) -> Absentee:
    failed = worker.failed
    gave_up_on = (failed.groups[0].identity, failed.error) if failed else None
    holds = group is not None and group in worker.groups and worker.groups[group][1] is Phase.LIVE
    return Absentee(worker.claim, worker.presence, worker.stage, ask_of(worker), gave_up_on, holds)


# ---- For a group


def for_group(job: Job, generation: Generation, group: Group) -> Steps[GroupWait]:
    return _cached(job, group, len(group.members), _for_group(generation, group))


def _for_group(generation: Generation, group: Group) -> Steps[GroupWait]:
    missing = (yield from _missing_members(generation, group)) or (
        yield from those(_members(generation, group), lambda w: w.claim.rank not in group.waiting)
    )
    behind = yield from _root_causes(generation, group, missing)
    idle = yield from those(missing, lambda worker: _awaited(worker) is None)
    return GroupWait(
        group.identity,
        first_ask(group),
        absentees(missing, group),
        sample((_absentee(*pair) for pair in behind.items()), len(behind)).first,
        ranks_of([*idle, *behind] or missing),
    )


def _members(generation: Generation, group: Group) -> Iterable[Worker]:
    return map(generation.seats.__getitem__, group.members)


def _missing_members(generation: Generation, group: Group) -> Steps[list[Worker]]:
    """Leaves out those who asked and gave up: they aren't the cause."""

    def is_missing(worker: Worker) -> bool:
        gave_up = worker.failed and worker.failed.groups[0] is group
        return not gave_up and worker.claim.rank not in group.waiting

    return those(_members(generation, group), is_missing)


def _root_causes(
    generation: Generation, group: Group, missing: Sequence[Worker]
) -> Steps[dict[Worker, Group]]:
    """Follow members that wait for other groups, to the workers who hold those groups up."""
    seen_groups, seen_workers = {group}, set(missing)
    queue = deque(missing)
    found: dict[Worker, Group] = {}
    while queue and len(found) < MAX_RANKS_PER_ERROR and len(seen_groups) < _MOST_GROUPS_FOLLOWED:
        yield 1
        awaited = _awaited(queue.popleft())
        if awaited is None or awaited in seen_groups:
            continue
        seen_groups.add(awaited)
        for worker in (yield from _missing_members(generation, awaited)):
            yield 1
            if worker not in seen_workers:
                seen_workers.add(worker)
                queue.append(worker)
                if _awaited(worker) is None:
                    found[worker] = awaited
    return found


def _awaited(worker: Worker) -> Group | None:
    if worker.request:
        return worker.request.head
    return worker.failed.groups[0] if worker.failed else None


# ---- To join


def of_joiner(job: Job, worker: Worker) -> Steps[RankWait | JoinWait]:
    """What one worker in a lobby is waiting for."""
    launch = worker.launch
    if rival := _rival(job, worker):
        return RankWait(
            worker.claim, launch, rival.claim, (yield from _running_launch(job, launch))
        )
    return (yield from for_lobby(job, lobby_of(job, worker)))


def lobby_of(job: Job, worker: Worker) -> Launch:
    """The launch that a worker would form a generation with: its own, or one that adopts it."""
    own = worker.launch
    adopters = (k for k, lobby in job.lobbies.items() if lobby.survivors and k.without_id() == own)
    return next(adopters, own)


def for_lobby(job: Job, launch: Launch) -> Steps[JoinWait]:
    return _cached(job, launch, launch.world_size, _for_lobby(job, launch))


def _for_lobby(job: Job, launch: Launch) -> Steps[JoinWait]:
    lobby, generation = job.lobbies[launch], job.generation
    choice = yield from roster.choose(launch, job.lobbies, generation)
    running = yield from _running_launch(job, launch)
    holders = dict((yield from collect((seat.claim.rank, seat) for seat in choice.still_running)))
    blocked = yield from those(choice.workers, lambda worker: worker.claim.rank in holders)
    held = yield from collect((worker, holders[worker.claim.rank]) for worker in blocked)
    rivals = [*chain.from_iterable((*held, *choice.contested, *choice.split_nodes))]
    # Those who came and gave up aren't the cause, unless nothing else is.
    missing = tuple((yield from those(choice.unclaimed, lambda rank: rank not in lobby.gave_up)))
    if not (missing or rivals or running):
        missing = tuple(choice.unclaimed)
    seats = generation.seats if generation else []
    had_seats = yield from those(missing, lambda rank: rank < len(seats))
    old_seats = yield from collect(map(seats.__getitem__, had_seats))
    adopted = yield from those(choice.workers, lambda w: w.claim.rank not in lobby.claims)
    taken_in = {launch, *(worker.launch for worker in adopted[:1])}
    others = [other for other in {**lobby.others_seen, **job.lobbies} if other not in taken_in]
    shown = []
    for other in others[:SAMPLE_SIZE]:
        is_there = other in job.lobbies
        shown.append(
            (yield from lobby_status(job, other)) if is_there else lobby.others_seen[other]
        )
    culprits = running.ranks if running else missing or ranks_of(rivals or choice.still_running)
    elastic = yield from those(choice.workers, lambda worker: worker.terms)
    offers = yield from those(job.spares.values(), lambda worker: worker.offer)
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


def lobby_status(job: Job, launch: Launch) -> Steps[LaunchStatus]:
    claims = job.lobbies[launch].claims
    return _launch_status(launch, (claimants[0] for claimants in claims.values()))


def _rival(job: Job, worker: Worker) -> Worker | None:
    if worker.generation:  # It has the rank itself.
        return None
    rank, seats = worker.claim.rank, job.generation.seats if job.generation else []
    if rank < len(seats) and roster.holds_its_rank(seats[rank]):
        return seats[rank]
    return next((w for w in job.lobbies[worker.launch].claims[rank] if w is not worker), None)


def _running_launch(job: Job, ours: Launch) -> Steps[LaunchStatus | None]:
    """The live workers of the current generation, if they are known to be of another launch."""
    seats = job.generation.seats if job.generation else []

    def find() -> Steps[LaunchStatus | None]:
        live = yield from those(seats, roster.holds_its_rank)
        theirs = next((seat.launch for seat in live if seat.has_said_hello), ours)
        if ours in (theirs, theirs.without_id()):
            return None
        return (yield from _launch_status(theirs, live))

    return _cached(job, ("running", ours), len(seats), find())


def _launch_status(launch: Launch, workers: Iterable[Worker]) -> Steps[LaunchStatus]:
    claims = yield from collect(worker.claim for worker in workers)
    hosts = dict.fromkeys((yield from collect(claim.host for claim in claims)))
    ranks = yield from collect(claim.rank for claim in claims)
    return LaunchStatus(launch, (yield from ascending(ranks)), sample(hosts, len(hosts)))


def _pairs(pairs: Sequence[tuple[Worker, Worker]]) -> Sample[tuple[Claim, Claim]]:
    return sample(((one.claim, other.claim) for one, other in pairs), len(pairs))


def _cached(job: Job, key: object, ranks: int, work_out: Steps[Answer]) -> Steps[Answer]:
    """Every waiter of a huge group asks the same, and each answer takes a look at all of them."""
    if ranks < 256:
        return (yield from work_out)
    known = job.recent_waits.get(key)
    if known is None or job.now >= known[0]:
        found = yield from work_out
        job.recent_waits = {k: v for k, v in job.recent_waits.items() if v[0] > job.now}
        known = job.recent_waits[key] = (job.now + ranks * _SECONDS_CACHED_PER_RANK, found)
    answer: Answer = known[1]
    return answer
