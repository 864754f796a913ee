"""Makes a collective's `wait()` raise when Gloo has lost track of it, where it would hang.

When a connection breaks, Gloo fails the operations that wait for it, but forgets the one whose
message was under way. Nothing can end that one before the group's timeout, so the wait is made in
steps, and given up. A wait that torch makes in C++ doesn't come through here.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

from .. import groups, severing

_STEP = timedelta(seconds=0.1)
# c10d's OpType, without the transfers and the kinds of Work that take no timeout.
_COLLECTIVES = frozenset([*range(12), 15])

owners: weakref.WeakKeyDictionary[Work, ProcessGroup] = weakref.WeakKeyDictionary()
"""Of the operations on links. A link fails alone, so only its own waits may be ended."""


def wait(
    has_broken: Callable[[ProcessGroup], bool],
    plain_wait: Any,
    work: Work,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A step of `waits`. It also notes a failure, for `severing.failure`."""
    try:
        if not args and not kwargs and _is_gloo_collective(work):
            return _wait_for_collective(work, plain_wait)
        return plain_wait(work, *args, **kwargs)
    except RuntimeError as error:
        if work.is_completed():  # Else only this wait has timed out.
            own = _group_of(work)
            for group in [own] if own else filter(has_broken, groups.registered()):
                severing.note_failure(group, f"a collective failed: {error}")
        raise


def _is_gloo_collective(work: Any) -> bool:
    # A Work doesn't say whose it is, and on NCCL a wait with a timeout means something else.
    if work._get_op_type() not in _COLLECTIVES:
        return False
    configs = c10d._world.pg_backend_config
    if _all_gloo(frozenset(configs.values())) and not torch.cuda.is_initialized():
        return True
    group = _group_of(work)
    return group is not None and _all_gloo(frozenset([configs.get(group, "")]))


@functools.cache
def _all_gloo(configs: frozenset[str]) -> bool:
    return {pair.rpartition(":")[2] for pair in ",".join(configs).split(",")} == {"gloo"}


def _wait_for_collective(work: Work, plain_wait: Any) -> Any:
    while True:
        try:
            return plain_wait(work, _STEP)
        except RuntimeError:
            pass
        if work.is_completed():
            return plain_wait(work)
        if group := _group_of(work):
            is_lost = severing.is_severed(group)
        else:
            is_lost = all(map(severing.is_severed, groups.registered())) or severing.any_stuck()
        if is_lost and not work.is_completed():
            raise cut_off("collective")


def _group_of(work: Work) -> ProcessGroup | None:
    """A Work doesn't say whose it is, but a waiting call such as `dist.all_reduce` does."""
    if work in owners:
        return owners[work]
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    group = frame.f_locals.get("group") if frame and frame.f_globals is vars(c10d) else None
    return group if isinstance(group, ProcessGroup) else None


def cut_off(what: str) -> RuntimeError:
    error: RuntimeError = dist.DistNetworkError(
        f"a connection to another rank was closed in the middle of this {what}"
    )
    return error
