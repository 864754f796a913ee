"""Sets the launcher's variables to what a launcher would have given the worker's present rank.

Frameworks read their rank there, and torch's checkpoint helper reads where rank 0 is. A spare has
none of these variables, and a worker whose rank has changed has those of its launch.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .._arguments import launchers
from .._arguments.variables import variable
from .._torch import devices

_RANKS = ("ROLE_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_SIZES = ("ROLE_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")


@contextmanager
def exported(rank: int, world_size: int, store_address: str, device: str) -> Iterator[None]:
    """`RANK` and `WORLD_SIZE` stay afterwards. The rest go back, since a recovery reads them."""
    host, _, port = store_address.rpartition(":")
    wanted = {
        **{name: rank for name in _RANKS if variable(name)},
        **{name: world_size for name in _SIZES if variable(name)},
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        # Lightning ignores RANK unless this variable exists, though it may be empty.
        "TORCHELASTIC_RUN_ID": variable("TORCHELASTIC_RUN_ID"),
        "LOCAL_RANK": _local_rank(device),
    }
    earlier = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update({name: str(value) for name, value in wanted.items()})
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    try:
        yield
    finally:
        for name in wanted.keys() - earlier.keys():
            os.environ.pop(name, None)
        os.environ.update(earlier)


def withdraw_rank() -> None:
    """Scripts take a missing `RANK` for 0, so a worker that has no rank gets torch's -1."""
    os.environ["RANK"] = "-1"


def _local_rank(device: str) -> int:
    """The local rank chooses the GPU, so it stays. Without one, frameworks would train alone."""
    if variable("LOCAL_RANK") in ("", "-1") and (current := devices.current(device)):
        return current.index
    return launchers.local_rank_hint() or 0
