"""Notes sends and receives, and which of them a thread is waiting for, in `transfers`.

Watching needs that: the flight recorder leaves out Gloo's transfers, and has NCCL's only once both
ends have connected. A recovery needs it to count messages, and to end a wait. They share one
wrapper, since every Python call here adds a few percent to the time of a small message. By itself
it changes no outcome. Transfers that torch starts in C++, as compiled code does, don't come here.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed import DistNetworkError, ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

from .. import handles, severing
from ..transfers import Route as Route
from ..transfers import log_of, logs, mark, unawaited, waiting
from . import waits

Transfer = tuple[Route, int]
"""With its number on the route."""

events = 0
"""Grows whenever a transfer starts, or a wait for one ends."""


def routes_of(group: ProcessGroup) -> tuple[Route, ...]:
    log = logs.get(id(group))
    return tuple(log.routes.copy().values()) if log else ()


def blocked() -> list[Transfer]:
    """The transfers that some thread is waiting for, or is starting on a GPU."""
    return [(route, number) for _, route, number in waiting.copy().values()]


@functools.cache
def install() -> None:
    for name in ("send", "recv", "recv_anysource"):
        setattr(ProcessGroup, name, _starter(name))
    waits.add(waits.WaitStep.TRANSFER, _wait)


def _wait(rest: Callable[..., Any], work: Work, *args: Any, **kwargs: Any) -> Any:
    global events
    key = id(work)
    started: Any = unawaited.get(key)
    if started is None or started[0]() is not work:
        return rest(work, *args, **kwargs)
    _, route, number = started
    if number > route.awaited:
        route.awaited = number
    try:
        waiting[key] = started
        unawaited.pop(key, None)
        if waits.plain_wait(work, *args, **kwargs):  # The rest of the chain is for collectives.
            return True
        # Only an interrupted wait returns False.
        raise DistNetworkError("a connection was closed in the middle of this send or receive")
    except RuntimeError as error:
        if group := route.group():
            severing.note_failed_operation(group, f"a send or a receive failed: {error}")
        raise
    finally:
        waiting.pop(key, None)
        events += 1


def _starter(name: str) -> Any:
    plain, kind, is_send = getattr(ProcessGroup, name), name[:4], name == "send"

    def start(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        global events
        try:
            tensors, peer, tag = args
            log = logs[id(self)]
            route = log.routes[kind, peer, tensors[0].is_cpu]
            share = mark(log.rank, peer, tag) if is_send else -mark(peer, log.rank, tag)
        except Exception:  # The first on its route, or not called as `torch.distributed` does.
            log = log_of(self)
            route, share = _read_call(name, self, args, kwargs)
        # Before torch moves its sequence number, or a transfer could pass for a collective.
        log.balance += share
        number = route.started = route.started + 1
        events += 1
        try:
            if route.on_cpu:
                work = plain(self, *args, **kwargs)
            else:
                work = _start_on_gpu(route, plain, self, args, kwargs)
        except BaseException:
            log.refused = True
            raise
        if type(work) is Work:
            unawaited[id(work)] = weakref.ref(work), route, number
        return work

    # pybind11 tells a subclass's override from a call to its base by the function's name.
    start.__name__, start.__code__ = name, start.__code__.replace(co_name=name)
    return waits.uncompiled(start)


def _read_call(name: str, group: ProcessGroup, args: Any, kwargs: Any) -> tuple[Route, int]:
    """A transfer's route, and its share of the group's balance."""
    group = handles.shared_group(group)
    log = log_of(group)
    peer_name = {"send": ["dstRank"], "recv": ["srcRank"]}.get(name, [])
    given = dict(zip(["tensors", *peer_name, "tag"], args, strict=False)) | kwargs
    try:
        tensors, tag = given.get("tensors", given.get("tensor")), given.get("tag", 0)
        on_cpu = (tensors[0] if isinstance(tensors, list | tuple) else tensors).is_cpu
        peer, share = None, 0
        if peer_name:
            peer = operator.index(given[peer_name[0]])
            share = mark(log.rank, peer, tag) if name == "send" else -mark(peer, log.rank, tag)
    except Exception:  # torch says what is wrong with the call.
        log.refused = True
        return Route(weakref.ref(group), name[:4], None, True), 0
    key = name[:4], peer, on_cpu
    return log.routes.setdefault(key, Route(weakref.ref(group), *key)), share


def _start_on_gpu(route: Route, plain: Any, group: ProcessGroup, args: Any, kwargs: Any) -> Any:
    """The first on its route blocks, until both ends have connected."""
    thread = threading.get_ident()
    try:
        waiting[thread] = None, route, route.started
        work = plain(group, *args, **kwargs)
    finally:
        waiting.pop(thread, None)
    if group in c10d._world.pg_coalesce_state:  # The program waits for its batch as a whole.
        route.awaited = route.started
    return work
