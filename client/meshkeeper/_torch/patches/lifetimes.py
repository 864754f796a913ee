"""Keeps a thread that was started for one generation away from the groups of the next.

The problem: a thread may outlive a failure, as one that writes a checkpoint does. Its next
collective finds the new default group, or a rebuilt group by its name. There it waits for a peer
that has no such thread, or it meets a collective of the training loop and mixes up their data.

The cure: a thread can be bound to the lifetime of a generation. The threads that it starts, and the
tasks that it gives to a `ThreadPoolExecutor`, are then bound to the same. Once that lifetime has
ended, their operations raise. A thread that was started before the loop is bound to none, and so
can serve one attempt after another.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .. import private_names, severing
from . import operations
from .wrapping import wrap


@dataclass(eq=False, slots=True)
class Lifetime:
    ended_by: threading.Thread | None = None
    """The thread that went on to recover."""


_current = Lifetime()
_bound: weakref.WeakKeyDictionary[threading.Thread, Lifetime | None] = weakref.WeakKeyDictionary()


def begin() -> None:
    global _current
    _current = Lifetime()


def end() -> None:
    _current.ended_by = threading.current_thread()
    _bound.pop(_current.ended_by, None)


@contextmanager
def bound() -> Iterator[None]:
    """Bind this thread to the current generation for a while, unless it is bound already."""
    _pass_on_to_new_threads()
    thread = threading.current_thread()
    if _bound.get(thread) or _current.ended_by is thread:
        yield
        return
    _bound[thread] = _current
    try:
        yield
    finally:
        _bound.pop(thread, None)


def has_ended(thread: threading.Thread) -> bool:
    lifetime = _bound.get(thread)
    return lifetime is not None and lifetime.ended_by is not None


def screen_operations() -> None:
    """Call it after `end`. Screening slows each operation, so it starts only if it is needed."""
    if any(map(has_ended, threading.enumerate())):
        _start_screening()


@functools.cache
def _start_screening() -> None:
    private_names.require(private_names.INTERCEPTION)
    operations.screen(_refuse_if_ended)


def _refuse_if_ended(group: ProcessGroup) -> None:
    thread = threading.current_thread()
    if has_ended(thread) and group not in severing.independent:  # A link outlasts a recovery.
        raise dist.DistError(
            f"the thread {thread.name!r} works for an attempt that has ended, so it can't use the "
            "groups of a later one. Start it anew in each attempt, or once before the loop."
        )


@functools.cache
def _pass_on_to_new_threads() -> None:
    wrap(threading.Thread, "start", _start)
    wrap(ThreadPoolExecutor, "submit", _submit)


def _start(plain: Callable[..., None], thread: threading.Thread) -> None:
    if not thread.name.startswith("meshkeeper"):  # The client's threads serve every generation.
        _bound.setdefault(thread, _bound.get(threading.current_thread()))
    plain(thread)


def _submit(
    plain: Callable[..., Any], pool: object, task: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    lifetime = _bound.get(threading.current_thread())

    @functools.wraps(task, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        # The worker stays bound afterwards, since it goes on to run the future's callbacks.
        _bound[threading.current_thread()] = lifetime
        if lifetime and lifetime.ended_by:  # It was still queued when `screen_operations` looked.
            _start_screening()
        return task(*args, **kwargs)

    return plain(pool, run, *args, **kwargs)
