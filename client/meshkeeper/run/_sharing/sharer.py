"""Answers each intercepted request with a handle on a shared group, under `--share`."""

from __future__ import annotations

import atexit
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.distributed import ProcessGroup

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_TIMEOUT_SECONDS

from ..._torch import devices, groups, handles
from ..._torch.patches import handle_controls, handle_names, traffic
from ..._torch.patches.interception import GroupRequest, World
from .. import _child_processes
from .._advice import RequestOrigin
from .._audit.auditor import Auditor
from .._audit.report import AuditReport
from .._rules import Rule
from .guard import Guard, guard_of, guards
from .messenger import Messenger

if TYPE_CHECKING:
    from ...client import MeshClient

log = logging.getLogger("meshkeeper")


class Sharer(Auditor):
    """Gets groups from the coordinator. It is in the job for as long as the default group lives."""

    def __init__(self, job: str, rules: Sequence[Rule], report: AuditReport, launched: int) -> None:
        """`launched` is the launcher's `WORLD_SIZE`, which the script may overwrite."""
        super().__init__(rules, report)
        self._job, self._launched = job, launched
        self._client: MeshClient | None = None
        self._messenger: Messenger | None = None
        self._timeout = 0.0

    @property
    def answers(self) -> bool:
        return self._client is not None

    def begin(self, world: World) -> None:
        # Not at the top: this module is loaded by `import torch`, which the client may be in.
        from ..._arguments import settings
        from ..._runtime import process
        from ...client import MeshClient

        super().begin(world)
        # Joining can't wait for the first request: a rank may be a member of no group at all.
        if world.simulated:
            return
        size = world.identity.ranks.size
        if reason := _child_processes.why_not_the_jobs(self._job, size, self._launched):
            log.warning(
                "meshkeeper: the groups of this world are not shared, because %s. To share them, "
                "set WORLD_SIZE to its size, and then call share() with another job than %s.",
                reason,
                self._job,
            )
            return
        # The first client gives up quickly on an absent coordinator. The one that stays waits for
        # a slow rank as long as torch would have.
        patience = max(world.timeout, dist.default_pg_timeout.total_seconds())
        with devices.left_to_the_script(), MeshClient(job=self._job):
            timeout = settings.timeout(None) or min(patience, MAX_TIMEOUT_SECONDS)
            self._client = MeshClient(job=self._job, timeout=timeout)
        _child_processes.announce(self._job, joined=True)
        membership = process.current().membership
        assert membership
        assert membership.session.joined
        default = dist.group.WORLD
        assert default
        # The store may outlive a launch, so keys start with the id of the generation.
        prefix = f"meshkeeper/guard/{membership.session.joined.generation}"
        self._messenger = Messenger(groups.default_store(), prefix, world.rank, size)
        # A thread that comes back from the store while the interpreter exits would abort it.
        atexit.register(self._messenger.close)
        handle_names.install()
        handle_controls.install(guard_of)
        self._timeout = world.timeout
        guards[default] = Guard(default, world.identity, self._messenger, self._timeout, False)

    def end(self) -> None:
        super().end()
        messenger, self._messenger = self._messenger, None
        if messenger:
            atexit.unregister(messenger.close)
            messenger.close()
        for guard in list(guards.values()):
            guard.close()
        client, self._client = self._client, None
        if client:
            _child_processes.announce(self._job, joined=False)
            client.close()

    def release(self, group: ProcessGroup) -> bool:
        guard = guards.get(handles.shared_group(group))
        if not self._client or not guard:
            return super().release(group)
        if group is guard.group:  # The script has found it in torch's tables. Its handles follow.
            return True
        handles.unregister(group)
        del guard.holders[group]
        if not handles.registered(guard.group):
            super().release(guard.group)
        # In a late exit handler, the process has already left its job.
        with suppress(MeshkeeperError):
            self._client.release(guard.group)
        if groups.is_registered(guard.group):
            guard.apply_timeouts()
        else:
            guard.close()
        return True

    def _obtain(
        self, request: GroupRequest, origin: RequestOrigin, stock: Callable[[], ProcessGroup]
    ) -> tuple[ProcessGroup, bool]:
        if not self._client or not self._messenger:
            return super()._obtain(request, origin, stock)
        timeout = request.timeout and min(request.timeout.total_seconds(), MAX_TIMEOUT_SECONDS)
        existing = groups.registered()
        group = self._client.new_group(
            request.identity.ranks.sequence(),
            request.backend,
            timeout or None,
            request.options,
            request.identity.lane or None,
            sort_ranks=False,
            group_desc=request.group_desc,
        )
        built = group not in existing
        # A recovery could keep the group only by counting its traffic, and that misses handles.
        traffic.forget(group)
        if group not in guards:
            guards[group] = Guard(group, request.identity, self._messenger, self._timeout, built)
        return guards[group].add_handle(origin, request.group_desc, timeout or None), built
