"""Tables for people, and JSON or YAML for scripts."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any

import yaml

from meshkeeper_proto.model.text import printable

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def safe_lines(text: str) -> str:
    """Text of several lines, in which nothing can steer the terminal."""
    return "\n".join(printable(line, 2000) for line in text.split("\n"))


def table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> str:
    """Aligned columns: to the left, and from the column `right_from` on to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first_right = len(widths) if right_from is None else right_from
    return "\n".join(
        "  ".join(
            cell.ljust(widths[at]) if at < first_right else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def print_document(document: Any, form: str) -> None:
    if form == "json":
        print(json.dumps(document))
    else:
        yaml.dump(document, sys.stdout, _DUMPER, default_flow_style=None, sort_keys=False)


def print_entry(document: Any, form: str) -> None:
    """One of a list that has no end: a line of JSON, or an item in YAML."""
    print_document(document if form == "json" else [document], form)


def print_list(documents: Iterable[Any], form: str) -> None:
    """One entry at a time: a large job's groups are small on the wire, but huge spelled out."""
    empty = True
    for document in documents:
        if form == "json":
            print("[" if empty else ",", json.dumps(document), sep="\n  ", end="")
        else:
            print_document([document], form)
        empty = False
    if empty:
        print("[]")
    elif form == "json":
        print("\n]")


def timestamp(at: float) -> str | None:
    return f"{datetime.fromtimestamp(at, timezone.utc):%Y-%m-%dT%H:%M:%SZ}" if at else None


def ago(at: float) -> str:
    return f"{duration(max(0, time.time() - at))} ago" if at else "never"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
