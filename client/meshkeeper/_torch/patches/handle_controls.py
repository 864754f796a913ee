"""Keeps what one holder does to its handle from silently reaching the other holders.

Aborting a group, shutting it down and changing its timeout all act on its backends, which handles
share. None of these calls goes through the dispatcher.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from .. import groups, handles
from .diversion import DivertedCall, divert


@functools.cache
def install(guard_of: Callable[[Any], Any]) -> None:
    """`guard_of` gives a group's `Guard`, or None if the group is not shared."""
    cls: Any = ProcessGroup
    plain_abort, plain_shutdown, plain_set_timeout = cls.abort, cls.shutdown, cls.set_timeout

    # pybind11 tells a subclass's override from a call to its base by these functions' names.
    def abort(self: ProcessGroup) -> None:
        if guard := guard_of(self):
            guard.before_abort(self)
        plain_abort(self)

    def shutdown(self: ProcessGroup) -> None:
        if not handles.is_handle(self):  # A handle's backends end with the shared group.
            plain_shutdown(self)

    def set_timeout(self: ProcessGroup, timeout: timedelta) -> None:
        if guard := guard_of(self):
            guard.set_timeout(self, timeout.total_seconds())
        else:
            plain_set_timeout(self, timeout)

    def set_pg_timeout(call: DivertedCall) -> Any:
        """Up to 2.13, this function goes to the backends by itself."""
        group: Any = call.get("group") or dist.group.WORLD
        is_ours = isinstance(group, ProcessGroup) and guard_of(group)
        return set_timeout(group, call.get("timeout")) if is_ours else call.stock()

    def shrink_group(call: DivertedCall) -> Any:
        group = call.get("group") or dist.group.WORLD
        if call.get("shrink_flags") and guard_of(group):  # The only flag aborts what is under way.
            guard_of(group).before_abort(group)
        return call.stock()

    cls.abort, cls.shutdown, cls.set_timeout = abort, shutdown, set_timeout
    divert(c10d._set_pg_timeout, set_pg_timeout)
    divert(c10d._abort_process_group, _abort_process_group)
    if hasattr(c10d, "shrink_group"):
        divert(c10d.shrink_group, shrink_group)


def _abort_process_group(call: DivertedCall) -> Any:
    group = call.get("group")
    if group is None or group is dist.group.WORLD:
        handles.unregister_all()
    elif groups.is_registered(group) and handles.is_handle(group):
        group.abort()
        return dist.destroy_process_group(group)
    return call.stock()
