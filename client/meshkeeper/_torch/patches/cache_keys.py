"""Adds the rank and the world's size to the keys of the compiler's caches on disk.

AOTAutograd turns a DTensor's operations into this rank's own, such as taking its shard. But its key
knows only the mesh, which is equal on all ranks, so a worker would get another rank's code. A graph
that reaches Inductor has such numbers written out, and ranks may share it unless it has
collectives, for which some passes ask for the rank again.

`torch.compiler.config.cache_key_tag` won't do: it holds for one thread, and scripts overwrite it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .importing import after_import
from .wrapping import wrap

_MODULE = "torch._inductor.codecache"


@functools.cache
def install() -> None:
    after_import(_MODULE, _patch)


def _patch() -> None:
    inductors = sys.modules[_MODULE].FxGraphHashDetails  # AOTAutograd's key is of a subclass.

    def init(plain: Callable[..., None], key: Any, *args: Any, **kwargs: Any) -> None:
        plain(key, *args, **kwargs)
        may_differ = type(key) is not inductors or "c10d" in getattr(key.gm, "code", "")
        if may_differ and dist.is_initialized():
            key.meshkeeper_seat = dist.get_rank(), dist.get_world_size()

    wrap(inductors, "__init__", init)
