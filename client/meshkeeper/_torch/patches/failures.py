"""Lets Meshkeeper say why an operation failed, where torch only reports a closed connection."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work

from . import waits


@functools.cache  # The kernel lasts as long as the library does.
def explain_with(explain: Callable[[], None]) -> torch.library.Library:
    """Call `explain` whenever a wait fails. It may raise a better error."""
    functional = torch.ops._c10d_functional.wait_tensor.default
    keys: Any = torch.DispatchKey

    def wait(rest: Callable[..., Any], work: Work, *args: Any, **kwargs: Any) -> Any:
        try:
            return rest(work, *args, **kwargs)
        except RuntimeError:
            explain()
            raise

    def wait_tensor(tensor: torch.Tensor) -> Any:
        try:
            return functional._op_dk(keys.CompositeExplicitAutograd, tensor)
        except RuntimeError:
            explain()
            raise

    waits.add(waits.WaitStep.EXPLAIN, wait)
    library = torch.library.Library("_c10d_functional", "IMPL")
    # Functional collectives, and so DTensors, wait in C++.
    if functional.has_kernel_for_dispatch_key(keys.CompositeExplicitAutograd):
        library.impl("wait_tensor", waits.uncompiled(wait_tensor), "CPU")
    return library
