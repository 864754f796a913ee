"""Says what a job hangs on, or what it ended of, in a few lines at any size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from meshkeeper_proto.model.ranks import name_ascending
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import (
    BUILD,
    EXIT,
    INIT_PROCESS_GROUP,
    JOIN,
    LINK,
    RECOVERY,
    REQUEST,
    Cause,
    Culprit,
    Diagnosis,
    Ending,
    Numbering,
    Obstacle,
    OperationWait,
    PostMortem,
    RankFailure,
    Verdict,
)
from . import links

_REASONS = {
    Cause.IDLE: "is in no operation",
    Cause.BUSY: "keeps doing other operations",
    Cause.SILENT: "doesn't answer: it holds the GIL, or its process is frozen",
    Cause.ABANDONED: "is still in an operation whose other members have gone to recover",
    Cause.EXITING: "has come to the end of its script, but its process doesn't exit",
    Cause.ABSENT: "has not joined: its process hasn't got that far, or can't reach the coordinator",
    Cause.CONTESTED: "is claimed by more than one process",
    Cause.NOT_RUNNING: "has not come: its job is not running",
    Cause.FOREIGN: "has not done its part",
    Cause.RAISED: "raised the first exception",
    Cause.UNWATCHED: "isn't watched, so what it does is unknown",
    Cause.DISCONNECTED: "doesn't answer, and is disconnected",
    Cause.LOST: "was lost: it has died, is frozen or can't be reached",
    Cause.LEFT: "has left the job",
    Cause.PARKED: "has left this generation, and waits for the next",
    Cause.STRAGGLER: "is the last to come in some steps",
}
_STATES = {
    Verdict.SLOW: "slow",
    Verdict.QUIET: "quiet",
    Verdict.STALLED: "stalled",
    Verdict.MISMATCH: "blocked by a mismatch",
    Verdict.LOST: "blocked by a lost rank",
}
# For a wait that is no collective: what its ranks are in, and what the others have not done.
_OTHER_WAITS = {
    JOIN: ("the join", "joined"),
    RECOVERY: ("a recovery", "come to it, or been replaced"),
    REQUEST: ("a request for the group of {members}", "asked for it"),
    BUILD: ("the build of the group of {members}", "finished it"),
    LINK: ("a request for {description}", "asked for it"),
    INIT_PROCESS_GROUP: (INIT_PROCESS_GROUP, "started it"),
}
_CULPRITS_IN_TEXT = 3
_ONE_JOB = Numbering()


def headline(job: str, diagnosis: Diagnosis, now: float) -> str:
    if diagnosis.verdict is Verdict.HEALTHY:
        return f"{job} is healthy: no rank of its running launch has been waiting for long."
    return f"{job} {_summary(diagnosis, now)}"


def no_data(job: str) -> str:
    return (
        f"{job} reports no progress, so its health is unknown. Its workers are disconnected, have "
        "an older Meshkeeper, or run with MESHKEEPER_WATCH=0 or without torch's flight recorder."
    )


def joining(job: str) -> str:
    return f"{job} is starting, and not all of its ranks have joined, so its health is unknown."


def not_running(job: str, last_event: str) -> str:
    if last_event:
        return f"{job} is not running. It {last_event}."
    return f"{job} is not running, so its health is unknown."


def event(diagnosis: Diagnosis, now: float) -> str:
    """One line for the log and the timeline, to follow the job's name."""
    numbering, summary = diagnosis.numbering, _summary(diagnosis, now)[:-1]
    details = [wait(step, numbering) for step in diagnosis.chain[-1:]]
    details += (_culprit(named, numbering) for named in diagnosis.culprits[:1])
    return f"{summary}: {'; '.join(details)}" if details else summary


def clause(diagnosis: Diagnosis, now: float) -> str:
    """To follow "because", where "it" is the job."""
    state = f"it has been {_STATES[diagnosis.verdict]} for {now - diagnosis.since:.0f} s"
    return f"{state}: {_finding(diagnosis, is_past=False)}"


def resumption(diagnosis: Diagnosis, now: float) -> str:
    return f"resumed, having been {_STATES[diagnosis.verdict]} for {now - diagnosis.since:.0f} s"


def in_full(job: str, diagnosis: Diagnosis, now: float) -> str:
    numbering = diagnosis.numbering
    culprits = [c for c in diagnosis.culprits[:_CULPRITS_IN_TEXT] if c.cause is not Cause.IN_CYCLE]
    details = [wait(step, numbering) for step in diagnosis.chain]
    details += (_culprit(named, numbering) for named in culprits)
    return "\n  ".join([f"{headline(job, diagnosis, now)[:-1]}:", *details])


