"""Lets `torch.save` be refused before it opens its file, which may hold the last good checkpoint.

torch's distributed checkpoints write each tensor with `torch.save` too, and so does `pickle`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import gpu_tensors
from .diversion import DivertedCall, divert


@functools.cache
def check_with(check: Callable[[bool], None]) -> None:
    """`check` is told whether some of the data is on a GPU, and may raise."""

    def save(call: DivertedCall) -> Any:
        check(gpu_tensors.any_in(call.get("obj")))
        return call.stock()

    divert(torch.save, save)
