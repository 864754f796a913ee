"""`diagnose`: which ranks a running job is waiting for."""

from __future__ import annotations

import argparse
from typing import Any

from meshkeeper_proto.model.ranks import name_ranks
from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator
from ..output.tables import print_document, safe_lines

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
        where = f", and is at {culprit.stack[-1]}" if culprit.stack else ""
        if diagnosis.verdict == "mismatch":  # The reason has the operation's own call site.
            where = ""
        details.append(f"{_who(culprit)} {culprit.reason}{where}")
        if culprit is named[0]:
            details += (
                f"  called from {frame}" for frame in culprit.stack[-2::-1][:_FRAMES_IN_TEXT]
            )
    culprits = codec.read_some_ranks(diagnosis.culprit_ranks)
    if others := culprits[sum(not culprit.job for culprit in named) :]:
        details.append(f"the other culprits: {name_ranks(others)}")
    if absent := sorted({*codec.read_some_ranks(diagnosis.absent)} - {*culprits}):
        details.append(f"not connected to the coordinator: {name_ranks(absent)}")
    headline = diagnosis.headline.removesuffix(".") + ":" if details else diagnosis.headline
    return "\n  ".join([headline, *details])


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
                "stack": [*c.stack],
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
    }
