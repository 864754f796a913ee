"""Says what a job hangs on, where that is in another job. Every rank is named with its job."""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.model.link import Member
from meshkeeper_proto.model.ranks import name_ranks

from ..facts.diagnosis import Obstacle, Verdict
from ..facts.link_status import LinkedCulprit, LinkedHang, LinkedWait
from . import verdicts


def headline(job: str, hang: LinkedHang, now: float) -> str:
    state = f"{job} has been {verdicts.STATES[hang.verdict]} for {now - hang.since:.0f} s"
    ours = _named([member for member in hang.blocked if member[0] == job] or hang.blocked)
    if not hang.culprits:
        finding = "all members have started the operation; check the network and the devices"
    elif hang.verdict is Verdict.MISMATCH:
        finding = f"the operations of {_named(hang.all_culprits)} don't fit"
    else:
        finding = f"the wait ends at {_named(hang.all_culprits)}"
    return f"{state}. It holds up {ours}, across a link: {finding}."


def wait(step: LinkedWait) -> str:
    verb = "is" if len(step.waiting) == 1 else "are"
    text = f"{_named(step.waiting)} {verb} in {_operation(step)}"
    awaited = f"{_named(step.awaited)} {'has' if len(step.awaited) == 1 else 'have'}"
    if step.obstacle is Obstacle.NOT_STARTED:
        part = {"send": "the receive", "recv": "the send"}.get(step.operation.kind, "it")
        return f"{text}; {awaited} not started {part}"
    if step.obstacle is Obstacle.QUEUED:
        return f"{text}; {awaited} it queued behind another operation"
    return text if step.obstacle is Obstacle.DIFFERENT else f"{text}; every member has started it"


def reason(culprit: LinkedCulprit) -> str:
    """To follow the rank."""
    if culprit.started:
        return f"has started {_operation(culprit.started)}"
    if culprit.details:
        return verdicts.reason(culprit.details)
    return f"has not done its part; a token for {culprit.member[0]} would show why"


def _operation(step: LinkedWait) -> str:
    operation = step.operation
    text = operation.kind if operation.is_transfer else f"{operation.kind} #{operation.number}"
    if operation.size:
        text += f" ({operation.size})"
    if step.peer:
        text += f" {'to' if operation.kind == 'send' else 'from'} {_named([step.peer])}"
    text += f" on link {step.link}" if step.link else f" on {step.group or 'a group of its job'}"
    return f"{text}, at {operation.site}" if operation.site else text


def _named(members: Sequence[Member]) -> str:
    by_job: dict[str, list[int]] = {}
    for job, rank in members:
        by_job.setdefault(job, []).append(rank)
    return " and ".join(f"{name_ranks(ranks)} of {job}" for job, ranks in by_job.items())
