"""Counts the groups that this rank asked for, and writes and prints the findings."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.text import printable

from ..._arguments import launchers
from ..._arguments.variables import whole_or_none
from .._rules import Rule, as_text
from .findings import Finding, Hazard, advised_rules

# So many equal groups from one line, all left alive, are taken for a loop that leaks.
_LEAK = 5
_HEADING = "# Written by an audit. Use it with `meshkeeper run --share --rules FILE`.\n"


def uses_gpu(identity: Identity) -> bool:
    return "nccl" in identity.backend


@dataclass(eq=False)
class GroupCost:
    """What one group that was built has cost so far."""

    identity: Identity
    connected: bool = False


@dataclass
class _Tally:
    """All requests for one identity."""

    identity: Identity
    default: bool
    rule: str | None
    built: int = 0
    connected: int = 0
    memory: Counter[GroupCost] = field(default_factory=Counter)
    """The bytes that each connection took, if they could be measured."""
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By site and `group_desc`."""

    @property
    def duplicate(self) -> bool:
        return self.default or self.calls.total() > 1

    def as_json(self) -> dict[str, Any]:
        return {
            "tag": None if self.default else self.identity.key,
            "ranks": list(self.identity.ranks.sequence()),
            "backend": self.identity.backend,
            "options": self.identity.options,
            "lane": self.identity.lane,
            "rule": self.rule,
            "default": self.default,
            "requested": self.calls.total(),
            "built": self.built,
            "connected": self.connected,
            "memory_bytes": list(self.memory.values()),
            "sites": list(dict.fromkeys(site for site, _ in self.calls)),
            "group_descs": list(dict.fromkeys(desc for _, desc in self.calls if desc)),
        }


_Source = tuple[Identity, str, str]
"""An identity without its lane, a site and a `group_desc`."""


