"""Gets DDP and DTensor out of a Gloo collective whose peer died in the middle of a message.

Gloo never fails such a collective, and `gloo_collectives` gives up on it only if Python does the
waiting. DDP and functional collectives wait in C++, where they would stay until the group's
timeout. So each of their waits is made in Python first, and torch's own then finds the work done:

- DDP's reducer waits for its buckets in a callback at the end of `backward`. Ours is queued first.
- DDP waits for a broadcast of its parameters or buffers right away, and so do we.
- A functional collective is waited for in the operator `wait_tensor`, which is given its output.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed import Work
from torch.distributed import distributed_c10d as c10d

from .. import private_names
from . import operations, waits

_BACKWARD = "torch.autograd.graph"
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")

_unawaited: dict[int, Work] = {}
"""Collectives that were started from C++, by the address of each of their outputs' storage."""


@functools.cache  # The kernel lasts as long as the library does.
def install() -> torch.library.Library:
    private_names.require(private_names.NATIVE_WAITS)
    functional = torch.ops._c10d_functional.wait_tensor.default
    keys: Any = torch.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)

    def wait_tensor(keyset: Any, tensor: torch.Tensor) -> Any:
        if _unawaited and tensor.is_cpu and (work := _unawaited.pop(_address(tensor), None)):
            work.wait()
        return functional._handle.redispatch_boxed(keyset & below, tensor)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("wait_tensor", waits.uncompiled(wait_tensor), "BackendSelect", with_keyset=True)
    operations.observe(_note)
    return library


def forget() -> None:
    """After a failure. A work keeps its tensors, and its group's connections."""
    _unawaited.clear()


def _note(kind: str, outputs: Any, started: Any, caller: str) -> None:
    if caller == c10d.__name__ or kind in ("send", "recv") or started is None:
        return
    tensors = outputs if isinstance(outputs, list) else [outputs]
    if not tensors or not isinstance(tensors[0], torch.Tensor) or not tensors[0].is_cpu:
        return
    work: Any = Work.unbox(started[-1] if isinstance(started, tuple) else started)
    if work is None:
        return
    if kind == "all_reduce" and caller == _BACKWARD:
        torch.autograd.Variable._execution_engine.queue_callback(work.wait)
    elif kind == "broadcast" and caller in _DDP:
        work.wait()
    else:
        for address, earlier in _unawaited.copy().items():
            if earlier.is_completed():
                _unawaited.pop(address, None)
        _unawaited.update({_address(t): work for t in tensors if t.layout == torch.strided})


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
