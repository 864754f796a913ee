"""Requests for groups: who is granted which instance, and when."""

from __future__ import annotations

from collections.abc import Iterable

from meshkeeper_proto.errors import (
    KINDS,
    InvalidMeshError,
    MeshkeeperError,
    MissingRanksError,
    error_of_kind,
)
from meshkeeper_proto.identity import Identity
from meshkeeper_proto.limits import MAX_GROUPS_PER_WORKER
from meshkeeper_proto.messages import Acquire, Failure, Grant, GroupState, Phase, Spoiled
from meshkeeper_proto.sharing import sharer

from . import explain
from .durable import Tag
from .state import Failed, Fault, Generation, Group, Job, Request, Worker

FAULT_SECONDS = 60.0
"""How long an error waits for members that come late."""

_shared_counts, _shared_state = sharer(), sharer()


def group_for(job: Job, generation: Generation, worker: Worker, identity: Identity) -> Group:
    """The group that a worker names. A new identity's tag is stored here, before any grant."""
    group = generation.groups.get(identity.key)
    if group is None:
        if identity.ranks.highest >= len(generation.seats):
            raise InvalidMeshError(f"{identity} doesn't fit a world of {len(generation.seats)}")
        if identity.key not in job.record.tags:
            job.write(Tag(identity, identity.key))
        members = identity.ranks.sequence()
        member_set = members if isinstance(members, range) else frozenset(members)
        group = Group(identity, job.record.tags[identity.key].name, members, member_set)
        generation.groups[identity.key] = group
        job.history.backends.add(identity.backend)
    if worker.claim.rank not in group.member_set:
        raise InvalidMeshError(f"rank {worker.claim.rank} is no member of {identity}")
    if len(worker.groups) >= MAX_GROUPS_PER_WORKER and group not in worker.groups:
        raise InvalidMeshError(
            f"{worker} has used {MAX_GROUPS_PER_WORKER} distinct groups, which is the limit"
        )
    return group


def on_acquire(job: Job, generation: Generation, worker: Worker, acquire: Acquire) -> None:
    if worker.failed and worker.failed.request == acquire.request:
        # Sent again over a new connection, because the answer was lost.
        job.send(worker, Failure(acquire.request, worker.failed.error))
        return
    cancel(worker)
    wants = [group_for(job, generation, worker, identity) for identity, _ in acquire.wants]
    counts = _shared_counts(tuple([consumed for _, consumed in acquire.wants]))
    if not wants or len(set(wants)) < len(wants):
        raise InvalidMeshError("a request must list one or more groups, once each")
    worker.failed = None
    for group, consumed in zip(wants, counts, strict=True):
        if consumed > group.granted:
            _learn(job, generation, group, consumed, None)
    worker.request = Request(
        acquire.request, wants, counts, acquire.mesh, acquire.turn, acquire.site, job.now
    )
    if conflict := generation.conflict(acquire.mesh, acquire.turn, job.now):
        fail(job, worker, conflict)
    else:
        _advance(job, generation, [worker])


def on_state(job: Job, generation: Generation, worker: Worker, state: GroupState) -> Group:
    """Take a worker's word on what became of its latest instance of a group."""
    group = group_for(job, generation, worker, state.identity)
    before = worker.groups.get(group)
    if before and state.consumed < before[0]:
        return group  # It crossed a newer grant on the way.
    set_phase(generation, worker, group, (state.consumed, state.phase))
    error = None
    if state.phase is Phase.FAILED:
        kind, _, text = state.reason.partition(": ")
        headline = f"{worker} failed to build {group.identity}: {state.reason}"
        if kind in KINDS:  # The other members get the kind of error that this one got.
            headline = f"{worker} failed to build a group: {text}"
        error = error_of_kind(kind, explain.message(job, headline, []))
    if state.consumed > group.granted:
        _learn(job, generation, group, state.consumed, error)
    if error and state.consumed == group.granted:
        spoil(job, generation, group, error)
    elif group.spoiled:
        _tell_spoiled(job, generation, worker, group)
    if state.phase is Phase.LIVE:
        _count(job, generation, group, built=before is not None and before[1] is Phase.BUILDING)
    return group


def set_phase(
    generation: Generation, worker: Worker, group: Group, state: tuple[int, Phase] | None
) -> None:
    if before := worker.groups.get(group):
        group.building -= before[1] is Phase.BUILDING
        group.live -= before[1] is Phase.LIVE
    if state:
        worker.groups[group] = _shared_state(state)
        if state[1] is Phase.LIVE:
            group.live += 1
        elif state[1] is Phase.BUILDING:
            group.building += 1
            generation.open[group] = None
    elif before:
        del worker.groups[group]