class AuditReport:
    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        *,
        shared: bool,
        write_rules: str | os.PathLike[str] | None = None,
    ) -> None:
        self._path = None if path is None else _check_path(os.fspath(path), "report")
        self.rules_path = (
            None if write_rules is None else _check_path(os.fspath(write_rules), "rules")
        )
        if self.rules_path and (shared or "{rank}" in self.rules_path):
            raise InvalidConfigError(
                "only an audit can write rules: sharing doesn't note how each duplicate is used"
                if shared
                else "one rules file serves all ranks, so its name can't contain {rank}"
            )
        if self.rules_path and self.rules_path == self._path:
            raise InvalidConfigError("the report and the rules need a file each")
        self.shared = shared
        self.given_rules: Sequence[Rule] = ()
        """The user's own, which the written file repeats so that it can take their place."""
        self.before_finish: Callable[[], None] = lambda: None
        self._findings: dict[Finding, None] = {}
        self._undestroyed: Counter[_Source] = Counter()
        self._sources: dict[str, _Source] = {}  # By group name.
        self._entries: dict[Identity, _Tally] = {}
        self._left_to_torch: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._write_errors: dict[str, OSError] = {}
        launcher = launchers.innermost() or launchers.TORCHRUN
        self._rank = whole_or_none(launcher.rank) or 0

    def begin_world(self, rank: int) -> None:
        with self._lock:
            # The last world took its groups along, so they don't add up to a leak.
            self._undestroyed = Counter(dict(self._leaks()))
            self._sources.clear()
            self._rank = rank
            self._write()

    def add(
        self,
        identity: Identity,
        site: str,
        group_desc: str | None,
        *,
        rule: str | None,
        default: bool,
        built: str | None,
    ) -> None:
        """`built` is the group's name, if it was built for this request."""
        with self._lock:
            entry = self._entries.setdefault(identity, _Tally(identity, default, rule))
            entry.rule = entry.rule or rule
            if built is not None:
                entry.built += 1
                self._sources[built] = source = replace(identity, lane=""), site, group_desc or ""
                self._undestroyed[source] += 1
            entry.calls[site, group_desc or ""] += 1
            self._write()

    def add_connection(self, cost: GroupCost, memory: int | None) -> None:
        """The group has connected. Another call adds the memory that it took later."""
        with self._lock:
            entry = self._entries[cost.identity]
            entry.connected += not cost.connected
            cost.connected = True
            if memory:
                entry.memory[cost] += memory
            self._write()

    def add_left_to_torch(self, site: str, reason: str) -> None:
        with self._lock:
            self._left_to_torch[site, reason] += 1
            self._write()

    def add_destroyed(self, name: str) -> None:
        with self._lock:
            if source := self._sources.pop(name, None):
                self._undestroyed[source] -= 1
                if self._undestroyed[source] >= _LEAK - 1:
                    self._write()

    def add_findings(self, findings: list[Finding]) -> None:
        with self._lock:
            self._findings |= dict.fromkeys(findings)
            self._write()

    def write_rules(self, *, afresh: bool = False) -> None:
        """Add to the file. Other processes of this run write there too."""
        if self.rules_path is None:
            return
        with self._lock:
            path, rest = Path(self.rules_path), as_text(self.given_rules)
            with contextlib.suppress(OSError, UnicodeError):
                if not afresh and (text := path.read_text("utf-8")).startswith(_HEADING):
                    rest = text.removeprefix(_HEADING)
            entries = [
                f"# {why}\n{line}"
                for rule, why in advised_rules(list(self._findings)).items()
                if (line := as_text([rule])) not in rest
            ]
            self._save("rules file", path, "".join([_HEADING, *entries, rest]))

    def finish(self) -> None:
        if os.getpid() != self._pid:  # A forked child inherits its parent's exit handlers.
            return
        self.before_finish()
        with self._lock:
            self._write()
            # The launcher may kill rank 0 when another rank fails, so a failed rank speaks too.
            lines = self._summary() if self._rank == 0 or hasattr(sys, "last_value") else []
            for what, error in self._write_errors.items():
                lines.append(f"meshkeeper: the {what} was not written: {error}")
        sys.stderr.write("".join(f"{printable(line, 1000)}\n" for line in lines))

    def _totals(self) -> dict[str, int]:
        entries, unshared = self._entries.values(), self._left_to_torch.total()
        return {
            "requested": unshared + sum(entry.calls.total() for entry in entries),
            "distinct": unshared + sum(not entry.default for entry in entries),
            "built": unshared + sum(entry.built for entry in entries),
        }

    def _summary(self) -> list[str]:
        totals = ", ".join(f"{count} {what}" for what, count in self._totals().items())
        lines = [f"meshkeeper: process groups of rank {self._rank}: {totals}"]
        lines += self._gpu_summary()
        for entry in self._entries.values():
            if not (entry.duplicate or entry.rule):
                continue
            notes = [f"{entry.calls.total()} requested", f"{entry.built} built"]
            if uses_gpu(entry.identity):
                sizes = " + ".join(map(_mebibytes, entry.memory.values()))
                notes.append(f"{entry.connected} connected" + f" ({sizes} MiB)" * bool(sizes))
            notes += ["duplicates the default group"] * entry.default
            notes += [f"rule {entry.rule}"] * bool(entry.rule)
            lines.append(f"  {entry.identity}: {', '.join(notes)}")
            for (site, desc), count in entry.calls.items():
                lines.append(f"    {site} {desc}".rstrip() + f" ({count} times)" * (count > 1))
        lines += [f"  not shareable, {why}: {site}" for site, why in self._left_to_torch]
        for (identity, site, _), count in self._leaks():
            lines.append(f"  made {count} times and never destroyed, {identity}: {site}")
        lines += [f"  not safe to share, {hazard}" for hazard in self._hazards()]
        if self._hazards():
            lines.append("  Share only with these rules, in a file that you pass as `--rules`:")
            rules = as_text(advised_rules(list(self._findings)))
            lines += [f"    {line}" for line in rules.splitlines()]
        elif not self.shared and any(entry.duplicate for entry in self._entries.values()):
            lines.append("  `meshkeeper run --share` builds each of them once.")
        if self.rules_path and self._hazards() and "rules file" not in self._write_errors:
            lines.append(f"  They are in {self.rules_path}.")
        return lines

    def _gpu_summary(self) -> list[str]:
        entries = [entry for entry in self._entries.values() if uses_gpu(entry.identity)]
        built, connected = sum(e.built for e in entries), sum(e.connected for e in entries)
        line = f"  on NCCL: {connected} connected, {built - connected} never used"
        if sizes := self._memory():
            which = "" if len(sizes) == connected else f"{len(sizes)} of "
            line += f"; {which}the connections took {_mebibytes(sum(sizes))} MiB of GPU memory"
        return [line] if built else []

    def _memory(self) -> list[int]:
        return [size for entry in self._entries.values() for size in entry.memory.values()]

    def _hazards(self) -> list[Hazard]:
        return [finding for finding in self._findings if isinstance(finding, Hazard)]

    def _leaks(self) -> list[tuple[_Source, int]]:
        return [(source, count) for source, count in self._undestroyed.items() if count >= _LEAK]

    def _write(self) -> None:
        """Runs after every change, because a rank that is killed gets no chance at exit."""
        if self._path is None or (self._rank != 0 and "{rank}" not in self._path):
            return
        groups = [(entry, entry.as_json()) for entry in self._entries.values()]
        findings = {
            "rank": self._rank,
            "shared": self.shared,
            **self._totals(),
            "connected": sum(entry.connected for entry, _ in groups),
            "memory_bytes": sum(self._memory()) or None,
            "duplicates": [group for entry, group in groups if entry.duplicate],
            "groups": [group for _, group in groups],
            "unshareable": [
                {"site": site, "reason": reason, "requested": count}
                for (site, reason), count in self._left_to_torch.items()
            ],
            "unsafe": [hazard.as_json() for hazard in self._hazards()],
            "leaks": [
                {"site": site, "ranks": list(identity.ranks.sequence()), "undestroyed": count}
                for (identity, site, _), count in self._leaks()
            ],
        }
        path = Path(self._path.replace("{rank}", str(self._rank)))
        self._save("report", path, json.dumps(findings) + "\n")

    def _save(self, what: str, path: Path, text: str) -> None:
        scratch = path.with_name(f".{path.name}.{self._rank}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(text, "utf-8")
            scratch.replace(path)
            self._write_errors.pop(what, None)
        except OSError as error:  # Never worth stopping the training for.
            self._write_errors[what] = error


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f}"


def _check_path(given: str, what: str) -> str:
    """Make it absolute, as the script may change directory, and refuse what can't work."""
    path = Path(os.path.realpath(given))
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if nearest == path and not path.is_file():
        problem = "it is not a regular file"
    elif nearest != path and not nearest.is_dir():
        problem = f"{nearest} is not a folder"
    else:
        return str(path)
    raise InvalidConfigError(printable(f"can't write the {what} to '{given}': {problem}"))