def _summary(diagnosis: Diagnosis, now: float) -> str:
    """Of a job in trouble, to follow its name."""
    state = f"has been {_STATES[diagnosis.verdict]} for {now - diagnosis.since:.0f} s"
    sentences = [_finding(diagnosis, diagnosis.wait_is_over)]
    if diagnosis.wait_is_over:
        sentences.append("the wait has ended, as it does at a timeout, but the job has not gone on")
    if diagnosis.failure:
        sentences.append(_failure(diagnosis.failure))
    return _sentences(state, *sentences)


# ---- The end of a run


def ending(post_mortem: PostMortem, at: float) -> str:
    """To follow "ended"."""
    diagnosis = post_mortem.diagnosis
    failure = _failure(diagnosis.failure) if diagnosis.failure else ""
    match post_mortem.ending:
        case Ending.HANG:
            state = f"while {_STATES[diagnosis.verdict]}, after {at - diagnosis.since:.0f} s"
            return _sentences(state, _finding(diagnosis, is_past=True), failure)
        case Ending.EXCEPTION:
            return _sentences("with an exception", failure)
        case Ending.LOSS:
            return _sentences(f"after the loss of {_who(diagnosis)}")
        case Ending.ALL_LOST:
            return "when all of its ranks were lost at once: they were killed, or cut off."
        case Ending.COMMUNICATION:
            return _sentences("with an error of communication, whose cause was not seen", failure)
        case Ending.UNSEEN:
            return "unseen, while no coordinator was in touch with it."


def last_operations(failures: Iterable[RankFailure]) -> Iterator[str]:
    for failure in failures:
        if (group := failure.crash.last) and (operations := group.pending or group.recent[-1:]):
            what = _operation(group, operations[0], _ONE_JOB)
            yield f"rank {failure.worker.rank} was last in {what}"


def _failure(failure: RankFailure) -> str:
    worker, crash = failure.worker, failure.crash
    where = f", at {crash.user_frame}," if crash.user_frame else ""
    exception = printable(crash.exception.partition("\n")[0]).rstrip(".")
    return f"rank {worker.rank} ({worker.host}, pid {worker.pid}){where} failed with {exception}"


# ---- Waits and culprits


def wait(step: OperationWait, numbering: Numbering) -> str:
    kind, awaited = step.operation.kind, _ranks(step.awaited, "has", "have", numbering)
    if kind == EXIT:
        return f"{awaited} not exited, and no rank issues operations any more"
    what = _operation(step.group, step.operation, numbering)
    if not step.waiting:
        return f"{awaited} held up {what}"
    text = f"{_ranks(step.waiting, 'is', 'are', numbering)} in {what}"
    if step.obstacle is Obstacle.DIFFERENT:
        return text
    if step.obstacle is Obstacle.QUEUED:
        return f"{text}; {awaited} it queued behind another operation"
    if step.obstacle is not Obstacle.NOT_STARTED:
        return f"{text}; every member has started it"
    part = {"send": "the receive", "recv": "the send"}.get(kind, "it")
    missing = _OTHER_WAITS[kind][1] if kind in _OTHER_WAITS else f"started {part}"
    return f"{text}; {awaited} not {missing}"


def reason(named: Culprit, numbering: Numbering) -> str:
    """To follow the rank."""
    if named.cause is Cause.SLOW:
        return f"works {named.slowdown:.1f} times as long as ranks with the same operations"
    what = _operation(*named.operation, numbering) if named.operation else "another operation"
    if named.cause is Cause.DIFFERS:
        return f"has started {what}"
    if named.cause is Cause.IN_CYCLE:
        return f"is part of a cycle, in {what}"
    return _REASONS[named.cause]


def _culprit(named: Culprit, numbering: Numbering) -> str:
    stack = named.location.stack
    where = f", and is at {named.location.user_frame or stack[-1]}" if stack else ""
    text = f"{_named([named.rank], numbering)} {reason(named, numbering)}"
    return text if named.operation else text + where


