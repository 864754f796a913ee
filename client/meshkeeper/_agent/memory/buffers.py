"""A node's memory for files.

Fresh memory is several times slower to fill than used memory, so buffers are kept for the next
save. Each is an anonymous file: it needs no room in /dev/shm, a worker can write to it directly,
and the kernel takes it back however the processes end.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...checkpoint import _wire as wire

_MOST_BUFFERS = 400
"""Each takes a descriptor, of which a process often has only 1,024."""
_MOST_IDLE = 32
_SMALLEST = 4096


@dataclass(eq=False, slots=True)
class Buffer:
    descriptor: int = field(default_factory=lambda: os.memfd_create("meshkeeper"))
    size: int = 0
    """What it counts for, which while it is being filled is more than it has."""
    users: int = 1
    checksums: list[int] | None = None
    summing: threading.Lock = field(default_factory=threading.Lock)

    def sums(self) -> list[int]:
        """Worked out at first use, which is after the save has returned."""
        with self.summing:
            if self.checksums is None:
                self.checksums = list(map(wire.checksum, self.blocks()))
            return self.checksums

    def blocks(self) -> Iterator[memoryview]:
        """Each is valid until the next is taken."""
        scratch = memoryview(bytearray(min(wire.BLOCK, self.size)))
        for offset in range(0, self.size, wire.BLOCK):
            yield scratch[: os.preadv(self.descriptor, [scratch], offset)]


class BufferPool:
    """Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.changed = threading.Condition()
        self.blobs: dict[str, Buffer] = {}
        self._written: set[str] = set()
        """The blobs that storage has too, so that they may give way."""
        self._awaited: set[str] = set()
        """The blobs that are on their way to storage."""
        self._all: set[Buffer] = set()
        self._idle: list[Buffer] = []

    @property
    def used(self) -> int:
        with self.changed:
            return sum(buffer.size for buffer in self._all)

    def take(self, expected_size: int) -> Buffer:
        def is_fitting(buffer: Buffer) -> bool:
            return expected_size / 2 <= buffer.size <= expected_size * 2

        with self.changed:
            fitting = [b for b in self._idle if is_fitting(b)]
            if not fitting and self.used + expected_size > self.limit:
                # What would have to give way later does so now, while its memory can be reused.
                written = (
                    b for b in self._written & self.blobs.keys() if is_fitting(self.blobs[b])
                )
                self.drop(min(written, default=""))
                fitting = [b for b in self._idle if is_fitting(b)]
            if buffer := min(fitting, key=lambda b: abs(b.size - expected_size), default=None):
                self._idle.remove(buffer)
                buffer.users, buffer.checksums = 1, None
                return buffer
            self._all.add(buffer := Buffer())
            return buffer

    def reserve(self, buffer: Buffer, size: int) -> bool:
        """Make room for a buffer to have at least `size`, if that needs no waiting."""
        with self.changed:
            if size > self.limit:
                return False
            while size > (room := self._room_for(buffer)):
                if self._idle:
                    self._close(self._idle.pop(0))
                elif evictable := self._written & self.blobs.keys():
                    self.drop(min(evictable))
                else:
                    return False
            if size > buffer.size:
                buffer.size = min(room, size + size // 8 + _SMALLEST)
            return True

    def will_have_room(self, size: int) -> bool:
        """Whether waiting for storage can help."""
        with self.changed:
            return size <= self.limit and not self._awaited.isdisjoint(self.blobs)

    def keep(self, blob: str, buffer: Buffer, size: int) -> None:
        with self.changed:
            os.ftruncate(buffer.descriptor, size)
            self.drop(blob)
            buffer.size, self.blobs[blob] = size, buffer
            self.changed.notify_all()

    def abandon(self, buffer: Buffer) -> None:
        """A worker may still have its descriptor, so it is never used again."""
        with self.changed:
            self._close(buffer)

    def classify(self, written: set[str], awaited: set[str]) -> None:
        with self.changed:
            self._written, self._awaited = written, awaited
            self.changed.notify_all()

    def drop(self, blob: str) -> None:
        with self.changed:
            if buffer := self.blobs.pop(blob, None):
                self._release(buffer)

    @contextmanager
    def using(self, blob: str) -> Iterator[Buffer]:
        with self.changed:
            if not (buffer := self.blobs.get(blob)):
                raise OSError(errno.ENODATA, "the copy in memory is gone")
            buffer.users += 1
        try:
            yield buffer
        finally:
            self._release(buffer)

    def clear(self) -> None:
        with self.changed:
            for blob in list(self.blobs):
                self.drop(blob)
            while self._idle:
                self._close(self._idle.pop())

    def _room_for(self, buffer: Buffer) -> int:
        return self.limit - self.used + buffer.size if len(self._all) <= _MOST_BUFFERS else 0

    def _release(self, buffer: Buffer) -> None:
        with self.changed:
            buffer.users -= 1
            if not buffer.users:
                self._idle.append(buffer)
                if len(self._idle) > _MOST_IDLE:
                    self._close(self._idle.pop(0))
                self.changed.notify_all()

    def _close(self, buffer: Buffer) -> None:
        self._all.remove(buffer)
        os.close(buffer.descriptor)
        self.changed.notify_all()
