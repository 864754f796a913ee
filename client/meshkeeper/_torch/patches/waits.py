"""The one wrapper of `Work.wait`, and the ordered chain of steps behind it.

Several features have a say in a wait, and each is turned on when the script first needs it. If each
wrapped the method itself, the script's order of calls would decide which of them sees an error
first. So each adds a step here, at a fixed place.
"""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work


class WaitStep(enum.IntEnum):
    """The places in the chain, from the caller down to torch."""

    EXPLAIN = enum.auto()
    """`failures` replaces an error with the reason that the guard of `--share` has for it."""
    LINK = enum.auto()
    """`link_results` refuses a result on NCCL if its link has failed meanwhile."""
    TRANSFER = enum.auto()
    """`transfer_log` notes which sends and receives are waited for."""
    COLLECTIVE = enum.auto()
    """`failed_collectives` notes on which group a collective has failed."""


plain_wait: Any = Work.wait
"""The end of the chain. This becomes the method that our wrapper replaces."""
_chain = plain_wait
_steps: dict[WaitStep, Callable[..., Any]] = {}
_lock = threading.RLock()


def add(place: WaitStep, step: Callable[..., Any]) -> None:
    """Have each wait call `step(rest, work, *args, **kwargs)`, where `rest` is the next step."""
    global _chain, plain_wait
    with _lock:
        is_first, _steps[place] = not _steps, step
        chain = plain_wait = Work.wait if is_first else plain_wait
        for inner in sorted(_steps, reverse=True):
            chain = functools.partial(_steps[inner], chain)
        _chain = chain
        if is_first:
            Work.wait = uncompiled(wait)  # type: ignore[method-assign]


# pybind11 tells a subclass's override from a call to its base by this function's name.
def wait(self: Work, *args: Any, **kwargs: Any) -> Any:
    return (_chain if type(self) is Work else plain_wait)(self, *args, **kwargs)


def uncompiled(function: Any) -> Any:
    """As `torch.compiler.disable`, which takes seconds to import, and changes the frame's name."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
    return function
