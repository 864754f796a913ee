"""Says what a job hangs on, in a few lines at any size."""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.model.ranks import name_ascending
from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import Cause, Culprit, Diagnosis, Obstacle, OperationWait, Verdict

_REASONS = {
    Cause.IDLE: "is in no operation",
    Cause.BUSY: "keeps doing other operations",
    Cause.SILENT: "doesn't answer: it holds the GIL, or its process is frozen",
    Cause.UNWATCHED: "isn't watched, so what it does is unknown",
    Cause.DISCONNECTED: "doesn't answer, and is disconnected",
    Cause.LOST: "was lost: it has died, is frozen or can't be reached",
    Cause.LEFT: "has left the job",
    Cause.PARKED: "has left this generation, and waits for the next",
}
STATES = {
    Verdict.SLOW: "slow",
    Verdict.STALLED: "stalled",
    Verdict.MISMATCH: "blocked by a mismatch",
    Verdict.LOST: "blocked by a lost rank",
}
_CULPRITS_IN_TEXT = 3


def headline(job: str, diagnosis: Diagnosis, now: float) -> str:
    if diagnosis.verdict is Verdict.HEALTHY:
        return f"{job} is healthy: no rank has been waiting for long."
    return f"{job} {summary(diagnosis, now)}"


def no_data(job: str, is_running: bool) -> str:
    if not is_running:
        return f"{job} is not running, so its health is unknown."
    return (
        f"{job} reports no progress, so its health is unknown. Its workers are disconnected, have "
        "an older Meshkeeper, or run with MESHKEEPER_WATCH=0 or without torch's flight recorder."
    )


def summary(diagnosis: Diagnosis, now: float) -> str:
    """Of a job in trouble, to follow its name."""
    state = f"has been {STATES[diagnosis.verdict]} for {now - diagnosis.since:.0f} s"
    finding = _finding(diagnosis)
    return f"{state}. {finding[0].upper()}{finding[1:]}."


def event(diagnosis: Diagnosis, now: float) -> str:
    """One line for the log and the timeline, to follow the job's name."""
    details = [*map(wait, diagnosis.chain[-1:]), *map(culprit, diagnosis.culprits[:1])]
    return f"{summary(diagnosis, now)[:-1]}: {'; '.join(details)}"


def resumption(diagnosis: Diagnosis, now: float) -> str:
    return f"resumed, having been {STATES[diagnosis.verdict]} for {now - diagnosis.since:.0f} s"


def in_full(job: str, diagnosis: Diagnosis, now: float) -> str:
    culprits = [c for c in diagnosis.culprits[:_CULPRITS_IN_TEXT] if c.cause is not Cause.IN_CYCLE]
    details = [*map(wait, diagnosis.chain), *map(culprit, culprits)]
    return "\n  ".join([f"{headline(job, diagnosis, now)[:-1]}:", *details])


def wait(step: OperationWait) -> str:
    text = f"{_ranks(step.waiting, 'is', 'are')} in {_operation(step.group, step.operation)}"
    if step.obstacle is Obstacle.DIFFERENT:
        return text
    if step.obstacle is Obstacle.QUEUED:
        return f"{text}; {_ranks(step.awaited, 'has', 'have')} it queued behind another operation"
    if step.obstacle is not Obstacle.NOT_STARTED:
        return f"{text}; every member has started it"
    parts = {"send": "the receive", "recv": "the send"}
    part = parts.get(step.operation.kind, "it")
    return f"{text}; {_ranks(step.awaited, 'has', 'have')} not started {part}"


def culprit(named: Culprit) -> str:
    where = f", and is at {named.stack[-1]}" if named.stack and not named.operation else ""
    return f"rank {named.worker.rank} {reason(named)}{where}"


def reason(named: Culprit) -> str:
    """To follow the rank."""
    if named.cause is Cause.SLOW:
        return f"works {named.slowdown:.1f} times as long as ranks with the same operations"
    what = _operation(*named.operation) if named.operation else "another operation"
    if named.cause is Cause.DIFFERS:
        return f"has started {what}"
    if named.cause is Cause.IN_CYCLE:
        return f"is part of a cycle, in {what}"
    return _REASONS[named.cause]


def _finding(diagnosis: Diagnosis) -> str:
    ranks, culprits = diagnosis.culprit_ranks, diagnosis.culprits
    if not culprits:
        return (
            f"{_ranks(diagnosis.blocked, 'waits', 'wait')} for an operation that all of its "
            "members have started; check the network and the devices"
        )
    first = culprits[0].worker
    where = f"{first.host}, pid {first.pid}"
    who = name_ascending(ranks) + (f" ({where})" if len(ranks) == 1 else f" (the first on {where})")
    if diagnosis.verdict is Verdict.SLOW:
        return f"the other ranks keep waiting for {who}"
    if diagnosis.verdict is Verdict.MISMATCH:
        count = len(diagnosis.blocked)
        blocked = f"{count} {'rank is' if count == 1 else 'ranks are'} blocked"
        if culprits[0].cause is Cause.IN_CYCLE:
            waits = "waits for itself" if len(ranks) == 1 else "wait for each other in a cycle"
            return f"{who} {waits}, and {blocked}"
        differ = "differs from its group" if len(ranks) == 1 else "disagree on an operation"
        return f"{who} {differ}, and {blocked}"
    text = f"{_ranks(diagnosis.blocked, 'waits', 'wait')} for {who}"
    if diagnosis.bystanders:
        text += f", and for {name_ascending(diagnosis.bystanders)}, which also stopped"
    return text


def _operation(group: Position, operation: Operation) -> str:
    text = operation.kind
    if not (operation.is_transfer or operation.kind in ("new_group", "connect")):
        text += f" #{operation.number}"
    if operation.size:
        text += f" ({operation.size})"
    if operation.is_transfer:
        peer = "any rank" if operation.peer is None else f"rank {operation.peer}"
        text += f" {'to' if operation.kind == 'send' else 'from'} {peer}"
    members = group.members.named()
    text += " on " if operation.is_transfer else " of "
    text += f"{group.description} ({members})" if group.description else members
    return f"{text}, at {operation.site}" if operation.site else text


def _ranks(ranks: Sequence[int], singular: str, plural: str) -> str:
    return f"{name_ascending(ranks)} {singular if len(ranks) == 1 else plural}"
