"""A diagnosis as the API has it. That of a run that has ended is stored in the same form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.protocol.messages import Child
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..facts.diagnosis import Cause, Culprit, Diagnosis, Numbering, PostMortem, Verdict
from . import verdicts

_STACKS_STORED = 3


def of_running(job: str, diagnosis: Diagnosis, now: float) -> pb.Diagnosis:
    """The caller gives an unknown verdict its headline."""
    message = _message(diagnosis, now)
    if diagnosis.verdict is not Verdict.UNKNOWN:
        message.headline = verdicts.headline(job, diagnosis, now)
    return message


def of_ended(job: str, post_mortem: PostMortem, at: float) -> pb.Diagnosis:
    diagnosis = post_mortem.diagnosis
    culprits, stacks = diagnosis.culprits[:_STACKS_STORED], diagnosis.stacks[:_STACKS_STORED]
    message = _message(replace(diagnosis, culprits=culprits, stacks=stacks), at)
    message.verdict, message.ended_at = Verdict.UNKNOWN.value, at
    message.headline = f"{job} ended {verdicts.ending(post_mortem, at)}"
    return message


def culprit(named: Culprit, diagnosis: Diagnosis) -> pb.Culprit:
    numbering, location, failure = diagnosis.numbering, named.location, diagnosis.failure
    job, rank = numbering.member(named.rank)
    reason = verdicts.reason(named, numbering)
    if named.cause is Cause.RAISED and failure:
        reason = "raised " + failure.crash.exception.partition(":")[0].partition("\n")[0]
    return pb.Culprit(
        job="" if numbering.is_own(named.rank) else job,
        rank=rank,
        host=named.worker.host if named.worker else "",
        pid=named.worker.pid if named.worker else 0,
        reason=reason,
        stack=location.stack,
        user_frame=location.user_frame,
        child=_child(location.child),
    )


def _message(diagnosis: Diagnosis, now: float) -> pb.Diagnosis:
    numbering, failure, notes = diagnosis.numbering, diagnosis.failure, list(diagnosis.notes)
    if failure and "\n" in failure.crash.exception:  # The headline has only its first line.
        notes.insert(0, failure.crash.exception)
    is_troubled = diagnosis.verdict not in (Verdict.HEALTHY, Verdict.UNKNOWN)
    return pb.Diagnosis(
        verdict=diagnosis.verdict.value,
        seconds=now - diagnosis.since if is_troubled else 0,
        culprits=[culprit(named, diagnosis) for named in diagnosis.culprits],
        culprit_ranks=own_ranks(diagnosis.culprit_ranks, numbering),
        blocked=own_ranks(diagnosis.blocked, numbering),
        chain=[
            pb.WaitStep(
                waiting=own_ranks(step.waiting, numbering),
                awaited=own_ranks(step.awaited, numbering),
                text=verdicts.wait(step, numbering),
            )
            for step in diagnosis.chain
        ],
        stacks=[
            pb.SharedStack(
                ranks=codec.write_some_ranks(ranks),
                stack=location.stack,
                user_frame=location.user_frame,
                child=_child(location.child),
            )
            for ranks, location in diagnosis.stacks
        ],
        notes=notes,
    )


def own_ranks(numbers: Sequence[int], numbering: Numbering) -> pb.RankList | None:
    """The API's lists of ranks have only the job's own."""
    return codec.write_some_ranks(numbering.own(numbers))


def _child(child: Child | None) -> pb.Child | None:
    if child is None:
        return None
    return pb.Child(pid=child.pid, name=child.name, stack=child.stack, user_frame=child.user_frame)
