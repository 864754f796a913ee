"""What torch's compiler and DTensor remember of a generation."""

from __future__ import annotations

import sys
from typing import Any

import torch

from . import captures, groups

_RECOMPILATIONS = 8
"""torch's default limit for one function. Past it, the function runs uncompiled."""
_COMPILERS_GROUPS = (
    ("torch._dynamo.distributed", "_COMPILE_PG"),
    ("torch._dynamo.distributed", "_GUARD_PG"),
    ("torch._inductor.distributed_autotune", "_AUTOTUNE_PG"),
)
"""The compiler makes each of these groups once for the process, when it first needs it."""


def review_compiled_code() -> None:
    """Keep what can serve the next generation at the same rank. Call it while the groups exist."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return
    codes = filter(None, (code() for code in dynamo.convert_frame.input_codes.seen))
    variants = max(map(len, map(dynamo.eval_frame._debug_get_cache_entry_list, codes)), default=0)
    if (
        _forget_compilers_groups()
        or captures.have_been_reset.is_set()
        or any(map(captures.is_captured, groups.registered()))
        or _ranks_compile_together()
        or 2 * variants > dynamo.config.accumulated_recompile_limit
    ):
        forget_compiled_code()
    else:
        # A function that is tied to one group or module is compiled again after each recovery.
        limit = max(dynamo.config.recompile_limit, variants + _RECOMPILATIONS)
        dynamo.config.recompile_limit = limit


def _forget_compilers_groups() -> bool:
    """Returns whether there were any. If so, the ranks compile together."""
    made = [
        (module, name)
        for path, name in _COMPILERS_GROUPS
        if getattr(module := sys.modules.get(path), name, None) is not None
    ]
    for module, name in made:
        setattr(module, name, None)
    return bool(made)


def _ranks_compile_together() -> bool:
    """If they do, a replacement that compiles would wait for survivors that have no need to."""
    inductor = sys.modules.get("torch._inductor.config")
    passes = getattr(inductor, "aten_distributed_optimizations", None)
    return bool(
        getattr(torch._functorch.config, "_sync_decision_cross_ranks", False)
        or getattr(passes, "enable_overlap_scheduling", False)
    )


def forget_compiled_code() -> None:
    """Compiled code has ranks, sizes and groups' names as constants, and no guard checks them."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    captures.have_been_reset.clear()


def forget_rng_tracker() -> None:
    """DTensor makes its tracker with a broadcast, in which a replacement would wait alone."""
    random: Any = sys.modules.get("torch.distributed.tensor._random")
    if random:
        random._rng_tracker = None
