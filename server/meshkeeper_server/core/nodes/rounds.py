"""Carries out the policy's decisions, and starts a launch once it has its nodes."""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored

from ..events import Event, EventKind
from ..node_state import Node, RoundNotes
from ..state import Job
from ..watching import post_mortems
from ..wording import nodes as wording
from . import admission, attendance, causes, launches, round_workers, seating, situations
from .policy import Action, Step, decide

_DECISIONS_KEPT = 8
_PAUSE_PER_NODE = 50e-6
"""A review looks at every node, so those of a large launch are spaced."""
_FEW_NODES = 16
_IDLE_PAUSE = 0.05
_IDLE_PAUSE_PER_NODE = 500e-6
_EVENTS = {
    Action.RESTART: EventKind.RESTARTED,
    Action.WAIT: EventKind.WAITING,
    Action.FINISH: EventKind.FINISHED,
    Action.FAIL: EventKind.ENDED,
    Action.ADVISE: EventKind.ADVISED,
    Action.REPLACE: EventKind.REPLACED,
    Action.EVICT: EventKind.REPLACED,
    Action.RELEASE: EventKind.SEATED,
}


def is_due(job: Job) -> bool:
    nodes = job.nodes
    count, waited = len(nodes.by_id), job.now - nodes.reviewed_at
    if nodes.has_news:
        return count <= _FEW_NODES or waited >= count * _PAUSE_PER_NODE
    return count > 0 and waited >= max(_IDLE_PAUSE, count * _IDLE_PAUSE_PER_NODE)


def review(job: Job, last_operation_at: float | None) -> None:
    attendance.review(job)
    nodes = job.nodes
    nodes.reviewed_at, nodes.has_news, nodes.waits = job.now, False, None
    if not nodes.by_id:
        return
    for node in nodes.by_id.values():
        host = node.state.host
        node.is_cordoned, node.is_avoided = job.hosts.is_cordoned(host), job.avoids(host)
    admission.admit_spares(job)
    if launch := launches.live(job):
        round_workers.observe(job, launch, last_operation_at)
    while (launch := launches.live(job)) and (step := decide(situations.situation(job, launch))):
        _carry_out(job, launch, step)
        if step.action is Action.RESTART and launches.members(job, launch).spares:
            # Whether the host gives way to a spare depends on this fault, which is booked only
            # after the review. So the next one seats the nodes.
            nodes.has_news = True
            return
    if launch is None and (ready := admission.complete_set(job)):
        _start_a_launch(job, ready)


def _start_a_launch(job: Job, ready: Sequence[Node]) -> None:
    ended, terms = job.record.launch, ready[0].state.terms
    launch = stored.StoredLaunch(terms=terms)
    launch.round.number = ended.round.number if ended else 0
    _begin_round(job, launch, seating.first_seats(ready, min(len(ready), terms.max_nodes)))
    launches.put(job, launch)
    job.nodes.admitted, job.nodes.is_taken_over = {node.id for node in ready}, False
    job.nodes.has_news = True  # Nodes that are still checking themselves are its spares too.


def _begin_round(job: Job, launch: stored.StoredLaunch, nodes: Sequence[Node]) -> None:
    seats, before = seating.numbered(nodes), launch.round
    id_ = seating.round_id(before.number + 1, nodes)
    launch.round.CopyFrom(
        pb.Round(
            launch=before.launch or id_,
            id=id_,
            number=before.number + 1,
            restarts=before.restarts
            + (bool(before.launch) and launch.cause.kind != causes.AVOIDED),
            nodes=len(seats),
            world_size=sum(seat.workers for seat in seats),
        )
    )
    del launch.seats[:]
    launch.seats.extend(seats)
    launch.stage, launch.since = stored.LAUNCH_STAGE_RUNNING, job.now
    launch.elastic = launch.adopted = False
    launch.ClearField("cause")
    job.nodes.notes = RoundNotes()


