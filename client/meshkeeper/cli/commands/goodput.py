"""`goodput`: where a job's time went."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from typing import Any

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.goodput_pb2 import Goodput, LostTime

from ..coordinator import RemoteCoordinator
from ..output.tables import print_document, safe_lines, table

_MOST_ROWS = 8
_LEAST_SHOWN = 0.05
_PARTING_SECONDS = 2.0


def goodput(args: argparse.Namespace) -> None:
    request = pb.NameRequest(name=check_job_name(args.job))
    report = RemoteCoordinator.named_by(args).call("GetGoodput", request)
    if args.output:
        print_document(_document(report), args.output)
    else:
        print(_text(request.name, report))


def print_at_exit(job: str, address: str) -> None:
    """For a launch that ends. It neither fails nor waits long if the coordinator is away."""
    with suppress(MeshkeeperError):
        args = argparse.Namespace(address=address, timeout=_PARTING_SECONDS)
        report = RemoteCoordinator.named_by(args).call("GetGoodput", pb.NameRequest(name=job))
        if report.seconds:
            print(f"meshkeeper: {_text(job, report)}", file=sys.stderr)


def span(seconds: float) -> str:
    """Exact enough that the rows of a table can be added up."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def _text(job: str, report: Goodput) -> str:
    if not report.seconds:
        return f"{job} has no time on record."
    lines = [
        f"{job} has a goodput of {report.useful_seconds / report.seconds:.1%}: "
        f"{span(report.useful_seconds)} of {span(report.seconds)} were useful."
    ]
    lost = [loss for loss in report.lost if loss.seconds >= _LEAST_SHOWN]
    shown, rest = lost[:_MOST_ROWS], lost[_MOST_ROWS:]
    rows = [(x.cause, x.seconds, x.host, x.site) for x in shown]
    if rest:
        rows.append((f"{len(rest)} more", sum(loss.seconds for loss in rest), "", ""))
    if rows:
        cells = (
            ("", cause, span(seconds), f"{seconds / report.seconds:.1%}", host or "-", site or "-")
            for cause, seconds, host, site in rows
        )
        lines.append(table([("", "LOST TO", "TIME", "SHARE", "HOST", "SITE"), *cells]))
    if report.maybe_redone_seconds >= _LEAST_SHOWN:
        lines.append(
            f"Up to {span(report.maybe_redone_seconds)} of the useful time may have been redone: "
            "it came before a restart whose checkpoint isn't known."
        )
    if report.HasField("longest_wait"):
        wait = report.longest_wait
        lines.append(
            f"The longest wait that ended by itself took {span(wait.seconds)}"
            f"{f', at {wait.site}' if wait.site else ''}. Keep --hang-timeout well above that."
        )
    return safe_lines("\n".join(lines))


def _document(report: Goodput) -> dict[str, Any]:
    wait = report.longest_wait if report.HasField("longest_wait") else None
    return {
        "seconds": report.seconds,
        "useful_seconds": report.useful_seconds,
        "goodput": report.useful_seconds / report.seconds if report.seconds else None,
        "lost": [
            {"cause": loss.cause, "rank_seconds": loss.rank_seconds, **_place(loss)}
            for loss in report.lost
        ],
        "maybe_redone_seconds": report.maybe_redone_seconds,
        "longest_wait": wait and _place(wait),
    }


def _place(loss: LostTime) -> dict[str, Any]:
    return {"seconds": loss.seconds, "host": loss.host or None, "site": loss.site or None}
