"""A file that is read from the nearest copy: this node's memory, a peer's, or storage."""

from __future__ import annotations

import errno
import io
import os
import time
from typing import IO, Any

from . import _paths as paths
from ._wire import BLOCK, AgentLink, Channel

_LOOKS = 5
"""A file moves from memory through staging to its place, and a reader may just miss it."""


class MemoryReader(io.RawIOBase):
    def __init__(self, agent: AgentLink, path: str, found: Any) -> None:
        """`found` is the agent's description of the file and its copies."""
        self.path, self.size = path, int(found["size"])
        self._agent, self._found = agent, found
        self._position = 0
        self._channel: Channel | None = None
        self._stored: IO[bytes] | None = None
        self._blocks: dict[int, memoryview] = {}
        """torch reads the two ends of each tensor in small pieces, and then what lies between."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        count = len(target)
        while target:
            index, skipped = divmod(self._position, BLOCK)
            if skipped or len(target) < BLOCK:
                piece = self._block(index)[skipped : skipped + len(target)]
                target[: (step := len(piece))] = piece
            else:
                self._fetch(index, target[: (step := len(target) // BLOCK * BLOCK)])
            target, self._position = target[step:], self._position + step
        return count

    def close(self) -> None:
        self._drop_source()
        self._blocks.clear()
        super().close()

    def _block(self, index: int) -> memoryview:
        if index not in self._blocks:
            block = memoryview(bytearray(min(BLOCK, self.size - index * BLOCK)))
            self._fetch(index, block)
            self._blocks = dict([*self._blocks.items(), (index, block)][-3:])
        return self._blocks[index]

    def _fetch(self, first_block: int, target: memoryview) -> None:
        problem: OSError | None = None
        for look in range(_LOOKS):
            holders = self._found["holders"]
            while holders:
                try:
                    return self._from_memory(holders[0], first_block, target)
                except OSError as error:
                    problem = error
                    del holders[0]
                    self._drop_source()
            try:
                return self._from_storage(first_block, target)
            except FileNotFoundError as error:
                problem = problem or error
            time.sleep(0.05 * look)
            found = self._agent.call("look_up", path=self.path)["file"]
            if found and found["blob"] == self._found["blob"]:
                self._found = found
            elif not self._found["stamp"]:  # The agents forget a file soon after it is written.
                self._found["stamp"] = self._agent.call("stamp_of", blob=self._found["blob"])
        raise OSError(errno.EIO, f"no copy of {self.path} can be read: {problem}")

    def _from_memory(self, holder: str, first_block: int, target: memoryview) -> None:
        channel = self._channel = self._channel or Channel.to(holder)
        where = {"blob": self._found["blob"], "offset": first_block * BLOCK, "size": len(target)}
        channel.receive_blocks(target, channel.call("read", key=self._found["key"], **where))

    def _from_storage(self, first_block: int, target: memoryview) -> None:
        if not self._stored:
            is_written = self._found["stamp"] and paths.has_stamp(self.path, self._found["stamp"])
            source = self.path if is_written else self._found["staged_at"]
            self._stored = paths.storage(source).open(source, "rb")
        self._stored.seek(first_block * BLOCK)
        target[:] = self._stored.read(len(target))

    def _drop_source(self) -> None:
        for source in (self._channel, self._stored):
            if source:
                source.close()
        self._channel = self._stored = None
