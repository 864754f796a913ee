"""Requests for groups: who is granted which instance, and when.

Building a group blocks until all its members take part, so a worker must not start alone. A request
lists the groups that a worker wants, in order, and the worker waits for the first, the request's
head. When a group heads the requests of all its members, they are all granted its next instance.

Instances are numbered from 0. `Group.granted` counts those that were granted, and a worker's
`consumed` counts those that it has been given. A failed build spoils its instance for all members.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meshkeeper_proto.errors import (
    MeshkeeperError,
)
from meshkeeper_proto.limits import MAX_GROUPS_PER_WORKER
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.interning import interner
from meshkeeper_proto.protocol.messages import Acquire, Failure, Grant, GroupState, Phase, Spoiled

from ..durable import Tag
from ..events import EventKind
from ..state import Failed, Fault, Generation, Group, Job, Request, Worker
from ..wording import errors
from .members import members_of

FAULT_SECONDS = 60.0
"""How long an error waits for members that come late."""

_intern_counts, _intern_state = interner(), interner()
# Looking up an enum's member is slow in Python 3.11, and each rank needs these some forty times.
_BUILDING, _LIVE, _FAILED = Phase.BUILDING, Phase.LIVE, Phase.FAILED


def check_wants(generation: Generation, worker: Worker, identities: Sequence[Identity]) -> None:
    """Refuse a request before anything of it is stored."""
    if not identities or len({identity.key for identity in identities}) < len(identities):
        raise errors.malformed_request()
    new, rank = 0, worker.claim.rank
    for identity in identities:
        group = generation.groups.get(identity.key)
        if group is None and identity.ranks.highest >= len(generation.seats):
            raise errors.outside_the_world(identity, len(generation.seats))
        if rank not in (group.member_set if group else members_of(identity.ranks)[1]):
            raise errors.no_member(rank, identity)
        new += group not in worker.groups
    if len(worker.groups) + new > MAX_GROUPS_PER_WORKER:
        raise errors.too_many_groups(worker.claim)


def _group_for(
    job: Job, generation: Generation, identity: Identity, mesh: str = "", site: str = ""
) -> Group:
    """A new identity's tag is stored here, before any grant."""
    group = generation.groups.get(identity.key)
    if group is None:
        if identity.key not in job.record.tags:
            job.write(Tag(identity, identity.key, mesh, site))
        group = Group(identity, job.record.tags[identity.key].name, *members_of(identity.ranks))
        group.mesh, group.site = mesh, site
        generation.groups[identity.key] = group
        job.history.backends.add(identity.backend)
    return group


def on_acquire(job: Job, generation: Generation, worker: Worker, acquire: Acquire) -> None:
    """Take a request whose groups have passed `check_wants`."""
    if worker.failed and worker.failed.request == acquire.request:
        # Sent again over a new connection, because the answer was lost.
        job.send(worker, Failure(acquire.request, worker.failed.error))
        return
    cancel(worker)
    mesh, site = acquire.mesh, acquire.site
    wants = [_group_for(job, generation, identity, mesh, site) for identity, _ in acquire.wants]
    counts = _intern_counts(tuple([consumed for _, consumed in acquire.wants]))
    failed, worker.failed, tried_at = worker.failed, None, job.now
    if failed and failed.may_be_retried(job.now) and failed.groups[0] in wants:
        tried_at = failed.first_tried_at
    for group, consumed in zip(wants, counts, strict=True):
        if consumed > group.granted:
            _learn(job, generation, group, consumed)
    worker.request = Request(
        acquire.request, wants, counts, acquire.mesh, acquire.turn, acquire.site, job.now, tried_at
    )
    if conflict := generation.conflict(acquire.mesh, acquire.turn, job.now):
        fail(job, worker, conflict)
    else:
        _advance(job, generation, [worker])


