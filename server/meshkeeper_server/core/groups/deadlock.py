"""Ends the requests that won't be granted: behind a cycle or a lost worker, or out of time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshkeeper_proto.errors import (
    MeshkeeperError,
)
from meshkeeper_proto.protocol.messages import Phase

from ..facts.job_status import GroupWait, sample
from ..state import Fault, Generation, Group, Job, Worker
from ..wording import errors
from . import grants, waits


def review(job: Job, generation: Generation) -> int:
    """Fail what is stuck for good. Returns how many ranks it had to look at."""
    if generation.gone or not job.is_behind:
        generation.open = {g: None for g in generation.open if g.waiting or g.building}
    if generation.gone:
        for group in list(generation.open):
            _check_members(job, generation, group)
    if job.is_behind:  # A huge job's search is slow, and a cycle will still be there afterwards.
        job.unreviewed = True
        return len(generation.open)
    looked = len(generation.open)
    cleared: set[Group] = set()
    for group in generation.awaited():
        looked += len(group.members)
        while group.waiting and (cycle := _find_cycle(generation, group, cleared)):
            _fail(job, cycle, _failed_build(cycle) or _mismatch(job, cycle))
    return looked


def withdraw(job: Job, generation: Generation, worker: Worker) -> None:
    """End a request whose deadline has passed."""
    assert worker.request
    group, waited = worker.request.head, job.now - worker.request.since
    wait = waits.for_group(job, generation, group)
    # A timeout can be shorter than a lost member's grace.
    gone = tuple(rank for rank in wait.culprits if rank in generation.gone)
    wait = replace(wait, culprits=gone or wait.culprits)
    grants.fail(job, worker, errors.group_timed_out(job.name, waited, wait, is_lost=bool(gone)))


def _check_members(job: Job, generation: Generation, group: Group) -> None:
    gone = [generation.gone[rank] for rank in group.members if rank in generation.gone]
    if not gone:
        return
    built = ((group.granted, Phase.LIVE), (group.granted, Phase.RELEASED))
    # A member that left after it had built its part doesn't fail those who are still finishing.
    unbuilt = [worker for worker in gone if worker.groups.get(group) not in built]
    if group.building and unbuilt and not group.spoiled:
        is_certain = not all(worker.presumed_dead for worker in unbuilt)
        if is_certain or _grace_is_over(job, generation, unbuilt, group.granted_at):
            lost = _lost(job, generation, group, unbuilt)
            (grants.spoil if is_certain else grants.doubt)(job, generation, group, lost)
    if group.waiting:
        waiters = list(group.waiting.values())
        assert waiters[0].request
        since = waiters[0].request.since
        if cause := _shared_cause(group, since, gone):
            _fail(job, waiters, cause)
        elif not all(worker.presumed_dead for worker in gone):
            _fail(job, waiters, _lost(job, generation, group, gone))
        elif _grace_is_over(job, generation, gone, since):
            # Not kept for members that ask later: by then the lost one may be back.
            error = _lost(job, generation, group, gone)
            grants.fail_together(job, waiters, Fault(error, until=job.now))


def _grace_is_over(job: Job, generation: Generation, lost: Sequence[Worker], since: float) -> bool:
    """Whether lost members have had their time to come back, counted from when they were needed.

    A rank that was paused for long is lost. When it wakes, it finishes its collective, and its
    peers may ask for their next group a moment before it has reconnected. One whose sidecar
    is still there has no network to wait for.
    """
    grace = job.timing.reconnect_grace
    if any(worker.reported_dead for worker in lost):
        grace = min(grace, job.timing.sidecar_grace)
    if generation.recovery or job.now >= since + grace:
        return True
    job.unreviewed = True
    return False


def _shared_cause(group: Group, since: float, gone: Sequence[Worker]) -> MeshkeeperError | None:
    """The error that made the gone members leave, if they had waited for this group too.

    Blaming them would hide the real culprit, whom that error names.
    """
    together = all(w.failed and group in w.failed.groups and w.failed.at >= since for w in gone)
    return gone[0].failed.error if together and gone[0].failed else None


def _fail(job: Job, workers: list[Worker], error: MeshkeeperError) -> None:
    grants.fail_together(job, workers, Fault(error, job.now + grants.FAULT_SECONDS))


def _lost(
    job: Job, generation: Generation, group: Group, gone: Sequence[Worker]
) -> MeshkeeperError:
    # One that left after its own request for this group had failed is not the cause.
    to_blame = [w for w in gone if not (w.failed and group in w.failed.groups)]
    culprits = waits.ranks_of(to_blame or gone)
    wait = GroupWait(group.identity, waits.first_ask(group), waits.absentees(gone), (), culprits)
    return errors.members_gone(job.name, wait, in_recovery=generation.recovery is not None)


def _find_cycle(generation: Generation, start: Group, cleared: set[Group]) -> list[Worker]:
    """Workers of which each waits for a group that needs the next. A cycle can be of any length."""
    if start in cleared:
        return []
    path: dict[Group, int] = {start: 0}
    stack = [(start, _busy_members(generation, start))]
    via: list[Worker] = []
    while stack:
        group, members = stack[-1]
        worker = next(members, None)
        if worker is None:
            cleared.add(group)
            del path[group]
            stack.pop()
            del via[-1:]
            continue
        assert worker.request
        head = worker.request.head
        if head in path:
            return [*via[path[head] :], worker]
        if head not in cleared:
            path[head] = len(stack)
            stack.append((head, _busy_members(generation, head)))
            via.append(worker)
    return []


def _busy_members(generation: Generation, group: Group) -> Iterator[Worker]:
    seats, waiting = generation.seats, group.waiting
    return (seats[rank] for rank in group.members if rank not in waiting and seats[rank].request)


def _failed_build(cycle: list[Worker]) -> MeshkeeperError | None:
    """The real cause, if some members ask for a group again while others have gone on."""
    return next(
        (w.request.head.spoiled for w in cycle if w.request and w.request.head.spoiled), None
    )


def _mismatch(job: Job, cycle: list[Worker]) -> MeshkeeperError:
    needed = (worker.claim.rank for worker in [*cycle[1:], cycle[0]])
    steps = zip(filter(None, map(waits.ask_of, cycle)), needed, strict=True)
    return errors.mismatch(job.name, sample(steps, len(cycle)), waits.ranks_of(cycle))
