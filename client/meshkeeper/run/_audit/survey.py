"""Watches the use of all groups of one world, and pools with the other ranks what it finds.

A rank sees only its own groups, and only its own side of a transfer, but all members of a group
must end up with the same rules. So a rank posts each finding to the others. The first to post one
also rewrites the rules file, from all that was posted, since the job may be killed at any moment.
When the world ends, one rank on each node writes it once more, for nodes that share no disk.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import threading
import weakref
from dataclasses import asdict

import torch.distributed as dist
from torch.distributed import ProcessGroup

from meshkeeper_proto.model.identity import Identity

from ..._arguments import launchers
from ..._torch import groups
from ..._torch.patches import operations
from ..._torch.patches.interception import World
from .._advice import RequestOrigin
from .._rules import Rule
from .bulletin import Bulletin
from .findings import Alias, Finding, decode, encode
from .report import AuditReport
from .usage import Duplicates, GroupUse

_PATIENCE_SECONDS = 5
# Tells a later world of this run, here or in a helper process, to keep the file's rules.
_STARTED_FILE = "_MESHKEEPER_WRITTEN_RULES"


class Survey:
    def __init__(self, world: World, number: int, report: AuditReport) -> None:
        """`number` counts the worlds of this process: they may have one store, as restarts do."""
        default = dist.group.WORLD
        assert default is not None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        store = None if world.simulated else groups.default_store()
        self._bulletin = Bulletin(store, f"meshkeeper-audit/{attempt}/{number}")
        self._report = report
        self._duplicates: dict[Identity, Duplicates] = {}
        self._uses: weakref.WeakKeyDictionary[ProcessGroup, tuple[Duplicates, GroupUse]]
        self._uses = weakref.WeakKeyDictionary()
        self._posted: set[Finding] = set()
        self._lock = threading.RLock()
        self.add(default, world.identity, None)
        first_of_node = launchers.local_rank_hint() == 0
        self._collects = world.rank == 0 or bool(report.rules_path and first_of_node)
        if report.rules_path and os.environ.get(_STARTED_FILE) != report.rules_path:
            os.environ[_STARTED_FILE] = report.rules_path
            if self._collects:  # An earlier run's rules must not pass for this one's.
                report.write_rules(afresh=True)
                self._collect()

    def add(self, group: ProcessGroup, identity: Identity, origin: RequestOrigin | None) -> None:
        if identity.backend == "fake" and identity.backend != dist.get_backend():
            return  # A placeholder for a mesh dim, which sends nothing.
        fresh = Duplicates(identity, self._bulletin, self._post)
        duplicates = self._duplicates.setdefault(identity, fresh)
        use = duplicates.add(origin, groups.get_timeout(group))
        self._uses[group] = duplicates, use
        operations.listen(group, functools.partial(duplicates.record, use))
        if origin and identity.ranks.size > 1:
            key, ours = f"origin/{identity.key}/{use.number}", json.dumps(asdict(origin.rule))
            if (theirs := self._bulletin.first(key, ours)) != ours:
                self._post(Alias((origin.rule, Rule(**json.loads(theirs)))))

    def destroy(self, group: ProcessGroup) -> None:
        duplicates, use = self._uses.get(group, (None, None))
        if duplicates and use and use.origin:
            duplicates.destroy(use)

    def end(self) -> None:
        for duplicates in list(self._duplicates.values()):
            duplicates.end()
        failed = hasattr(sys, "last_value")
        self._bulletin.leave(_PATIENCE_SECONDS if self._collects and not failed else 0)
        if self._collects:
            self._collect()
        self._bulletin.close()

    def _post(self, finding: Finding) -> None:
        with self._lock:
            if finding not in self._posted:
                self._posted.add(finding)
                self._report.add_findings([finding])
                if self._bulletin.post(encode(finding)) and self._report.rules_path:
                    self._collect()

    def _collect(self) -> None:
        """Ranks write without a lock, so each goes on until what it wrote is still all there is."""
        with self._lock:
            written, lines = None, self._bulletin.lines()
            while lines is not None and lines != written:
                self._report.add_findings([decode(line) for line in lines])
                self._report.write_rules()
                written, lines = lines, self._bulletin.lines()
            if written is None:
                self._report.write_rules()
