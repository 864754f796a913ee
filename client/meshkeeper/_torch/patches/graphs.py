"""Notes when a CUDA graph is captured, and which groups it uses. See `../captures.py`."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from .. import captures, handles
from . import operations

_listening: weakref.WeakKeyDictionary[Any, list[tuple[ProcessGroup, operations.Listener]]]
_listening = weakref.WeakKeyDictionary()


@functools.cache
def note_captures() -> None:
    cls: Any = torch.cuda.CUDAGraph
    plain_begin, plain_end = cls.capture_begin, cls.capture_end

    @functools.wraps(plain_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with captures.beginning:
            result = plain_begin(graph, *args, **kwargs)
            captures.under_way.add(graph)
        return result

    @functools.wraps(plain_end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain_end(graph, *args, **kwargs)
        finally:
            captures.under_way.discard(graph)

    cls.capture_begin, cls.capture_end = capture_begin, capture_end


@functools.cache
def install() -> None:
    cls: Any = torch.cuda.CUDAGraph
    plain_begin, plain_end, plain_reset = cls.capture_begin, cls.capture_end, cls.reset

    @functools.wraps(plain_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = plain_begin(graph, *args, **kwargs)
        used = captures.by_graph.setdefault(graph, weakref.WeakSet())
        _listening[graph] = [
            (group, functools.partial(_note, used, group)) for group in list(c10d._world.pg_map)
        ]
        for group, listener in _listening[graph]:
            operations.listen(group, listener)
        return result

    @functools.wraps(plain_end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        for group, listener in _listening.pop(graph, ()):
            operations.forget(group, listener)
        return plain_end(graph, *args, **kwargs)

    @functools.wraps(plain_reset)
    def reset(graph: Any) -> None:
        plain_reset(graph)
        captures.by_graph.pop(graph, None)

    cls.capture_begin, cls.capture_end, cls.reset = capture_begin, capture_end, reset


def _note(used: weakref.WeakSet[ProcessGroup], group: ProcessGroup, _: object) -> None:
    used.add(handles.shared_group(group))
