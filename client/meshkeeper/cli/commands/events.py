"""`events`: a job's timeline."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator
from ..output.tables import print_entry, print_list, safe_lines, timestamp
from .polling import poll

_FRAMES_IN_TEXT = 6


def events(args: argparse.Namespace) -> None:
    request = pb.NameRequest(name=check_job_name(args.job))
    coordinator = RemoteCoordinator.named_by(args)

    def fetch() -> Sequence[pb.TimelineEntry]:
        return list(coordinator.call("GetTimeline", request).entries)

    if args.follow:
        for entry in _follow(fetch):
            if args.output:
                print_entry(_document(entry), args.output)
            else:
                print(_text(entry))
    elif args.output:
        print_list(map(_document, fetch()), args.output)
    elif entries := fetch():
        print("\n".join(map(_text, entries)))
    else:
        print(f"No events in job {args.job}.", file=sys.stderr)


def _follow(fetch: Callable[[], Sequence[pb.TimelineEntry]]) -> Iterator[pb.TimelineEntry]:
    """Every entry once, and again when it has repeated."""
    shown: set[tuple[int, float]] = set()
    for entries in poll(fetch):
        # Not just the highest serial: that goes back when a job is restored from a backup.
        yield from (entry for entry in entries if (entry.serial, entry.last_at) not in shown)
        shown = {(entry.serial, entry.last_at) for entry in entries}


def _text(entry: pb.TimelineEntry) -> str:
    line = f"{timestamp(entry.at)}  {entry.kind:<9}  {entry.text}"
    if entry.count > 1:
        line += f" ({entry.count} times, last at {timestamp(entry.last_at)})"
    frames = [f"at {frame}" for frame in entry.stack[::-1][:_FRAMES_IN_TEXT]]
    # An exception's further lines are indented too, so that none can pass for another entry.
    return safe_lines("\n    ".join([*line.split("\n"), *frames]))


def _document(entry: pb.TimelineEntry) -> dict[str, Any]:
    return {
        "at": timestamp(entry.at),
        "kind": entry.kind,
        "ranks": list(codec.read_some_ranks(entry.ranks)),
        "text": entry.text,
        "count": entry.count,
        "last_at": timestamp(entry.last_at),
        "stack": list(entry.stack),
        "user_frame": entry.user_frame or None,
        "host": entry.host or None,
        "site": entry.site or None,
        "duration": entry.duration if entry.HasField("duration") else None,
        "source": entry.source or None,
    }
