"""Where things are in etcd, and how a batch is cut to fit etcd's default limits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from aetcd import rpc

from ..base import Batch

# etcd allows 128 operations and 1.5 MiB a transaction. These leave room for the check of
# leadership that `Writer` adds to each.
_MAX_OPERATIONS = 120
_MAX_STEP_BYTES = 1 << 20
_CHUNK_BYTES = 256 << 10
# No UTF-8 text holds this byte, so it ends a record's key and starts a chunk's number.
_CHUNK_MARK = b"\xff"
_PAST_CHUNKS = b"\xff\xff"


class Layout:
    def __init__(self, prefix: str) -> None:
        # A prefix can't contain "@", so one that extends another never shares its keys.
        root = prefix.encode() + b"/@"
        self.format = root + b"format"
        self.leader = root + b"leader"
        self.successor = root + b"successor"
        self.last_write = root + b"last-write"
        self.decided = root + b"decided"
        self._staged = root + b"staged/"
        self._records = root + b"records/"

    def staged(self, step: int) -> bytes:
        return self._staged + b"%08d" % step

    def all_staged(self) -> tuple[bytes, bytes]:
        return self._staged, self._staged + _PAST_CHUNKS

    def records(self, prefix: str) -> tuple[bytes, bytes]:
        start = self._records + prefix.encode()
        return start, start + _PAST_CHUNKS

    def steps(self, batch: Batch) -> list[list[Any]]:
        """The batch as the operations of as few transactions as will do."""
        drops = [delete(*self.records(prefix)) for prefix in batch.drop]
        puts = [op for key, value in batch.put.items() for op in self._put_record(key, value)]
        # etcd refuses a transaction that puts a key inside a range that it deletes.
        if any(key.startswith(batch.drop) for key in batch.put):
            return [*_cut(drops), *_cut(puts)]
        return list(_cut(drops + puts))

    def assemble(self, pairs: Iterable[Any]) -> dict[str, bytes]:
        """The records in etcd's key-value pairs, which come in key order."""
        chunks: dict[bytes, list[bytes]] = {}
        for pair in pairs:
            key = pair.key[len(self._records) :].partition(_CHUNK_MARK)[0]
            chunks.setdefault(key, []).append(pair.value)
        return {key.decode(): b"".join(parts) for key, parts in chunks.items()}

    def _put_record(self, key: str, value: bytes) -> Iterator[Any]:
        first = self._records + key.encode()
        starts = range(0, len(value) or 1, _CHUNK_BYTES)
        for index, start in enumerate(starts):
            yield put(_chunk(first, index), value[start : start + _CHUNK_BYTES])
        # Delete what is left of an earlier, longer value.
        yield delete(_chunk(first, len(starts)), first + _PAST_CHUNKS)


def put(key: bytes, value: bytes, lease: int = 0) -> Any:
    return rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=value, lease=lease))


def delete(key: bytes, end: bytes = b"") -> Any:
    return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key, range_end=end))


def created_at(key: bytes, revision: int) -> Any:
    """The condition that `key` dates from `revision`; with 0, that it doesn't exist."""
    return rpc.Compare(key=key, target=rpc.Compare.CREATE, create_revision=revision)


def holds(key: bytes, value: bytes) -> Any:
    return rpc.Compare(key=key, target=rpc.Compare.VALUE, value=value)


def found(reply: Any) -> Any:
    """The first key-value pair that a read returned, or None."""
    return next(iter(reply.kvs), None)


def _chunk(first: bytes, index: int) -> bytes:
    return first + _CHUNK_MARK + b"%06d" % index if index else first


def _cut(operations: list[Any]) -> Iterator[list[Any]]:
    step: list[Any] = []
    size = 0
    for operation in operations:
        cost = operation.ByteSize()
        if step and (len(step) == _MAX_OPERATIONS or size + cost > _MAX_STEP_BYTES):
            yield step
            step, size = [], 0
        step.append(operation)
        size += cost
    if step:
        yield step
