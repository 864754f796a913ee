"""Sets up glibc's `malloc` for the coordinator. With another C library, all of this is skipped."""

from __future__ import annotations

import asyncio
import ctypes
import mmap
import os
import platform

from meshkeeper_proto.limits import MAX_MESSAGE_BYTES

_PIECE = 1 << 20
# gRPC has a message in its buffers, copies each of those, and then joins the copies.
_RECEIVING = [_PIECE] * (2 * MAX_MESSAGE_BYTES // _PIECE) + [MAX_MESSAGE_BYTES]
RESERVE_BYTES = sum(_RECEIVING)

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_MADV_POPULATE_WRITE = 23
"""Has the effect of a write on each page, and changes no byte. Linux refuses it before 5.14."""


def share_one_heap() -> None:
    """Call it before any thread starts.

    glibc gives each thread a heap of its own, and what is freed there serves only that heap. gRPC
    spreads a restarted job over its threads anew, so the process would grow with each restart.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (libc := _glibc()):
        libc.mallopt(_M_ARENA_MAX, 1)


async def keep_reserve(period: float = 1.0) -> None:
    """Keep enough free memory resident to receive the longest message, until cancelled.

    gRPC copies a message on the event loop, and the first write to each new page is a fault. On a
    virtual machine, those make the copies take five times as long. So the blocks that such a
    message would get are found by allocating them, and a thread takes their faults beforehand.
    """
    if not (libc := _glibc()):
        return
    # These keep the GIL, or the event loop would have to wait for it again after each call.
    malloc, free = (holding := ctypes.PyDLL(None)).malloc, holding.free
    malloc.argtypes, malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    free.argtypes, free.restype = [ctypes.c_void_p], None
    # Otherwise glibc would give the reserve back to the kernel as soon as it is free.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TOP_PAD, RESERVE_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * RESERVE_BYTES)
    while True:
        await asyncio.sleep(period)
        blocks = [(malloc(size), size) for size in _RECEIVING]
        for address, _ in blocks:
            free(address)
        await asyncio.to_thread(_make_resident, libc, [block for block in blocks if block[0]])


def _make_resident(libc: ctypes.CDLL, blocks: list[tuple[int, int]]) -> None:
    """A piece at a time, since no thread can map or unmap memory during a call."""
    for address, size in blocks:
        for start in range(address, address + size, _PIECE):
            page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
            libc.madvise(page, ctypes.c_size_t(_PIECE), _MADV_POPULATE_WRITE)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
