"""The file in which a worker lists its imports, for its standby to repeat."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class ImportRecord:
    """It grows by one line of JSON for each module, and for each file of the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.busy_mark = path.with_suffix(".busy")
        """Exists while the worker is inside an import."""

    def modules(self) -> list[str]:
        return [entry["module"] for entry in self._entries() if "module" in entry]

    def has_torch_first(self) -> bool:
        first = (entry["module"] for entry in self._entries() if entry.get("is_first"))
        return any(name.partition(".")[0] == "torch" for name in first)

    def is_outdated(self) -> bool:
        """Whether the user's code has been edited, and may now import in another order."""
        files = (entry for entry in self._entries() if "file" in entry)
        return any(_modified_at(entry["file"]) != entry["modified_at"] for entry in files)

    def size(self) -> int:
        with suppress(OSError):
            return self.path.stat().st_size
        return 0

    def add_module(self, name: str, is_first: bool) -> None:
        """`is_first` says that not even an earlier import had changed the environment."""
        self._add({"module": name, "is_first": is_first})

    def add_file(self, path: str) -> None:
        self._add({"file": os.path.abspath(path), "modified_at": _modified_at(path)})

    def _add(self, entry: dict[str, Any]) -> None:
        if entry not in self._entries():
            with self.path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def _entries(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError, ValueError):  # The last line may be half written.
            yield from map(json.loads, self.path.read_text().splitlines())


def _modified_at(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
