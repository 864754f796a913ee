"""The one place that resets what a process remembers of ranks, sizes and groups.

A survivor must begin a generation as its replacement does, which is a new process. But torch and
the frameworks assume that a process keeps its rank and its groups for life.

what is remembered                  what becomes of it        when
----------------------------------  ------------------------  -----------------------------------
saves under way, their helper       ended                     a generation ends
process and their cached plans
threads that an attempt started     their operations raise    a generation ends
gradients, DTensor's RNG tracker,   dropped                   a generation ends
and the compiler's own groups
DDP and FSDP wrappers               they raise                a generation ends
compiled code                       dropped                   the rank or the size changes, or
                                                              the code can't outlast its groups
the compiler's caches on disk       keyed by rank and size    from the first attempt on
meshes, DTensors and samplers       they raise                the rank or the size changes
DTensor's caches, on every thread   they no longer match      the rank or the size changes
the launcher's variables            set                       an attempt begins
accelerate's and Lightning's ranks  set, or an error          an attempt begins
a rank that the worker has lost     -1, and saves raise       the loop ends on a spare

At the same rank and size, groups are built again under their old names. So compiled code, meshes
and DTensor's caches stay right, and are kept. What goes by a single group's name, such as symmetric
memory's workspace, is dropped as that group is built.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from .._torch import caches, kept_objects
from .._torch.patches import cache_keys, frameworks, lifetimes, saves
from . import seat_variables

_seat: tuple[int, int] | None = None
"""The rank and the world's size in the last generation."""
_store_address = ""
_attempt = ExitStack()


def begin_generation(store_address: str) -> None:
    """Call it once the generation's default group exists."""
    global _seat, _store_address
    _store_address = store_address
    saves.install()
    kept_objects.note_new_modules()
    before, _seat = _seat, (dist.get_rank(), dist.get_world_size())
    if before and before != _seat:
        caches.forget_compiled_code()
        kept_objects.expire_meshes_and_samplers(old_world_size=before[1])
    lifetimes.begin()


@contextmanager
def ending_generation() -> Iterator[None]:
    """Goes around taking down the generation's groups."""
    _attempt.close()  # The script may have left the last loop without closing it.
    lifetimes.end()
    saves.interrupt()
    caches.review_compiled_code()
    yield
    saves.finish_off()
    lifetimes.screen_operations()
    caches.forget_rng_tracker()
    kept_objects.reset_modules()


def prepare_for_attempts() -> None:
    """What is slow, so that a spare does it before the job waits for it."""
    cache_keys.install()
    kept_objects.note_new_modules()
    kept_objects.note_existing_parameters()


@contextmanager
def in_attempt(device: str) -> Iterator[None]:
    global _attempt
    rank, world_size = dist.get_rank(), dist.get_world_size()
    _attempt.close()
    with ExitStack() as _attempt:
        _attempt.enter_context(seat_variables.exported(rank, world_size, _store_address, device))
        _attempt.enter_context(frameworks.following(rank, world_size))
        _attempt.enter_context(lifetimes.bound())
        yield


def end_as_spare() -> None:
    """The script goes on after the loop, and must not save its stale model as the job's."""
    seat_variables.withdraw_rank()
    saves.refuse_lone_saves()


def free_memory(device: str) -> None:
    """A GPU has no room for two models, and FSDP's modules are in reference cycles.

    A full collection takes longer than all the rest of a recovery, so the CPU goes without. What is
    freed stays in torch's cache, where NCCL can't get it for the new groups.
    """
    if device != "cpu":
        gc.collect()
        getattr(getattr(torch, device, None), "empty_cache", bool)()
