"""Notes when a CUDA graph is captured, and which groups it uses. See `../captures.py`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from .. import captures, handles
from . import operations
from .wrapping import wrap

_listening: weakref.WeakKeyDictionary[Any, list[tuple[ProcessGroup, operations.Listener]]]
_listening = weakref.WeakKeyDictionary()


@functools.cache
def note_captures() -> None:
    wrap(torch.cuda.CUDAGraph, "capture_begin", _begin)
    wrap(torch.cuda.CUDAGraph, "capture_end", _end)


@functools.cache
def note_groups() -> None:
    wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_listening)
    wrap(torch.cuda.CUDAGraph, "capture_end", _end_listening)
    wrap(torch.cuda.CUDAGraph, "reset", _reset)


def _begin(plain: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    with captures.beginning:
        plain(graph, *args, **kwargs)
        captures.under_way.add(graph)


def _end(plain: Callable[..., None], graph: Any) -> None:
    try:
        plain(graph)
    finally:
        captures.under_way.discard(graph)


def _begin_listening(plain: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    plain(graph, *args, **kwargs)
    used = captures.by_graph.setdefault(graph, weakref.WeakSet())
    _listening[graph] = [
        (group, functools.partial(_note, used, group)) for group in list(c10d._world.pg_map)
    ]
    for group, listener in _listening[graph]:
        operations.listen(group, listener)


def _end_listening(plain: Callable[..., None], graph: Any) -> None:
    for group, listener in _listening.pop(graph, ()):
        operations.forget(group, listener)
    plain(graph)


def _reset(plain: Callable[..., None], graph: Any) -> None:
    plain(graph)
    captures.by_graph.pop(graph, None)


def _note(used: weakref.WeakSet[ProcessGroup], group: ProcessGroup, _: object) -> None:
    used.add(handles.shared_group(group))
