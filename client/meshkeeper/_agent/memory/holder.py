"""What every node does for the primary and for readers: it holds blobs, and a replica."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ...checkpoint import _wire as wire
from .buffers import Buffer, BufferPool
from .catalog import is_progress
from .primary_state import MemoryPeer, superseded_by
from .staging import write_whole


@dataclass(frozen=True, slots=True)
class CatalogReplica:
    term: str = ""
    revision: int = 0
    primary: str = ""
    peers: list[MemoryPeer] = field(default_factory=list)
    records: dict[str, Any] = field(default_factory=dict)
    """As they were sent, by their ids."""
    roots: list[str] = field(default_factory=list)


class BlobHolder:
    def __init__(self, limit: int) -> None:
        self.pool = BufferPool(limit)
        self.changed = self.pool.changed
        self.key = ""
        self.promised = ""
        """The latest term that this node has heard of."""
        self.current = CatalogReplica()
        self.checkpoints_seen = 0
        self._newest_seen = ""

    def obey(self, term: str) -> None:
        with self.changed:
            if term < self.promised:
                raise superseded_by(self.promised)
            if term > self.promised:
                self.promised = term
                self.changed.notify_all()

    def forget(self) -> None:
        with self.changed:
            self.current = CatalogReplica()
            self.pool.clear()

    # ---- The primary's requests

    def promise(self, term: str) -> dict[str, Any]:
        with self.changed:
            self.obey(term)
            current = self.current
            return {"term": current.term, "revision": current.revision, "blobs": [*self.pool.blobs]}

    def replica(self, term: str) -> dict[str, Any]:
        with self.changed:
            self.obey(term)
            return {"records": list(self.current.records.values()), "roots": self.current.roots}

    def replicate(
        self, term: str, ids: list[str], records: list[Any], drops: list[str], **news: Any
    ) -> None:
        with self.changed:
            self.obey(term)
            known = self.current.records | {record["id"]: record for record in records}
            if "peers" in news:
                news["peers"] = [MemoryPeer(*peer) for peer in news["peers"]]
            self.current = replace(
                self.current, term=term, records={i: known[i] for i in ids}, **news
            )
            written: set[str] = set()
            awaited: set[str] = set()
            for id_, record in self.current.records.items():
                kind = awaited if record["stamps"] is None else written
                kind.update(blob for blob, _ in record["files"].values())
                if is_progress(record["kind"], record["path"]) and id_ > self._newest_seen:
                    self._newest_seen = id_
                    self.checkpoints_seen += id_.startswith(term)
            unlisted = self.pool.blobs.keys() - written - awaited
            for blob in (*drops, *(blob for blob in unlisted if not blob.startswith(term))):
                self.pool.drop(blob)
            self.pool.classify(written, awaited)

    def fetch(self, term: str, blob: str, sources: list[str]) -> bool:
        """False if there is no room, or no good copy to be had."""
        self.obey(term)
        for source in sources:
            with suppress(OSError), closing(wire.Channel.to(source)) as channel:
                return self._copy_from(channel, blob)
        return False

    def _copy_from(self, channel: wire.Channel, blob: str) -> bool:
        size = channel.call("size_of", key=self.key, blob=blob)
        buffer = self.pool.take(size)
        try:
            if not self.pool.reserve(buffer, size):
                self.pool.abandon(buffer)
                return False
            buffer.checksums = channel.call("read", key=self.key, blob=blob, offset=0, size=size)
            scratch = memoryview(bytearray(min(wire.BLOCK, size)))
            for offset, expected in zip(range(0, size, wire.BLOCK), buffer.sums(), strict=True):
                channel.receive_blocks(block := scratch[: size - offset], [expected])
                wire.write_at(buffer.descriptor, block, offset)
        except BaseException:
            self.pool.abandon(buffer)
            raise
        self.pool.keep(blob, buffer, size)
        return True

    def stage(self, term: str, blob: str, path: str) -> None:
        def checked(buffer: Buffer) -> Iterator[memoryview]:
            for expected, block in zip(buffer.sums(), buffer.blocks(), strict=True):
                self.obey(term)
                wire.verify(block, expected)
                yield block

        with self.pool.using(blob) as buffer:
            write_whole(path, checked(buffer))

    # ---- Readers' requests

    def size_of(self, blob: str) -> int:
        with self.pool.using(blob) as buffer:
            buffer.sums()  # For a big file that takes a while, and `read` can't say that it's busy.
            return buffer.size

    def read(self, channel: wire.Channel, blob: str, offset: int, size: int) -> None:
        """Answers with the checksums of whole blocks, and then sends their bytes."""
        with self.pool.using(blob) as buffer:
            end = offset + size
            if offset % wire.BLOCK or not 0 <= offset <= end <= buffer.size:
                raise OSError(errno.EINVAL, "that is not within the file")
            channel.send({"result": buffer.sums()[offset // wire.BLOCK : -(-end // wire.BLOCK)]})
            try:
                while offset < end:
                    target = channel.socket.fileno()
                    offset += os.sendfile(target, buffer.descriptor, offset, end - offset)
            except OSError as error:
                raise wire.Unreachable(str(error)) from None
