"""`diagnose`: which ranks a job is waiting for, or how it ended."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from meshkeeper_proto.model.ranks import name_ranks
from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator
from ..output.tables import print_document, safe_lines, timestamp

_CULPRITS_IN_TEXT = 3
_FRAMES_IN_TEXT = 6


def diagnose(args: argparse.Namespace) -> None:
    job = check_job_name(args.job)
    diagnosis = RemoteCoordinator.named_by(args).call("Diagnose", pb.NameRequest(name=job))
    if args.output:
        print_document(_document(job, diagnosis), args.output)
    else:
        print(safe_lines(text(diagnosis)))


def text(diagnosis: pb.Diagnosis) -> str:
    details = [step.text for step in diagnosis.chain]
    named = diagnosis.culprits[:_CULPRITS_IN_TEXT]
    for culprit in named:
        # In a mismatch, the reason has the operation's own call site.
        is_placed = culprit.stack and diagnosis.verdict != "mismatch"
        verb = "was" if diagnosis.ended_at else "is"
        where = f", and {verb} at {_place(culprit)}" if is_placed else ""
        details.append(f"{_who(culprit)} {culprit.reason}{where}")
        if culprit is named[0]:
            details += _surroundings(culprit)
    for shared in diagnosis.stacks:
        ranks = name_ranks(codec.read_some_ranks(shared.ranks))
        details.append(f"{ranks}: {f'at {_place(shared)}' if shared.stack else 'no stack'}")
        details += _surroundings(shared)
    culprits = codec.read_some_ranks(diagnosis.culprit_ranks)
    if others := culprits[sum(not culprit.job for culprit in named) :]:
        details.append(f"the other culprits: {name_ranks(others)}")
    if absent := sorted({*codec.read_some_ranks(diagnosis.absent)} - {*culprits}):
        details.append(f"not connected to the coordinator: {name_ranks(absent)}")
    details += (line for note in diagnosis.notes for line in note.split("\n"))
    if diagnosis.ended_at:
        details.append(f"it ended at {timestamp(diagnosis.ended_at)}")
    headline = diagnosis.headline.removesuffix(".") + ":" if details else diagnosis.headline
    return "\n  ".join([headline, *details])


def _place(process: pb.Culprit | pb.SharedStack | pb.Child) -> str:
    return process.user_frame or process.stack[-1]


def _surroundings(process: pb.Culprit | pb.SharedStack) -> list[str]:
    """The lines that follow a process's place: the rest of its stack, and then its child's."""
    lines = _other_frames(process.stack, process.user_frame)
    if process.HasField("child"):
        child = process.child
        where = f", which is at {_place(child)}" if child.stack else ""
        lines.append(f"it waits for its child {child.name} (pid {child.pid}){where}")
        lines += (f"  {line}" for line in _other_frames(child.stack, child.user_frame))
    return [f"  {line}" for line in lines]


def _other_frames(stack: Sequence[str], user_frame: str) -> list[str]:
    """The library's innermost frame, if the user's line has called into one, and the callers."""
    frames = list(reversed(stack))
    at = frames.index(user_frame) if user_frame in frames else 0
    lines = [f"inside {frames[0]}"] if frames and user_frame not in ("", frames[0]) else []
    return lines + [f"called from {frame}" for frame in frames[at + 1 :][:_FRAMES_IN_TEXT]]


def _who(culprit: pb.Culprit) -> str:
    """One of another job is named with it, and has no host unless the caller may see that job."""
    process = f" ({culprit.host}, pid {culprit.pid})" if culprit.host else ""
    return f"rank {culprit.rank}{f' of {culprit.job}' if culprit.job else ''}{process}"


def _document(job: str, diagnosis: pb.Diagnosis) -> dict[str, Any]:
    def ranks(message: pb.RankList) -> list[int]:
        return list(codec.read_some_ranks(message))

    return {
        "job": job,
        "verdict": diagnosis.verdict,
        "seconds": round(diagnosis.seconds, 1),
        "headline": diagnosis.headline,
        "culprits": [
            {
                "job": c.job or job,
                "rank": c.rank,
                "host": c.host,
                "pid": c.pid,
                "reason": c.reason,
                **_stack_document(c),
            }
            for c in diagnosis.culprits
        ],
        "culprit_ranks": ranks(diagnosis.culprit_ranks),
        "blocked": ranks(diagnosis.blocked),
        "absent": ranks(diagnosis.absent),
        "chain": [
            {"waiting": ranks(step.waiting), "awaited": ranks(step.awaited), "text": step.text}
            for step in diagnosis.chain
        ],
        "stacks": [{"ranks": ranks(s.ranks), **_stack_document(s)} for s in diagnosis.stacks],
        "notes": [*diagnosis.notes],
        "ended_at": timestamp(diagnosis.ended_at),
    }


def _stack_document(process: pb.Culprit | pb.SharedStack | pb.Child) -> dict[str, Any]:
    """`user_frame` and `child` are there only if they are known."""
    document: dict[str, Any] = {"stack": [*process.stack]}
    if process.user_frame:
        document["user_frame"] = process.user_frame
    if not isinstance(process, pb.Child) and process.HasField("child"):
        child = process.child
        document["child"] = {"pid": child.pid, "name": child.name, **_stack_document(child)}
    return document
