"""Notes on which group a collective has failed, for `severing.failure`. A Work doesn't say that."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

from .. import groups, severing
from . import waits

owners: weakref.WeakKeyDictionary[Work, ProcessGroup] = weakref.WeakKeyDictionary()
"""The group of each operation on a link over Gloo. A link's failure is not its job's."""

is_completed = Work.is_completed
"""torch's own, which raises nothing for an operation that has failed."""


def install(has_broken: Callable[[ProcessGroup], bool]) -> None:
    waits.add(waits.WaitStep.COLLECTIVE, functools.partial(_wait, has_broken))


def _wait(
    has_broken: Callable[[ProcessGroup], bool], rest: Any, work: Work, *args: Any, **kwargs: Any
) -> Any:
    try:
        return rest(work, *args, **kwargs)
    except RuntimeError as error:
        if is_completed(work):  # Else only this wait has timed out.
            own = _group_of(work)
            for group in [own] if own else filter(has_broken, groups.registered()):
                severing.note_failed_operation(group, f"a collective failed: {error}")
        raise


def _group_of(work: Work) -> ProcessGroup | None:
    """A waiting call such as `dist.all_reduce` has the group among its variables."""
    if work in owners:
        return owners[work]
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    group = frame.f_locals.get("group") if frame and frame.f_globals is vars(c10d) else None
    return group if isinstance(group, ProcessGroup) else None
