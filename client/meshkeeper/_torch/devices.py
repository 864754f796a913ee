"""Which device is this process's, and which one its NCCL groups are bound to."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from meshkeeper_proto.errors import InvalidConfigError

from .._arguments import launchers
from . import backends

_chosen: torch.device | None = None
"""A client's device. The current device won't do, since each thread has its own."""
_left_to_the_script: ContextVar[bool] = ContextVar("left_to_the_script", default=False)


def select(device: torch.device, rank: int | None) -> None:
    """Make this process's device the current one, unless the user has. A spare has no `rank`."""
    global _chosen
    module = _module_of(device.type)
    if module is None or _left_to_the_script.get():
        return
    bound = _bound_device()
    if bound is not None and bound.type == device.type and device.index not in (None, bound.index):
        raise InvalidConfigError(
            f"the client's device is {device}, but torch has bound the default group to {bound}. "
            f"Pass device_id={device.index} to init_process_group."
        )
    if device.index is not None:
        module.set_device(device.index)
    elif not module.is_initialized():
        if bound is not None and bound.type == device.type:
            module.set_device(bound.index)
        elif count := module.device_count():
            local_rank = launchers.local_rank(rank)
            if rank is None and local_rank is None and count > 1:
                raise InvalidConfigError(
                    f"this spare sees {count} devices, and can't know which of them is free. "
                    "Set LOCAL_RANK, pass a device with an index, or let it see only one."
                )
            module.set_device(((rank or 0) if local_rank is None else local_rank) % count)
    _chosen = current(device.type)


def select_if_none(device_type: str) -> None:
    """As a stock `DeviceMesh` does."""
    if _module_of(device_type) and current(device_type) is None:
        select(torch.device(device_type), dist.get_rank())


@contextmanager
def left_to_the_script() -> Iterator[None]:
    """A client that joins in here neither chooses a device nor initialises one."""
    token = _left_to_the_script.set(True)
    try:
        yield
    finally:
        _left_to_the_script.reset(token)


def current(device_type: str = "cuda") -> torch.device | None:
    """This thread's. None if asking would initialise a device."""
    module = _module_of(device_type)
    if module is None or not module.is_initialized():
        return None
    return torch.device(device_type, module.current_device())


def of_process() -> torch.device:
    """The GPU to use. Only the main thread's current one is trusted: others start on device 0."""
    is_main = threading.current_thread() is threading.main_thread()
    chosen = _chosen if _chosen is not None and _chosen.type == "cuda" and not is_main else None
    return chosen or torch.device("cuda", torch.cuda.current_device())


def to_bind(backend: str) -> torch.device | None:
    """The device of a new group. With one, NCCL connects as the group is built, and not later."""
    if not backends.has_nccl(backend):
        return None
    if (bound := _bound_device()) is not None:
        return bound
    is_cuda = _chosen is not None and _chosen.type == "cuda"
    return _chosen if is_cuda and backends.connects_when_made(backend) else None


def connects_in_build(backend: str) -> bool:
    """Whether a build of this backend blocks inside NCCL until all members have come."""
    return to_bind(backend) is not None or backends.connects_when_made(backend)


def _bound_device() -> torch.device | None:
    default = dist.group.WORLD
    return None if default is None else default.bound_device_id


def _module_of(device_type: str) -> Any:
    module = getattr(torch, device_type, None)
    return module if device_type != "cpu" and hasattr(module, "set_device") else None
