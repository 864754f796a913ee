"""What a job does today to meet: each rank connects to a `TCPStore`, and all pass one barrier."""

from __future__ import annotations

import ctypes
import threading
import time
from datetime import timedelta
from typing import Any

from .processes import BenchmarkError, Pipe

_TIMEOUT = timedelta(minutes=10)


def serve(pipe: Pipe) -> None:
    _prepare()
    store = _store(0, is_master=True)
    pipe.send(store.port)
    threading.Event().wait()


def arrive(pipe: Pipe, port: int, world_size: int) -> None:
    """One thread plays all ranks, so their waits come last and the store never has to park one."""
    _prepare()
    pipe.send(None)
    pipe.recv()
    started = time.perf_counter()
    ranks = [_store(port, is_master=False) for _ in range(world_size)]
    for rank in ranks:
        if rank.add("arrived", 1) == world_size:
            rank.set("all", "here")
    if not ranks[0].check(["all"]):
        raise BenchmarkError("the barrier lost count")
    for rank in ranks:
        rank.wait(["all"])
    pipe.send(time.perf_counter() - started)
    threading.Event().wait()


def _prepare() -> None:
    import torch  # noqa: F401 - Outside the time.

    # torch looks up a name for each connection, which would flood DNS and be all that is measured.
    ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", b"files")


def _store(port: int, is_master: bool) -> Any:
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", port, None, is_master, _TIMEOUT, wait_for_workers=False)
