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
from . import attendance, causes, launches, round_workers, seating, situations
from .policy import Action, Step, decide

_DECISIONS_KEPT = 8
_PAUSE_PER_NODE = 50e-6
"""A review looks at every node, so those of a large launch are spaced."""
_FEW_NODES = 16
_IDLE_PAUSE = 0.05
_IDLE_PAUSE_PER_NODE = 500e-6
_EVENTS = {
    Action.RESTART: EventKind.RESTARTED,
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
    job.nodes.reviewed_at, job.nodes.has_news = job.now, False
    if not job.nodes.by_id:
        return
    if (launch := launches.live(job)) and launch.stage == stored.LAUNCH_STAGE_RUNNING:
        round_workers.observe(job, launch, last_operation_at)
        if job.nodes.notes.finished:
            round_workers.end_late_spares(job, launch)
    while (launch := launches.live(job)) and (step := decide(situations.situation(job, launch))):
        _carry_out(job, launch, step)
    if launch is None:
        _start_a_launch(job)
    elif launch.stage == stored.LAUNCH_STAGE_WAITING:
        _say_that_it_waits(job, launch)


def _start_a_launch(job: Job) -> None:
    ended, by_terms = job.record.launch, dict[bytes, list[Node]]()
    for node in job.nodes.by_id.values():
        is_new = not node.state.round.launch and not (ended and launches.belongs(ended, node))
        if is_new and launches.can_start(node, job.now):
            by_terms.setdefault(node.state.terms.SerializeToString(), []).append(node)
    for nodes in by_terms.values():
        terms = nodes[0].state.terms
        is_last_call_over = job.now - max(node.arrived_at for node in nodes) >= terms.last_call
        if len(nodes) >= (terms.min_nodes if is_last_call_over else terms.max_nodes):
            launch = stored.StoredLaunch(terms=terms)
            launch.round.number = ended.round.number if ended else 0
            _begin_round(job, launch, seating.first_seats(nodes, min(len(nodes), terms.max_nodes)))
            launches.put(job, launch)
            return


def _begin_round(job: Job, launch: stored.StoredLaunch, nodes: Sequence[Node]) -> None:
    seats, before = seating.numbered(nodes), launch.round
    id_ = seating.round_id(before.number + 1, nodes)
    launch.round.CopyFrom(
        pb.Round(
            launch=before.launch or id_,
            id=id_,
            number=before.number + 1,
            restarts=before.restarts + bool(before.launch),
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
    notes, cause = job.nodes.notes, step.cause or pb.Cause()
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
                if cause.kind in causes.OF_NODES:  # Nodes that came since then are a new launch.
                    launch.since = cause.at
            case Action.ADVISE:
                launch.advised = True
            case Action.REPLACE | Action.EVICT:
                notes.blamed_generation, notes.blamed_for = job.generation_number, cause
                notes.first_operation_at = notes.checkpoint_at = None
                if step.action is Action.REPLACE:
                    notes.replaced.add((cause.host, cause.pid))
                elif diagnosis := round_workers.diagnosis_of(job, before):
                    notes.evicted_at = job.now
                    round_workers.evict_culprits(job, diagnosis)
            case Action.RELEASE:
                next(seat for seat in launch.seats if seat.node == cause.node).node = 0
        if step.sentence:
            _announce(job, launch, _EVENTS[step.action], step.sentence, step.cause)


def _enter(
    job: Job, launch: stored.StoredLaunch, stage: stored.LaunchStage.ValueType, cause: pb.Cause
) -> None:
    launch.stage, launch.since = stage, job.now
    launch.cause.CopyFrom(cause)
    round_workers.dismiss(job, launch)


def _start_next_round(job: Job, launch: stored.StoredLaunch) -> None:
    spares = situations.ready_spares(job, launch)
    kept: list[Node | None] = []
    for seat in launch.seats:
        node = job.nodes.by_id.get(seat.node)
        kept.append(node if node and launches.can_start(node, job.now) else None)
        if kept[-1] and node and launch.cause.kind == causes.SLOW and launch.cause.node == node.id:
            kept[-1] = None
            spares.append(node)
    size = min(sum(map(bool, kept)) + len(spares), launch.terms.max_nodes)
    nodes, before = seating.next_seats(kept, spares, size), list(launch.seats)
    sentence = wording.reseating(before, seating.numbered(nodes))
    round_workers.dismiss(job, launch)
    _begin_round(job, launch, nodes)
    if sentence:
        _announce(job, launch, EventKind.SEATED, sentence, None)


def _say_that_it_waits(job: Job, launch: stored.StoredLaunch) -> None:
    now = situations.situation(job, launch)
    if not now.awaits_a_node and launch.decisions[-1].kind != EventKind.WAITING.value:
        with launches.changing(job) as changed:
            sentence = wording.waiting(now.ready + now.spares, launch.terms)
            _announce(job, changed, EventKind.WAITING, sentence, None)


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
    ranks = (cause.rank,) if cause and cause.HasField("rank") else ()
    event = Event(job.now, kind, job.generation_number, ranks, post_mortem=found, decision=decision)
    job.journal.add(event)


def _reporter(job: Job, launch: stored.StoredLaunch) -> int:
    """The first seated node that is there, or else a spare."""
    nodes = [*situations.seated_nodes(job, launch), *situations.ready_spares(job, launch)]
    return next((node.id for node in nodes if node.is_present(job.now) and not node.is_leaving), 0)