def on_state(job: Job, generation: Generation, worker: Worker, state: GroupState) -> Group:
    """Record a worker's report on its latest instance of a group."""
    group = generation.groups.get(state.identity.key)
    before = worker.groups.get(group) if group else None
    if group is None or before is None:
        check_wants(generation, worker, [state.identity])
        group = _group_for(job, generation, state.identity)
    if before and state.consumed < before[0]:
        return group  # The report was sent before a newer grant arrived.
    set_phase(generation, worker, group, (state.consumed, state.phase))
    error = errors.build_failed(worker.claim, state) if state.phase is _FAILED else None
    if state.consumed > group.granted:
        _learn(job, generation, group, state.consumed, is_spoiled=error is not None)
    if error and state.consumed == group.granted:
        spoil(job, generation, group, group.doubt.error if group.doubt else error, worker)
    elif group.spoiled:
        _tell_spoiled(job, generation, worker, group)
    elif group.doubt:  # The notice may have been lost with a connection.
        group.doubt.told.discard(worker.claim.rank)
    if state.phase is _LIVE:
        # Gloo connects as it is built.
        if state.consumed == group.granted and (
            state.connected or group.identity.backend == "gloo"
        ):
            group.connected = group.granted + 1
        _count(job, generation, group, built=before is not None and before[1] is _BUILDING)
    return group


def set_phase(
    generation: Generation, worker: Worker, group: Group, state: tuple[int, Phase] | None
) -> None:
    if before := worker.groups.get(group):
        group.building -= before[1] is _BUILDING
        group.live -= before[1] is _LIVE
    if state:
        worker.groups[group] = _intern_state(state)
        if state[1] is _LIVE:
            group.live += 1
        elif state[1] is _BUILDING:
            group.building += 1
            generation.open[group] = None
    elif before:
        del worker.groups[group]


def spoil(
    job: Job, generation: Generation, group: Group, error: MeshkeeperError, *reporters: Worker
) -> None:
    """Mark the latest instance as failed for all members, and stop those still building it."""
    if group.spoiled is None:
        group.spoiled = error
        job.note_error(error)
        job.note(EventKind.BUILD_FAILED, error.ranks, error=error)
        unfinished = ((group.granted, _BUILDING), (group.granted, _FAILED))
        members = (generation.seats[rank] for rank in group.members)
        for worker in members if group.building else reporters:
            _tell_spoiled(job, generation, worker, group)
            # The rest of its request would only stand in the way of a quicker member's retry.
            if worker.request and worker.groups.get(group) in unfinished:
                fail(job, worker, error)


def doubt(job: Job, generation: Generation, group: Group, error: MeshkeeperError) -> None:
    """Let the builders stop waiting for a member that the coordinator can't reach.

    That member may reach its peers all the same, and then the group is good. So nothing is spoiled
    here. A builder that does give up reports a failed build, which spoils the instance.
    """
    group.doubt = group.doubt or Fault(error, job.now)
    notice = Spoiled(generation.roster.id, group.identity.key, group.granted - 1, error, True)
    for rank in group.members:
        worker = generation.seats[rank]
        is_building = worker.groups.get(group) == (group.granted, _BUILDING)
        if is_building and rank not in group.doubt.told:
            group.doubt.told.add(rank)
            job.send(worker, notice)


def cancel(worker: Worker) -> None:
    if worker.request:
        worker.request.head.waiting.pop(worker.claim.rank, None)
        worker.request = None


def fail(job: Job, worker: Worker, error: MeshkeeperError) -> None:
    request = worker.request
    assert request
    cancel(worker)
    worker.failed = Failed(request.id, error, tuple(request.wants), job.now, request.first_tried_at)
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
        group.granted_at = job.now
        set_phase(generation, worker, group, (group.granted, _BUILDING))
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
            group.spoiled = group.fault = group.doubt = None
            for member in members.values():
                grant(member, group, instance)

    for worker, fault in faulted:
        fail_together(job, [worker], fault)
    job.unreviewed = True


def _already_granted(group: Group, consumed: int) -> bool:
    """The second grant rule: whether other members have the instance that this worker lacks.

    The first rule grants an instance when all members ask for it. But a grant can reach only some
    of them: a leader dies while it answers, or one member times out just as the last one asks.
    Those who have it are building, and will never ask again, so under the first rule alone the
    others would wait for ever. They get that same instance at once instead.
    """
    return consumed < group.granted and group.spoiled is None


def _learn(
    job: Job, generation: Generation, group: Group, granted: int, is_spoiled: bool = False
) -> None:
    """A worker knows of an instance that an earlier leader granted."""
    group.granted, group.spoiled, group.doubt = granted, None, None
    if group.waiting and not is_spoiled:
        waiters, group.waiting = group.waiting, {}
        _advance(job, generation, list(reversed(waiters.values())))


def _tell_spoiled(job: Job, generation: Generation, worker: Worker, group: Group) -> None:
    assert group.spoiled
    if worker.groups.get(group) in ((group.granted, _BUILDING), (group.granted, _LIVE)):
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