def _finding(diagnosis: Diagnosis, is_past: bool) -> str:
    def verb(ranks: Sequence[int], singular: str, plural: str, past: str) -> str:
        return past if is_past else singular if len(ranks) == 1 else plural

    if diagnosis.verdict is Verdict.QUIET:
        return _quiet(diagnosis, is_past)
    ranks, culprits, blocked = diagnosis.culprit_ranks, diagnosis.culprits, diagnosis.blocked
    wait_for = (
        f"{_named(blocked, diagnosis.numbering)} {verb(blocked, 'waits', 'wait', 'waited')} for"
    )
    if not culprits:
        return (
            f"{wait_for} an operation that all of its members have started; check the network and "
            "the devices"
        )
    who, first = _who(diagnosis), culprits[0]
    if first.cause is Cause.STRAGGLER:
        return (
            f"steps take {first.slowdown:.1f} times as long because one rank is late, and the "
            f"straggler changes from step to step, among {name_ascending(ranks)}"
        )
    if diagnosis.verdict is Verdict.SLOW:
        text = f"the other ranks keep waiting for {who}"
    elif diagnosis.verdict is Verdict.MISMATCH:
        if first.cause is Cause.IN_CYCLE:
            whom = "itself" if len(ranks) == 1 else "each other in a cycle"
            text = f"{who} {verb(ranks, 'waits', 'wait', 'waited')} for {whom}"
        elif len(ranks) == 1:
            text = f"{who} {'differed' if is_past else 'differs'} from its group"
        else:
            text = f"{who} {'disagreed' if is_past else 'disagree'} on an operation"
        are = "rank was" if len(blocked) == 1 else "ranks were"
        text += f", and {len(blocked)} {verb(blocked, 'rank is', 'ranks are', are)} blocked"
    elif not blocked and diagnosis.verdict is Verdict.LOST:
        text = f"the other ranks stopped after the loss of {who}"
    elif not blocked:
        what = "exit" if diagnosis.last_wait == EXIT else "let the job start"
        text = f"{who} {verb(ranks, 'does', 'do', 'did')} not {what}"
    else:
        text = f"{wait_for} {who}"
        if diagnosis.bystanders:
            others = _named(diagnosis.bystanders, diagnosis.numbering)
            text += f", and for {others}, which also stopped"
    if line := first.location.user_frame:
        text += (
            f"; {_named([first.rank], diagnosis.numbering)} {'was' if is_past else 'is'} at {line}"
        )
    return text


def _quiet(diagnosis: Diagnosis, is_past: bool) -> str:
    text = f"nobody {'was' if is_past else 'is'} blocked, but no rank issued an operation"
    if not diagnosis.stacks:
        return text
    ranks, location = diagnosis.stacks[0]
    verbs = ("was", "were") if is_past else ("is", "are")
    line = location.user_frame or location.stack[-1]
    return f"{text}; {_ranks(ranks, *verbs, _ONE_JOB)} at {line}"


def _who(diagnosis: Diagnosis) -> str:
    ranks, first = diagnosis.culprit_ranks, diagnosis.culprits[0].worker
    who = _named(ranks, diagnosis.numbering)
    if first is None:
        return who
    return f"{who} ({'the first on ' * (len(ranks) > 1)}{first.host}, pid {first.pid})"


def _operation(group: Position, operation: Operation, numbering: Numbering) -> str:
    kind, members = operation.kind, group.members.named()
    if kind in _OTHER_WAITS:
        text = _OTHER_WAITS[kind][0].format(members=members, description=group.description)
    elif kind == "new_group":
        text = f"new_group #{operation.number} ({operation.size or members})"
    else:
        text = kind if operation.is_transfer or kind == "connect" else f"{kind} #{operation.number}"
        if operation.size:
            text += f" ({operation.size})"
        if operation.is_transfer:
            peer = "any rank" if operation.peer is None else _named([operation.peer], numbering)
            text += f" {'to' if kind == 'send' else 'from'} {peer}"
        if numbering.firsts:  # The numbers of its members would mean nothing to the reader.
            text += f" on {group.description or 'a group of its job'}"
        else:
            text += " on " if operation.is_transfer else " of "
            text += f"{group.description} ({members})" if group.description else members
    return f"{text}, at {operation.site}" if operation.site else text


def _named(ranks: Sequence[int], numbering: Numbering) -> str:
    """Where a hang crosses a link, every rank is named with its job."""
    return (
        links.members(map(numbering.member, ranks)) if numbering.firsts else name_ascending(ranks)
    )


def _ranks(ranks: Sequence[int], singular: str, plural: str, numbering: Numbering) -> str:
    return f"{_named(ranks, numbering)} {singular if len(ranks) == 1 else plural}"


def _sentences(first: str, *others: str) -> str:
    """The first continues a sentence. Empty ones are left out."""
    return " ".join([f"{first}.", *(f"{text[0].upper()}{text[1:]}." for text in others if text)])
