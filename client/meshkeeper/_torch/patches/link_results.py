"""Notes which operations are a link's, and keeps NCCL from delivering rubbish without an error.

An NCCL operation returns once it is queued. If a member dies, the only way to free the others is an
abort, after which the operation ends as if it had succeeded. An engine would then serve half of the
new weights, and never know.

So on a link, whatever says that an operation is done also waits until the GPU has done it, and
raises if the link has failed by then: a blocking call as it returns, and a `Work` in its `wait`.
An operation that torch starts in C++ is waited for in C++, out of our reach, so it is finished at
its start instead.
"""

from __future__ import annotations

import functools
import re
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work, c10d_logger
from torch.distributed import distributed_c10d as c10d

from .. import severing
from . import gloo_collectives, operations, waits

_STARTS_AN_OPERATION = re.compile(
    r"_?(all_?(reduce|gather|to)|broadcast|reduce|gather|scatter|send|recv|barrier|end_coalescing)"
)

_links: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
_guarded: weakref.WeakKeyDictionary[ProcessGroup, Callable[[], None]] = weakref.WeakKeyDictionary()
_works: weakref.WeakKeyDictionary[Work, ProcessGroup] = weakref.WeakKeyDictionary()
_starts: weakref.WeakKeyDictionary[ProcessGroup, dict[int, float]] = weakref.WeakKeyDictionary()
"""For each guarded group, the threads that are starting an operation on it, and since when."""
_this_thread = threading.local()
_installing = threading.Lock()


def follow(group: ProcessGroup) -> None:
    """Enter the group's operations in `gloo_collectives.owners`, which is all that Gloo needs."""
    with _installing:
        _patch_starts()
        _patch_logger()
    _links.add(group)


def guard(group: ProcessGroup, take_in_news: Callable[[], None]) -> None:
    """After `follow`. `take_in_news` notes any failure that a member has told of, at once."""
    with _installing:
        _patch_waits()
    _starts[group], _guarded[group] = {}, take_in_news
    operations.listen(group, functools.partial(_on_operation, weakref.ref(group)))


def forget_news(group: ProcessGroup) -> None:
    """The group has failed for good, and must not be kept alive by its guard."""
    if group in _guarded:
        _guarded[group] = lambda: None


def trust_finished(group: ProcessGroup) -> None:
    """Nothing has failed so far, so a later failure says nothing about what has finished."""
    for reference in _works.keyrefs():
        work = reference()
        if work is not None and _works.get(work) is group:
            with suppress(RuntimeError):
                if work.is_completed():
                    _works.pop(work, None)


def seconds_in_start(group: ProcessGroup) -> float:
    """For how long a thread has been in a call that only queues an operation, or 0."""
    now = time.monotonic()
    return now - min(_starts.get(group, {}).copy().values(), default=now)


def _check(group: ProcessGroup) -> None:
    _guarded[group]()
    if reason := severing.failure(group):
        raise dist.DistBackendError(f"the result of this operation can't be trusted: {reason}")


def _explain(group: ProcessGroup, error: RuntimeError) -> None:
    """To a thread that an abort has freed from connecting, NCCL reports a bug of its own."""
    if reason := severing.failure(group):
        raise dist.DistBackendError(reason) from error
    severing.note_failure(group, "an operation failed")  # No watchdog sees one that never started.


def _finish(group: ProcessGroup) -> None:
    torch.cuda.current_stream(group.bound_device_id).synchronize()
    _check(group)


def _on_operation(
    reference: weakref.ref[ProcessGroup], _: operations.IssuedOperation
) -> Callable[[], None] | None:
    group = reference()
    if group is None or getattr(_this_thread, "is_in_method", False):
        return None
    # If the start raises, nothing here hears of it. The entry then stays, and ends the link.
    _starts[group][threading.get_ident()] = time.monotonic()

    def finish() -> None:
        del _starts[group][threading.get_ident()]
        torch.cuda.synchronize(group.bound_device_id)  # Its stream is NCCL's own.
        _check(group)

    return finish


@functools.cache
def _patch_starts() -> None:
    for name in filter(_STARTS_AN_OPERATION.match, dir(ProcessGroup)):
        _patch(ProcessGroup, name, _starting(getattr(ProcessGroup, name)))


@functools.cache
def _patch_logger() -> None:
    """torch looks a group up to log its error, and raises `ValueError` instead if it has gone.

    An instance leaves torch's tables to make room for the next, while another thread may use it.
    """
    plain = c10d_logger._get_msg_dict

    def describe(function: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(function, *args, **kwargs)
        except ValueError:
            return {"func_name": function}

    c10d_logger._get_msg_dict = describe  # type: ignore[assignment]


@functools.cache
def _patch_waits() -> None:
    plain_future, plain_is_completed = Work.get_future, Work.is_completed

    def wait(rest: Callable[..., Any], self: Work, *args: Any, **kwargs: Any) -> Any:
        result = rest(self, *args, **kwargs)
        if group := _works.get(self):
            _finish(group)
            _works.pop(self, None)
        return result

    def get_future(self: Work) -> Any:
        if self in _works:
            self.wait()
        return plain_future(self)

    def is_completed(self: Work) -> bool:
        completed = plain_is_completed(self)
        if completed and (group := _works.get(self)):
            _check(group)
        return completed

    waits.add(waits.WaitStep.LINK, wait)
    for method in (get_future, is_completed):
        _patch(Work, method.__name__, method)


def _starting(plain: Callable[..., Any]) -> Callable[..., Any]:
    def start(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if self not in _links:
            return plain(self, *args, **kwargs)
        starts, thread = _starts.get(self, {}), threading.get_ident()
        _this_thread.is_in_method, starts[thread] = True, time.monotonic()
        try:
            work = plain(self, *args, **kwargs)
        except dist.DistBackendError as error:
            if not c10d._world.pg_coalesce_state:  # The thread goes on with its job's groups.
                severing.close_refused_transfers()
            _explain(self, error)
            raise
        finally:
            _this_thread.is_in_method = False
            starts.pop(thread, None)
        if work is not None:
            (_works if self in _guarded else gloo_collectives.owners)[work] = self
        elif self in _guarded:
            _finish(self)
        return work

    return start


def _patch(cls: type, name: str, method: Any) -> None:
    # pybind11 tells a subclass's override from a call to its base by the function's name.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(cls, name, waits.uncompiled(method))
