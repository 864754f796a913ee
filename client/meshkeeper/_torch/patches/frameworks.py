"""Makes accelerate, Hugging Face's Trainer and Lightning follow a worker's rank, or raise.

They read the rank and the world's size once, from the launcher's variables or from torch, and keep
them in a singleton or in a trainer. The singletons are corrected as each attempt begins. A trainer
can't be, and Lightning's has the size in its arguments, so each is checked as it starts to train.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from meshkeeper_proto.errors import MeshkeeperError

from .importing import after_import
from .wrapping import wrap

_in_attempt = False


def _of_accelerator(accelerator: Any) -> tuple[int, int]:
    return accelerator.process_index, accelerator.num_processes


def _of_trainer(trainer: Any) -> tuple[int, int]:
    return trainer.args.process_index, trainer.args.world_size


def _of_lightning(trainer: Any) -> tuple[int, int]:
    """The size is the one from `devices` and `num_nodes`."""
    strategy = trainer.strategy
    if hasattr(strategy, "num_processes") and hasattr(strategy, "num_nodes"):
        return strategy.global_rank, strategy.num_processes * strategy.num_nodes
    return strategy.global_rank, strategy.world_size


# The module, the class, the method that starts training, and what reads its rank and world size.
_ENTRY_POINTS = (
    ("accelerate.accelerator", "Accelerator", "prepare", _of_accelerator),
    ("transformers.trainer", "Trainer", "train", _of_trainer),
    ("lightning.pytorch.trainer.trainer", "Trainer", "fit", _of_lightning),
    ("pytorch_lightning.trainer.trainer", "Trainer", "fit", _of_lightning),
    ("lightning.fabric.fabric", "Fabric", "launch", _of_lightning),
    ("lightning_fabric.fabric", "Fabric", "launch", _of_lightning),
)


@contextmanager
def following(rank: int, world_size: int) -> Iterator[None]:
    """Goes around an attempt."""
    global _in_attempt
    _install()
    _correct_singletons(rank, world_size)
    _in_attempt = True
    try:
        yield
    finally:
        _in_attempt = False


def _correct_singletons(rank: int, world_size: int) -> None:
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = rank
    if accelerate := sys.modules.get("accelerate.state"):
        for singleton in (accelerate.PartialState, accelerate.AcceleratorState):
            state = singleton._shared_state
            # One that a spare made before it had a rank would still train alone, and so must raise.
            if state.get("backend"):
                state.update(process_index=rank, num_processes=world_size)


@functools.cache
def _install() -> None:
    for entry_point in _ENTRY_POINTS:
        after_import(entry_point[0], functools.partial(_guard, *entry_point))


def _guard(module: str, name: str, method: str, read: Callable[[Any], tuple[int, int]]) -> None:
    def checked(plain: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _in_attempt and dist.is_initialized():
            _check(f"{module.partition('.')[0]}'s {name}", *read(trainer))
        return plain(trainer, *args, **kwargs)

    wrap(getattr(sys.modules[module], name), method, checked)


def _check(what: str, rank: int, world_size: int) -> None:
    if (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
        raise MeshkeeperError(
            f"{what} would train as rank {rank} of {world_size}, but in this attempt the process "
            f"is rank {dist.get_rank()} of {dist.get_world_size()}. Make it and its arguments "
            "inside each attempt, for that many processes. Or leave out attempts(), and start the "
            "script with `meshkeeper launch`, which restarts its processes."
        )