def spoil(job: Job, generation: Generation, group: Group, error: MeshkeeperError) -> None:
    """Use up the latest instance for all members, and stop those who are still building it."""
    if group.spoiled is None:
        group.spoiled = error
        job.note_error(error)
        unfinished = ((group.granted, Phase.BUILDING), (group.granted, Phase.FAILED))
        for rank in group.members:
            worker = generation.seats[rank]
            _tell_spoiled(job, generation, worker, group)
            # The rest of its request would only stand in the way of a quicker member's retry.
            if worker.request and worker.groups.get(group) in unfinished:
                fail(job, worker, error)


def withdraw(job: Job, generation: Generation, worker: Worker) -> None:
    """End a request whose deadline has passed."""
    assert worker.request
    waited = job.now - worker.request.since
    wait = explain.group_wait(job, generation, worker.request.head)
    text = explain.message(job, f"{job.name} waited {waited:.0f} s for {wait}", [])
    fail(job, worker, MissingRanksError(text))


def cancel(worker: Worker) -> None:
    if worker.request:
        worker.request.head.waiting.pop(worker.claim.rank, None)
        worker.request = None


def fail(job: Job, worker: Worker, error: MeshkeeperError) -> None:
    request = worker.request
    assert request
    cancel(worker)
    worker.failed = Failed(request.id, error, tuple(request.wants), job.now)
    job.refuse(worker, request.id, error)


def fail_together(job: Job, workers: Iterable[Worker], fault: Fault) -> None:
    """Fail requests, and with them everyone who waits, or soon will, for what they listed."""
    stack = list(workers)
    while stack:
        worker = stack.pop()
        if worker.request:
            for group in worker.request.wants:
                if group.fault is not fault:
                    group.fault = fault
                    stack += group.waiting.values()
            fault.told.add(worker.claim.rank)
            fail(job, worker, fault.error)


def _advance(job: Job, generation: Generation, queue: list[Worker]) -> None:
    """Grant to each worker whatever heads its list and can be granted, and so on."""
    faulted: list[tuple[Worker, Fault]] = []

    def grant(worker: Worker, group: Group, what: Grant) -> None:
        request = worker.request
        assert request
        job.send_grant(worker, request, what)
        set_phase(generation, worker, group, (group.granted, Phase.BUILDING))
        del request.wants[0]
        if request.wants:
            queue.append(worker)
        else:
            worker.request = None
            job.effects.latencies["acquire"].append(job.now - request.since)

    while queue:
        worker = queue.pop()
        request = worker.request
        assert request
        group = request.wants[0]
        if _already_granted(group, request.consumed[-len(request.wants)]):
            grant(worker, group, Grant(group.identity.key, group.tag, group.granted - 1))
            continue
        fault = group.fault
        if fault and job.now < fault.until and worker.claim.rank not in fault.told:
            faulted.append((worker, fault))
            continue
        group.waiting[worker.claim.rank] = worker
        generation.open[group] = None
        if len(group.waiting) == len(group.members):
            instance = Grant(group.identity.key, group.tag, group.granted)
            members, group.waiting = group.waiting, {}
            group.granted += 1
            group.spoiled = group.fault = None
            for member in members.values():
                grant(member, group, instance)

    for worker, fault in faulted:
        fail_together(job, [worker], fault)
    job.unreviewed = True


def _already_granted(group: Group, consumed: int) -> bool:
    """Whether other members have the instance that a worker lacks, and may be building it.

    They won't ask again. This worker timed out just then, or a dying leader told only them.
    """
    return consumed < group.granted and group.spoiled is None


def _learn(
    job: Job, generation: Generation, group: Group, granted: int, spoiled: MeshkeeperError | None
) -> None:
    """A worker knows of an instance that an earlier leader granted."""
    group.granted, group.spoiled = granted, None
    if spoiled:
        spoil(job, generation, group, spoiled)
    elif group.waiting:
        waiters, group.waiting = group.waiting, {}
        _advance(job, generation, list(reversed(waiters.values())))


def _tell_spoiled(job: Job, generation: Generation, worker: Worker, group: Group) -> None:
    assert group.spoiled
    if worker.groups.get(group) in ((group.granted, Phase.BUILDING), (group.granted, Phase.LIVE)):
        key, n = group.identity.key, group.granted - 1
        job.send(worker, Spoiled(generation.roster.id, key, n, group.spoiled))


def _count(job: Job, generation: Generation, group: Group, built: bool) -> None:
    if built and group.counted < group.granted:
        group.counted = group.granted
        job.history.built += 1
    if group.identity.key in generation.inherited:
        generation.inherited.remove(group.identity.key)
        # The default group is the one that is live without a grant.
        if built or group.granted == 0:
            job.history.rebuilt += 1
        else:
            job.history.kept += 1
