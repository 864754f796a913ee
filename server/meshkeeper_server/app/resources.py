"""What the coordinator's process must arrange in order to hold a huge job."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import os
import platform
import resource
import sys
from collections import deque
from collections.abc import Callable

# About twice what a rank with four groups, and its share of a sidecar's stream, take in a join.
_BLOCKS_PER_RANK = 100
# A roster has the fewest. A tag has about twice as many.
_STORED_BYTES_PER_BLOCK = 5
# Scanning what a list of all jobs makes in one period takes about as long again, so a burst of new
# objects doesn't wait for the period's end.
_BURST = 10_000
_LOOKS_PER_PERIOD = 5
# Counting the blocks of a huge heap takes many milliseconds.
_PERIODS_PER_COUNT = 10
_COUNTS_KEPT = 15
_M_ARENA_MAX = -8


def raise_descriptor_limit() -> None:
    """Each connection takes a descriptor, and the soft limit is often 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses a soft limit of infinity.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def share_one_heap() -> None:
    """Call it before any thread starts.

    glibc gives each thread a heap of its own, and what is freed there serves only that heap. gRPC
    spreads a restarted job over its threads anew, so the process would grow with each restart.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def favour_the_event_loop() -> None:
    """The loop lets go of the GIL dozens of times in one call.

    While another thread reads a costly message, each of those would cost it Python's default 5 ms.
    """
    sys.setswitchinterval(0.0005)


async def collect_garbage(
    ranks: Callable[[], int], stored_bytes: Callable[[], int], period: float = 0.1
) -> None:
    """Run the garbage collector by hand, in place of Python's own schedule, until cancelled.

    While a huge job joins, Python would scan its millions of live objects over and over. Each scan
    stops all threads, including those that renew the lease and answer probes. So new objects are
    scanned once, a few at a time, and then frozen. The whole heap is scanned only when it has grown
    by more than the running `ranks` and the store can explain. It must have stayed so for a while,
    since reading a long rank list makes millions of objects that go by themselves.
    """
    gc.disable()
    live = sys.getallocatedblocks()
    counts = deque([live], _COUNTS_KEPT)
    try:
        while True:
            for look in range(_PERIODS_PER_COUNT * _LOOKS_PER_PERIOD):
                if look % _LOOKS_PER_PERIOD == 0 or gc.get_count()[0] >= _BURST:
                    gc.collect()
                    gc.freeze()
                await asyncio.sleep(period / _LOOKS_PER_PERIOD)
            counts.append(sys.getallocatedblocks())
            unexplained = min(counts) - 2 * live - _BLOCKS_PER_RANK * ranks()
            if unexplained >= 0:
                if unexplained >= stored_bytes() // _STORED_BYTES_PER_BLOCK:
                    gc.unfreeze()
                    gc.collect()
                    live = sys.getallocatedblocks()
                counts.append(live)  # The wait begins anew, since `stored_bytes` is slow too.
    finally:
        gc.unfreeze()
        gc.enable()