def _carry_out(job: Job, before: stored.StoredLaunch, step: Step) -> None:
    cause = step.cause or pb.Cause()
    with launches.changing(job) as launch:
        if step.counts:
            launch.failures += 1
            launch.failures_in_a_row += 1
            launch.exceptions.extend(filter(None, [causes.signature(cause)]))
            del launch.exceptions[:-_DECISIONS_KEPT]
        match step.action:
            case Action.STOP:
                _enter(job, launch, stored.LAUNCH_STAGE_STOPPING, cause)
            case Action.RESTART:
                _enter(job, launch, stored.LAUNCH_STAGE_WAITING, cause)
                launch.slow_nodes.extend([cause.node] if cause.kind == causes.SLOW else [])
            case Action.START:
                _start_next_round(job, launch)
            case Action.FINISH:
                _enter(job, launch, stored.LAUNCH_STAGE_FINISHED, cause)
            case Action.FAIL:
                _enter(job, launch, stored.LAUNCH_STAGE_FAILED, cause)
            case Action.ADVISE:
                launch.advised = True
            case Action.REPLACE:
                job.nodes.notes.replaced.add((cause.node, cause.pid))
                _note_recovery(job, cause)
            case Action.EVICT:
                if diagnosis := round_workers.diagnosis_of(job, before):
                    round_workers.evict_culprits(job, diagnosis)
                _note_recovery(job, cause)
            case Action.RELEASE:
                launch.seats[launches.ranks(job)[cause.node]].node = 0
                _note_recovery(job, cause)
        if step.sentence:
            _announce(job, launch, _EVENTS[step.action], step.sentence, step.cause)


def _note_recovery(job: Job, cause: pb.Cause) -> None:
    """attempts() goes on after this fault, so progress and waits are counted anew."""
    notes, generation = job.nodes.notes, round_workers.generation_hit(job, cause)
    if generation > notes.blamed_generation:
        notes.blamed_generation, notes.blamed_for = generation, cause
    notes.waits_count_from, notes.first_operation_at, notes.checkpoint_at = job.now, None, None


def _enter(
    job: Job, launch: stored.StoredLaunch, stage: stored.LaunchStage.ValueType, cause: pb.Cause
) -> None:
    launch.stage, launch.since = stage, job.now
    launch.cause.CopyFrom(cause)
    round_workers.dismiss(job, launch)


def _start_next_round(job: Job, launch: stored.StoredLaunch) -> None:
    spares = launches.members(job, launch).spares
    kept: list[Node | None] = []
    for seat in launch.seats:
        node = job.nodes.by_id.get(seat.node)
        kept.append(node if node and node.can_start(job.now) else None)
        if kept[-1] and node and launch.cause.kind == causes.SLOW and launch.cause.node == node.id:
            kept[-1] = None
            spares.append(node)
    giving_way = seating.giving_way([node for node in kept if node], spares, launch.terms.max_nodes)
    kept = [None if node in giving_way else node for node in kept]
    size = min(sum(map(bool, kept)) + len(spares), launch.terms.max_nodes)
    nodes, before = seating.next_seats(kept, spares, size), list(launch.seats)
    sentence = wording.reseating(before, seating.numbered(nodes))
    round_workers.dismiss(job, launch)
    _begin_round(job, launch, nodes)
    if sentence:
        _announce(job, launch, EventKind.SEATED, sentence, None)


def _announce(
    job: Job, launch: stored.StoredLaunch, kind: EventKind, sentence: str, cause: pb.Cause | None
) -> None:
    """Put a decision on the timeline, and in the orders, for each node's terminal."""
    serial = launch.decisions[-1].serial + 1 if launch.decisions else 1
    decision = launch.decisions.add(serial=serial, at=job.now, kind=kind.value, text=sentence)
    if cause:
        decision.cause.CopyFrom(cause)
        if kind is not EventKind.ADVISED and cause.kind in (*causes.FAILURES, causes.NODE_LOST):
            decision.reporter = _reporter(job, launch)
    del launch.decisions[:-_DECISIONS_KEPT]
    found = None
    if cause and kind is EventKind.ENDED:
        found = post_mortems.of_launch(job, cause)
    ranks = _ranks_to_blame(launch, cause, kind is EventKind.ENDED) if cause else ()
    event = Event(job.now, kind, job.generation_number, ranks, post_mortem=found, decision=decision)
    job.journal.add(event)


def _ranks_to_blame(launch: stored.StoredLaunch, cause: pb.Cause, is_end: bool) -> tuple[int, ...]:
    """The entry for a launch that has failed always has ranks, which is what marks it as failed."""
    if cause.HasField("rank"):
        return (cause.rank,)
    if cause == causes.UNSEEN:
        return ()
    seat = next((s for s in launch.seats if cause.node and s.node == cause.node), None)
    if seat and not (launch.terms.torchrun or launch.elastic):  # Those number workers themselves.
        return tuple(range(seat.first_rank, seat.first_rank + seat.workers))
    return tuple(range(launch.round.world_size)) if is_end else ()


def _reporter(job: Job, launch: stored.StoredLaunch) -> int:
    """The first seated node that is there, or else a spare."""
    members = launches.members(job, launch)
    nodes = (node for node in (*members.seated, *members.unseated) if node.is_present(job.now))
    return next((node.id for node in nodes if node.stays), 0)
