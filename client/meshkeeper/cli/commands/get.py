"""`get`: a list, and with `--watch` each later change of it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from meshkeeper_proto.errors import MeshNotFoundError
from meshkeeper_proto.model.text import check_job_name, check_template_name, printable
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator
from ..output.listing import KINDS, Kind
from ..output.tables import print_entry, print_list, safe_lines
from .group_dims import name_dims
from .polling import poll


def get(args: argparse.Namespace) -> None:
    kind, coordinator = KINDS[args.kind], RemoteCoordinator.named_by(args)
    request = pb.ListRequest()
    if args.name is not None and args.kind == "templates":
        request.template = check_template_name(args.name)
    elif args.name is not None:
        request.job = check_job_name(args.name)

    def fetch() -> list[Any]:
        entries = coordinator.listed(args.kind, request)
        if args.kind == "groups" and entries:
            name_dims(entries, coordinator, request.job)
        return entries

    if args.watch:
        _watch(kind, _changes(kind, fetch), args.output)
    elif args.output:
        print_list(map(kind.document, fetch()), args.output)
    elif entries := fetch():
        print(kind.table(entries))
    else:
        print(f"No {args.kind}{f' in job {request.job}' if request.job else ''}.", file=sys.stderr)


Changes = Sequence[tuple[Any, bool]]
"""Entries, each with whether it has gone from the list."""


def _changes(kind: Kind, fetch: Callable[[], list[Any]]) -> Iterator[Changes]:
    is_missing = False

    def fetch_or_nothing() -> list[Any]:
        """The job may be about to start, or have been deleted."""
        nonlocal is_missing
        try:
            entries, is_missing = fetch(), False
        except MeshNotFoundError as error:
            if not is_missing:
                print(safe_lines(f"Still watching: {error}"), file=sys.stderr)
            entries, is_missing = [], True
        return entries

    before: dict[object, Any] = {}
    for entries in poll(fetch_or_nothing):
        now = {kind.key(entry): entry for entry in entries}
        gone = [(entry, True) for key, entry in before.items() if key not in now]
        new = [(e, False) for key, e in now.items() if key not in before or _differ(before[key], e)]
        before = now
        if gone or new:
            yield gone + new


def _differ(old: Any, new: Any) -> bool:
    """Time that merely passes is no change."""
    for clock in ("active_at", "waiting_seconds", "verdict_seconds"):
        if hasattr(old, clock):
            setattr(old, clock, getattr(new, clock))
    return bool(old != new)


def _watch(kind: Kind, changes: Iterator[Changes], form: str | None) -> None:
    widths: list[int] = []
    for changed in changes:
        if form:
            for entry, is_gone in changed:
                print_entry({**kind.document(entry), **({"gone": True} if is_gone else {})}, form)
            continue
        heading, *rows = kind.cells([entry for entry, _ in changed])
        rows = [[*row, "(gone)" * is_gone] for row, (_, is_gone) in zip(rows, changed, strict=True)]
        lines = [[printable(str(cell)) for cell in row] for row in [[*heading, ""], *rows]]
        needed = [max(map(len, column)) for column in zip(*lines, strict=True)]
        # What is printed can't be moved, so columns only ever widen.
        shown = lines[1:] if widths else lines
        widths = [max(pair) for pair in zip_longest(widths, needed, fillvalue=0)]
        for line in shown:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
