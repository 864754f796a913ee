"""Whether this process has operations under way, and whether they move."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass, field

from torch.distributed import distributed_c10d as c10d

from . import captures, groups, recorder, severing, transfers
from .patches import transfer_log


@dataclass
class _Baseline:
    at: float = 0.0
    counts: dict[recorder.Key, recorder.Count] = field(default_factory=dict)


_baseline = _Baseline()


def write_off() -> None:
    """Ignore all that was started so far: a recorder lists a failed operation for ever."""
    _baseline.at, _baseline.counts = time.time(), recorder.counts()


def on_any_backend() -> bool:
    return bool(transfers.waiting or _unfinished() or _is_inside_torch()) or on_nccl()


def on_nccl() -> bool:
    """True also where it can't be known."""
    names = {g.group_name for g in groups.registered() if not severing.is_on_gloo(g)}
    if not names:
        return False
    if not recorder.is_on() or _unfinished() - {recorder.GLOO} or _is_inside_torch():
        return True
    if any(not route.on_cpu for route, _ in transfer_log.blocked()):
        return True
    # A lazy group connects at its first operation, which is recorded only after that.
    if any(group.is_connecting for group in recorder.used_groups()):
        return True
    # Transfers and collectives are numbered apart, so counts can be equal by chance.
    return bool(captures.under_way) or any(
        entry.group in names and entry.started_at > _baseline.at and not entry.finished
        for entry in recorder.entries()
    )


def _unfinished() -> set[str]:
    """The recorders whose counts show an operation."""
    return {
        key[0]
        for key, count in recorder.counts().items()
        if count.started != count.finished and count != _baseline.counts.get(key)
    }


def progress() -> object:
    """A value that stays the same only while no operation ends. It is cheap to take."""
    if recorder.is_on():
        collectives: object = {key: count.finished for key, count in recorder.counts().items()}
    else:
        collectives = [group.collectives for group in recorder.used_groups()]
    return collectives, transfer_log.events


def started_on_nccl() -> object:
    """A value that changes when an operation starts there."""
    counts = recorder.counts()
    return {key: count.started for key, count in counts.items() if key[0] != recorder.GLOO}


def _is_inside_torch() -> bool:
    """Whether a thread is in a call of `torch.distributed`, or in our patches right below one."""
    for innermost in sys._current_frames().values():
        frame = innermost
        while frame.f_back and frame.f_globals.get("__package__") == transfer_log.__package__:
            frame = frame.f_back
        if frame.f_globals is vars(c10d):
            return True
    return False
