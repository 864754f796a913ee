"""Says who waits for whom, in errors, in progress logs and for `describe`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from meshkeeper_proto.messages import Phase
from meshkeeper_proto.ranks import name_ranks

from .state import Generation, Group, Job, Lobby, Presence, Worker

MOST_LINES = 8
_SECONDS_CACHED_PER_RANK = 20e-6


def message(job: Job, headline: str, details: Iterable[str], advice: str = "") -> str:
    hint = f"See `meshkeeper describe {job.name}`."
    return "\n".join([headline, *indent(details), f"{advice} {hint}".lstrip()])


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def capped(lines: Iterable[str], total: int) -> list[str]:
    shown = list(islice(lines, MOST_LINES))
    return [*shown, f"and {total - len(shown)} more"] if total > len(shown) else shown


def absence(worker: Worker) -> str | None:
    """Why a worker can't ask for anything, if it can't."""
    match worker.presence:
        case Presence.LOST:
            return "was lost"
        case Presence.LEFT:
            return "has left the job"
        case Presence.DISCONNECTED:
            return "is disconnected"
    if worker.parked:
        return "has called recover()" if worker.recovering else "has gone back to join again"
    return None


def first_asked(group: Group) -> list[str]:
    """The line that names a group's first waiter and call site, if it has a waiter."""
    first = next(iter(group.waiting.values()), None)
    if first is None:
        return []
    assert first.request
    return [f"first asked by rank {first.claim.rank} at {first.request.site}"]


def group_wait(job: Job, generation: Generation, group: Group) -> str:
    """What a group is waiting for, to follow "waits for"."""
    return _cached(job, group, len(group.members), lambda: _group_wait(generation, group))


def missing_members(generation: Generation, group: Group) -> list[Worker]:
    """Leaves out those who asked and gave up: they aren't the cause."""
    absent = (generation.seats[rank] for rank in group.members if rank not in group.waiting)
    return [w for w in absent if not (w.failed and w.failed.groups[0] is group)]


def _group_wait(generation: Generation, group: Group) -> str:
    missing = missing_members(generation, group) or [
        generation.seats[rank] for rank in group.members if rank not in group.waiting
    ]
    size = len(group.members)
    lines = capped((f"{w} {_doing(w, group)}" for w in missing), len(missing))
    lines += _root_causes(generation, group, missing[:MOST_LINES])
    lines += first_asked(group)
    headline = f"{group.identity}; {size - len(missing)} of {size} asked for it."
    return "\n".join([headline, *indent(lines)])


def _root_causes(generation: Generation, group: Group, missing: Sequence[Worker]) -> list[str]:
    """Follow members that wait for other groups, to the workers who hold everything up."""
    seen_groups, seen_workers = {group}, set(missing)
    queue = deque(missing)
    lines: list[str] = []
    while queue and len(lines) < MOST_LINES and len(seen_groups) < 64:
        awaited = _awaited(queue.popleft())
        if awaited is None or awaited in seen_groups:
            continue
        seen_groups.add(awaited)
        for worker in missing_members(generation, awaited)[:MOST_LINES]:
            if worker not in seen_workers:
                seen_workers.add(worker)
                queue.append(worker)
                if _awaited(worker) is None:
                    lines.append(f"behind that, {worker} {_doing(worker, awaited)}")
    return lines[:MOST_LINES]


def _awaited(worker: Worker) -> Group | None:
    if worker.request:
        return worker.request.head
    return worker.failed.groups[0] if worker.failed else None


def _doing(worker: Worker, group: Group) -> str:
    if reason := absence(worker):
        return reason
    if request := worker.request:
        return f"waits for {request.head.identity}, asked at {request.site}"
    if failed := worker.failed:
        return f"gave up on {failed.groups[0].identity}, with a {type(failed.error).__name__}"
    if group in worker.groups and worker.groups[group][1] is Phase.LIVE:
        return "still holds the group from before; every member must release it"
    return "is connected but has not asked"


def live_holder(job: Job, lobby: Lobby, worker: Worker) -> Worker | None:
    """The other live process that has the rank which a worker claims."""
    rank = worker.claim.rank
    if job.generation and rank < len(job.generation.seats):
        seat = job.generation.seats[rank]
        if seat is not worker and seat.alive and not _replaceable(job.generation, seat):
            return seat
    first = lobby.claims[rank][0]
    return first if first is not worker else None


def _replaceable(generation: Generation, seat: Worker) -> bool:
    # Its connection broke and its peers are recovering: a grace would only slow the restart.
    return generation.recovery is not None and seat.link is None and seat.epoch > 0


def join_wait(job: Job, key: tuple[int, str]) -> str:
    """What a lobby is waiting for, to follow "waits for"."""
    return _cached(job, key, key[0], lambda: _join_wait(job, key))


def _join_wait(job: Job, key: tuple[int, str]) -> str:
    lobby, world_size = job.lobbies[key], key[0]
    missing = [r for r in range(world_size) if r not in lobby.claims and r not in lobby.gave_up]
    missing = missing or [r for r in range(world_size) if r not in lobby.claims]
    lines = [f"{name_ranks(missing)} did not join"] if missing else []
    if job.generation:
        seats = [job.generation.seats[r] for r in missing if r < len(job.generation.seats)]
        lines += capped((_old_seat(job.generation, seat) for seat in seats), len(seats))
    claimants = (worker for workers in lobby.claims.values() for worker in workers)
    pairs = [(w, holder) for w in claimants if (holder := live_holder(job, lobby, w))]
    lines += capped((f"{w} waits for its rank: {h} still has it" for w, h in pairs), len(pairs))
    others = [other for other in job.lobbies if other != key]
    lines += capped((_other_lobby(job, key, other) for other in others), len(others))
    if lobby.claims:
        lines.append(f"first to join was {next(iter(lobby.claims.values()))[0]}")
    headline = f"its workers to join; {world_size - len(missing)} of {world_size} came."
    return "\n".join([headline, *indent(lines)])


def _old_seat(generation: Generation, seat: Worker) -> str:
    if not seat.alive or seat.link is None:
        return f"{seat} {absence(seat)}, and no replacement has come"
    still = f"{seat} still runs in generation {generation.roster.number}"
    return f"{still} and has not called recover()" if generation.recovery else still


def _other_lobby(job: Job, ours: tuple[int, str], theirs: tuple[int, str]) -> str:
    who = name_ranks(sorted(job.lobbies[theirs].claims))
    if theirs[0] != ours[0]:
        return f"{who} came with a world size of {theirs[0]}, not {ours[0]}"
    return f"{who} came with MESHKEEPER_RUN_ID {theirs[1]!r}, not {ours[1]!r}"


def _cached(job: Job, key: object, ranks: int, explain: Callable[[], str]) -> str:
    if ranks < 256:
        return explain()
    until, text = job.explanations.get(key, (0.0, ""))
    if job.now >= until:
        job.explanations = {k: v for k, v in job.explanations.items() if v[0] > job.now}
        text = explain()
        job.explanations[key] = (job.now + ranks * _SECONDS_CACHED_PER_RANK, text)
    return text
