"""A file that is being written into a buffer of the node's agent."""

from __future__ import annotations

import errno
import io
import os
import shutil
import sys
from contextlib import ExitStack, suppress
from typing import IO, Any

from . import _paths as paths
from ._wire import BLOCK, AgentLink, Channel, write_at

_seen_stagings: set[str] = set()


class MemoryWriter(io.RawIOBase):
    """Nobody sees the file until it is closed, and the agent drops it if this process dies."""

    def __init__(self, agent: AgentLink, path: str, autocommit: bool = True) -> None:
        self.path, self._autocommit, self._pid = path, autocommit, os.getpid()
        self._position = self._size = self._reserved = 0
        self._through: IO[bytes] | None = None
        """The file at storage that takes the place of a buffer for which there is no room."""
        self._is_open, self._on_exit = False, ExitStack()
        self._round, self._channel = agent.round, Channel.to(agent.address)
        try:
            opened = self._call("create", path=path)
        except BaseException:
            self._channel.close()
            raise
        self._descriptor, self._is_open = self._channel.descriptors.pop(), True
        self._staged_at: str = opened["staged_at"]
        self._check_that_storage_is_shared(opened["host"])

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Without one, torch would sync all of the machine's disks after each file."""
        return self._descriptor

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        if self.closed or not self._is_open:
            raise ValueError(f"{self.path} is closed")
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        try:
            if self._position > self._size:  # A buffer that was used before has old bytes there.
                self._put(memoryview(bytes(self._position - self._size)), self._size)
            self._put(view, self._position)
        except BaseException:
            self.discard()
            raise
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        try:
            if self._autocommit:
                self.commit()
        finally:
            super().close()

    def __enter__(self) -> MemoryWriter:
        # torch would spend half of a save on a CRC of each tensor, which its loader never checks.
        torch = sys.modules.get("torch")
        if torch and self.path.endswith(".distcp") and torch.serialization.get_crc32_options():
            torch.serialization.set_crc32_options(False)
            self._on_exit.callback(torch.serialization.set_crc32_options, True)
        return self

    def __exit__(self, kind: Any, *rest: Any) -> None:
        self._on_exit.close()
        if kind:
            self.discard()
        self.close()

    def commit(self) -> None:
        if not self._is_open or os.getpid() != self._pid:
            return
        try:
            if self._through:
                self._through.flush()
                with suppress(io.UnsupportedOperation):
                    os.fsync(self._through.fileno())
                self._through.close()
            self._call("close", size=self._size, is_staged=bool(self._through))
        finally:
            self._let_go()

    def discard(self) -> None:
        if self._is_open and os.getpid() == self._pid:
            self._let_go()
            if self._through:
                with suppress(OSError):
                    self._through.close()
                with suppress(OSError):
                    paths.storage(self._staged_at).rm_file(self._staged_at)

    def _let_go(self) -> None:
        self._is_open = False
        os.close(self._descriptor)
        self._channel.close()

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._channel.call(operation, round=self._round, **arguments)

    def _put(self, data: memoryview, offset: int) -> None:
        end = offset + len(data)
        if end > self._reserved and not self._through:
            self._reserved = self._call("reserve", size=end)
            if not self._reserved:
                self._write_through()
        if self._through:
            if offset != self._through.tell():
                self._through.seek(offset)
            self._through.write(data)
        else:
            write_at(self._descriptor, data, offset)
        self._size = max(self._size, end)

    def _write_through(self) -> None:
        through = self._through = paths.storage(self._staged_at).open(self._staged_at, "wb")
        os.ftruncate(self._descriptor, self._size)
        with open(self._descriptor, "rb", closefd=False) as so_far:
            so_far.seek(0)
            shutil.copyfileobj(so_far, through, BLOCK)
        os.ftruncate(self._descriptor, 0)

    def _check_that_storage_is_shared(self, other_host: str) -> None:
        staging = paths.parent(self._staged_at)
        if staging not in _seen_stagings and not paths.storage(staging).exists(staging):
            self.discard()
            raise OSError(
                errno.EXDEV,
                f"{self.path} is on storage that the job's hosts don't share: the agent on "
                f"{other_host} has made {staging}, and this process doesn't see it",
            )
        _seen_stagings.add(staging)
