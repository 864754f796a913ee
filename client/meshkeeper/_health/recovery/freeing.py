"""Frees this process from its job's groups, and sees to it that it doesn't go on with rubbish.

An NCCL operation that is aborted ends as if it had succeeded. Plain torch ends the process for that
reason. Here the process gets a grace instead: it ends unless `reset` is called in time, as a
recovery does. Until then, `check` raises. `taint` keeps the script from the garbage meanwhile.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch.distributed import ProcessGroup

from ..._arguments import settings
from ..._torch import groups, pending, severing
from ..._torch.patches import saving
from . import taint

log = logging.getLogger("meshkeeper")

_lock = threading.Lock()
_reasons: list[str] = []
"""Why groups were severed. It outlasts them, since their results do."""
_countdown: list[threading.Timer] = []


def job_groups() -> list[ProcessGroup]:
    """The default group, the clients' and plain torch's, but no independent one."""
    return [group for group in groups.registered() if group not in severing.independent]


def free(reason: str, doomed: Sequence[ProcessGroup] | None = None) -> None:
    """Sever these groups, or all of the job's. May be called from any thread, and again."""
    doomed = [g for g in (job_groups() if doomed is None else doomed) if not severing.is_severed(g)]
    if not doomed:
        return
    with _lock:
        _reasons.append(reason)
        if all(map(severing.is_on_gloo, doomed)):
            severing.sever(doomed, reason)
            return
        # A process that was in no operation has no rubbish, and may be writing a long checkpoint.
        started = pending.started_on_nccl()
        if any(map(severing.watchdog_error, doomed)) or pending.on_nccl():
            _start_countdown(reason)  # First, since an abort can hang.
        severing.sever(doomed, reason)
        if pending.started_on_nccl() != started:
            _start_countdown(reason)


def failure() -> str | None:
    """Why this process's results can't be trusted, since the last `reset`. It never blocks."""
    return next(filter(None, [*_reasons[:1], *map(severing.failure, job_groups())]), None)


def may_have_rubbish() -> bool:
    """Whether an NCCL operation was aborted or has failed. Severing idle groups doesn't count."""
    with _lock:  # A `free` that is under way may not know yet.
        unhandled = [group for group in job_groups() if not severing.is_severed(group)]
        return bool(_countdown) or any(map(severing.watchdog_error, unhandled))


def check() -> None:
    """Raise if there is a `failure`, once the results so far are final."""
    if torch.cuda.is_initialized() and not failure():
        # An operation that is still under way can be aborted later.
        torch.cuda.current_stream().synchronize()
    if reason := failure():
        raise taint.error(reason)


def check_before_sending(is_on_gpu: bool) -> None:
    """Raise if the data may be the output of an operation that has failed or was aborted.

    Unlike `check`, this lets a process go on whose groups were idle when they were severed.
    """
    _check_before_saving(is_on_gpu)
    if reason := next(filter(None, map(severing.failed_operation, job_groups())), None):
        raise taint.error(reason)


def guard_saves() -> None:
    """Have `torch.save` raise while the process may have garbage."""
    saving.check_with(_check_before_saving)


def _check_before_saving(is_on_gpu: bool) -> None:
    if not torch.cuda.is_initialized():  # Nor is it in a forked child, whose locks may be stuck.
        return
    if is_on_gpu and not _countdown and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
    if _countdown or may_have_rubbish():  # The first doesn't wait for an abort.
        raise taint.error(failure() or "an operation was aborted")


def reset() -> None:
    """The process drops its results. Whatever might call `free` must have been stopped."""
    with _lock:
        taint.clear()
        _reasons.clear()
        while _countdown:
            _countdown.pop().cancel()


@atexit.register
def _end_if_aborted() -> None:
    """A script must not report success after an aborted operation."""
    if _countdown and not hasattr(sys, "last_value"):  # Else it has failed by itself.
        _end(f"{_reasons[0]}, and the script ended without a call of recover()")


def _start_countdown(reason: str) -> None:
    if not _countdown:
        taint.mark(reason)
        grace = settings.abort_grace()
        why = f"{reason}, and recover() was not called within {grace:g} s"
        timer = threading.Timer(grace, _end, [why])
        timer.name, timer.daemon = "meshkeeper-countdown", True
        _countdown.append(timer)
        timer.start()


def _end(why: str) -> None:
    try:
        log.critical("ending this process: %s. An aborted NCCL operation leaves rubbish.", why)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
    finally:
        os._exit(1)


os.register_at_fork(after_in_child=_countdown.clear)
