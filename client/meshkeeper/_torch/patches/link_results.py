"""Keeps a link from sending garbage, and from delivering garbage without an error.

**Sending.** The data may be the output of one of the job's own operations, which has failed or is
about to be aborted. So an operation on a link first waits until the GPU has produced its data, and
is refused if the job has failed by then. That ends the link, whose members would be out of step.

**Delivering.** An NCCL operation returns once it is queued. If a member dies, the only way to free
the others is an abort, after which the operation ends as if it had succeeded. An engine would then
serve half of the new weights, and never know. So whatever says that an operation is done also waits
until the GPU has done it, and raises if the link has failed by then: a blocking call as it returns,
and a `Work` in its `wait`. An operation that torch starts in C++ is waited for in C++, out of our
reach, so it is finished at its start instead.
"""

from __future__ import annotations

import functools
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work, c10d_logger
from torch.distributed import distributed_c10d as c10d

from .. import gpu_tensors, severing
from . import failed_collectives, operations, waits

_STARTS_AN_OPERATION = re.compile(
    r"_?(all_?(reduce|gather|to)|broadcast|reduce|gather|scatter|send|recv|barrier|end_coalescing)"
)
_TRANSFERS = (12, 13, 14)  # Send, receive, and receive from anyone, in c10d's `OpType`.


@dataclass(slots=True)
class _GuardedLink:
    read_news: Callable[[], None]
    check_before_sending: Callable[[bool], None]
    is_on_nccl: bool
    starts: dict[int, float] = field(default_factory=dict)
    """The threads that are starting an operation on NCCL, and since when."""


_links: weakref.WeakKeyDictionary[ProcessGroup, _GuardedLink] = weakref.WeakKeyDictionary()
_unchecked: weakref.WeakKeyDictionary[Work, ProcessGroup] = weakref.WeakKeyDictionary()
"""The operations on NCCL whose results are not yet known to be good."""
_this_thread = threading.local()
_installing = threading.Lock()


def guard(
    group: ProcessGroup, read_news: Callable[[], None], check_before_sending: Callable[[bool], None]
) -> None:
    """`read_news` notes, without blocking, any failure that a member has told of.

    `check_before_sending` is told whether the data is on a GPU, and raises if the job has failed.
    """
    with _installing:
        _install()
    _links[group] = _GuardedLink(read_news, check_before_sending, group.bound_device_id is not None)
    operations.listen(group, functools.partial(_on_operation, weakref.ref(group)))


def forget_news(group: ProcessGroup) -> None:
    """The group has failed for good, and must not be kept alive by its guard."""
    if group in _links:
        _links[group].read_news = lambda: None


def trust_finished(group: ProcessGroup) -> None:
    """Nothing has failed so far, so a later failure says nothing about what has finished."""
    for reference in _unchecked.keyrefs():
        work = reference()
        if work is not None and _unchecked.get(work) is group:
            with suppress(RuntimeError):
                if work.is_completed():
                    _unchecked.pop(work, None)


def seconds_in_start(group: ProcessGroup) -> float:
    """For how long a thread has been in a call that only queues an operation on NCCL, or 0."""
    now = time.monotonic()
    return now - min(_links[group].starts.copy().values(), default=now)


@contextmanager
def _ending_link_on_error(group: ProcessGroup, reason: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        severing.note_failure(group, reason)
        raise


def _check_job(group: ProcessGroup, kind: str, is_on_gpu: bool) -> None:
    if not kind.startswith("recv"):
        with _ending_link_on_error(group, "this process's own job has failed"):
            _links[group].check_before_sending(is_on_gpu)


def _check_link(group: ProcessGroup) -> None:
    _links[group].read_news()
    if reason := severing.failure(group):
        raise dist.DistBackendError(f"the result of this operation can't be trusted: {reason}")


def _explain(group: ProcessGroup, error: RuntimeError) -> None:
    """To a thread that an abort has freed from connecting, NCCL reports a bug of its own."""
    if reason := severing.failure(group):
        raise dist.DistBackendError(reason) from error
    severing.note_failure(group, "an operation failed")  # No watchdog sees one that never started.


def _finish(group: ProcessGroup) -> None:
    with _ending_link_on_error(group, "the wait for an operation failed"):
        torch.cuda.current_stream(group.bound_device_id).synchronize()
    _check_link(group)


def _on_operation(
    reference: weakref.ref[ProcessGroup], operation: operations.IssuedOperation
) -> Callable[[], None] | None:
    """Guards an operation that torch starts in C++."""
    group = reference()
    if group is None or getattr(_this_thread, "is_in_method", False):
        return None
    link = _links[group]
    _check_job(group, operation.kind, torch.cuda.is_initialized())
    if not link.is_on_nccl:
        return None
    # If the start raises, nothing here hears of it. The entry then stays, and ends the link.
    link.starts[threading.get_ident()] = time.monotonic()

    def finish() -> None:
        del link.starts[threading.get_ident()]
        torch.cuda.synchronize(group.bound_device_id)  # Its stream is NCCL's own.
        _check_link(group)

    return finish


@functools.cache
def _install() -> None:
    for name in filter(_STARTS_AN_OPERATION.match, dir(ProcessGroup)):
        _patch(ProcessGroup, name, _starting(name, getattr(ProcessGroup, name)))
    _patch_waits()
    _patch_logger()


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


def _patch_waits() -> None:
    plain_future, plain_is_completed = Work.get_future, Work.is_completed

    def wait(rest: Callable[..., Any], work: Work, *args: Any, **kwargs: Any) -> Any:
        result = rest(work, *args, **kwargs)
        if _unchecked and (group := _unchecked.get(work)):
            _finish(group)
            _unchecked.pop(work, None)
        return result

    def get_future(self: Work) -> Any:
        if self in _unchecked:
            self.wait()
        return plain_future(self)

    def is_completed(self: Any) -> bool:
        completed = plain_is_completed(self)
        if completed and (group := _unchecked.get(self)):
            _check_link(group)
        elif group := failed_collectives.owners.get(self):
            if completed and self._get_op_type() not in _TRANSFERS:
                self.wait()  # On Gloo, one that has failed counts as completed too.
            elif not completed and severing.is_severed(group):
                _check_link(group)  # A send or a receive completes only in its wait.
        return completed

    waits.add(waits.WaitStep.LINK, wait)
    for method in (get_future, is_completed):
        _patch(Work, method.__name__, method)


def _starting(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def start(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        link = _links.get(self)
        if link is None:
            return plain(self, *args, **kwargs)
        if name != "_end_coalescing":  # Each operation of the batch has been checked.
            _check_job(self, name, gpu_tensors.any_in((args, kwargs)))
        thread = threading.get_ident()
        try:
            _this_thread.is_in_method = True
            if link.is_on_nccl:
                link.starts[thread] = time.monotonic()
            work = plain(self, *args, **kwargs)
        except dist.DistBackendError as error:
            if not c10d._world.pg_coalesce_state:  # The thread goes on with its job's groups.
                severing.close_refused_transfers()
            _explain(self, error)
            raise
        finally:
            _this_thread.is_in_method = False
            link.starts.pop(thread, None)
        if work is not None:
            (_unchecked if link.is_on_nccl else failed_collectives.owners)[work] = self
        elif link.is_on_nccl:
            _finish(self)
        return work

    return start


def _patch(cls: type, name: str, method: Any) -> None:
    # pybind11 tells a subclass's override from a call to its base by the function's name.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(cls, name, waits.uncompiled(method))
