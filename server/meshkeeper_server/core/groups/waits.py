"""Works out whom a request for a group waits for. It only reads the job's state."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR
from meshkeeper_proto.protocol.messages import Phase

from ..facts.job_status import (
    Absentee,
    Ask,
    GroupWait,
    Sample,
    sample,
)
from ..state import Generation, Group, Job, Worker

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


def for_group(job: Job, generation: Generation, group: Group) -> GroupWait:
    return cached(job, group, len(group.members), lambda: _for_group(generation, group))


def _for_group(generation: Generation, group: Group) -> GroupWait:
    missing = missing_members(generation, group) or [
        w for w in _members(generation, group) if w.claim.rank not in group.waiting
    ]
    behind = _root_causes(generation, group, missing)
    idle = [worker for worker in missing if _awaited(worker) is None]
    return GroupWait(
        group.identity,
        first_ask(group),
        absentees(missing, group),
        sample((_absentee(*pair) for pair in behind.items()), len(behind)).first,
        ranks_of([*idle, *behind] or missing),
    )


def _members(generation: Generation, group: Group) -> Iterable[Worker]:
    return map(generation.seats.__getitem__, group.members)


def missing_members(generation: Generation, group: Group) -> list[Worker]:
    """Leaves out those who asked and gave up: they aren't the cause."""

    def is_missing(worker: Worker) -> bool:
        gave_up = worker.failed and worker.failed.groups[0] is group
        return not gave_up and worker.claim.rank not in group.waiting

    return list(filter(is_missing, _members(generation, group)))


def _root_causes(
    generation: Generation, group: Group, missing: Sequence[Worker]
) -> dict[Worker, Group]:
    """Follow members that wait for other groups, to the workers who hold those groups up."""
    seen_groups, seen_workers = {group}, set(missing)
    queue = deque(missing)
    found: dict[Worker, Group] = {}
    while queue and len(found) < MAX_RANKS_PER_ERROR and len(seen_groups) < _MOST_GROUPS_FOLLOWED:
        awaited = _awaited(queue.popleft())
        if awaited is None or awaited in seen_groups:
            continue
        seen_groups.add(awaited)
        for worker in missing_members(generation, awaited):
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


def cached(job: Job, key: object, ranks: int, work_out: Callable[[], Answer]) -> Answer:
    """Every waiter of a huge group asks the same, and each answer takes a look at all of them."""
    if ranks < 256:
        return work_out()
    known = job.recent_waits.get(key)
    if known is None or job.now >= known[0]:
        found = work_out()
        job.recent_waits = {k: v for k, v in job.recent_waits.items() if v[0] > job.now}
        known = job.recent_waits[key] = (job.now + ranks * _SECONDS_CACHED_PER_RANK, found)
    answer: Answer = known[1]
    return answer
