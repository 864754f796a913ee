"""One term's reads and writes: fenced, applied exactly once, and atomic at any size.

Each write compares the leader key and the last-write key, and moves the latter on. Sending it
again is therefore safe, and the answer tells whether an earlier attempt landed.

A batch that needs several transactions is first staged whole. One key then marks it as decided,
and its steps are applied. A new leader finishes a decided batch and discards any other.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from aetcd import rpc

from ..base import Batch, StoreError
from .client import Cluster, Member, RefusedError, UnreachableError
from .election import Lease
from .layout import Layout, created_at, delete, found, holds, put

COMPACT_BYTES = 256 << 20
"""etcd keeps every old value unless told otherwise, and stops at 2 GiB by default."""
_BYTES_PER_REVISION = 128
_PAGE_KEYS = 256
_FIRST_TIMEOUT = 1.0
_PATIENCE_SECONDS = 30.0

log = logging.getLogger(__name__)


class Writer:
    """Reads and writes for one term. The calls block, and must all come from one thread."""

    def __init__(self, cluster: Cluster, layout: Layout, lease: Lease, compacts: bool) -> None:
        self.lease = lease
        self._cluster = cluster
        self._layout = layout
        self._compacts = compacts
        self._fence = created_at(layout.leader, lease.revision)
        # The bytes that all leaders so far have written, and etcd's revision when that count last
        # passed a multiple of COMPACT_BYTES.
        self._written = self._milestone = 0
        self._last_write = b""

    def take_over(self) -> None:
        """Finish or discard what the last leader left half done."""
        layout = self._layout
        if last := self._get(layout.last_write):
            self._last_write = last.value
            _, self._written, self._milestone = map(int, last.value.split())
        decided = self._get(layout.decided)
        if decided:
            for pair in self._scan(*layout.all_staged(), page=8):
                self._write([*rpc.TxnRequest.FromString(pair.value).success, delete(pair.key)])
        if decided or self._get(*layout.all_staged()):
            self._write([delete(layout.decided), delete(*layout.all_staged())])

    def load(self, prefix: str) -> dict[str, bytes]:
        # Nobody else writes, so the pages fit together without naming a revision, which a
        # compaction could take away in between.
        values = self._layout.assemble(self._scan(*self._layout.records(prefix), page=_PAGE_KEYS))
        self.lease.confirm(self._get(self._layout.leader))
        return values

    def commit(self, batch: Batch) -> None:
        layout = self._layout
        steps = layout.steps(batch)
        if len(steps) <= 1:
            self._write(steps[0] if steps else [])
            return
        for index, step in enumerate(steps):
            self._write(
                [put(layout.staged(index), rpc.TxnRequest(success=step).SerializeToString())]
            )
        # A longer batch that was refused half way may have left steps behind.
        leftovers = delete(layout.staged(len(steps)), layout.all_staged()[1])
        self._write([put(layout.decided, b""), leftovers])
        try:
            for index, step in enumerate(steps):
                self._write([*step, delete(layout.staged(index))])
            self._write([delete(layout.decided)])
        except StoreError as error:
            raise self.lease.end(f"it couldn't finish a write: {error}") from None

    def _scan(self, start: bytes, end: bytes, page: int) -> Iterator[Any]:
        while True:
            result = self._read(start, end, page)
            yield from result.kvs
            if not result.more:
                return
            start = result.kvs[-1].key + b"\0"

    def _get(self, key: bytes, end: bytes = b"") -> Any:
        return found(self._read(key, end, 1))

    def _read(self, start: bytes, end: bytes, limit: int) -> Any:
        return self._retry(lambda member, timeout: member.read(start, timeout, end, limit))

    def _write(self, operations: list[Any]) -> None:
        key = self._layout.last_write
        written = self._written + sum(op.ByteSize() + _BYTES_PER_REVISION for op in operations)
        written += _BYTES_PER_REVISION
        this_write = b"%d %d %d" % (self.lease.revision, written, self._milestone)
        unmoved = holds(key, self._last_write) if self._last_write else created_at(key, 0)
        request = rpc.TxnRequest(
            compare=[self._fence, unmoved], success=[*operations, put(key, this_write)]
        )
        refusal = None
        try:
            succeeded = self._retry(lambda member, timeout: member.txn(request, timeout)).succeeded
        except RefusedError as error:
            succeeded, refusal = False, error
        # An earlier attempt may have landed. So may the write that crosses etcd's quota, although
        # etcd reports it as refused.
        if not succeeded and (stored := self._stored_last_write()) != this_write:
            if refusal and stored == self._last_write:
                raise StoreError(str(refusal))
            raise self.lease.end("its keys in etcd have changed hands")
        passed_milestone = written // COMPACT_BYTES > self._written // COMPACT_BYTES
        self._written, self._last_write = written, this_write
        if passed_milestone:
            self._check_history()

    def _stored_last_write(self) -> bytes:
        try:
            last = self._get(self._layout.last_write)
            return bytes(last.value) if last else b""
        except StoreError as error:
            raise self.lease.end(f"it can't tell whether a write landed: {error}") from None

    def _retry(self, send: Callable[[Member, float], Any]) -> Any:
        """Send until etcd answers. A `RefusedError` means that no attempt is still under way."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        timeout = _FIRST_TIMEOUT
        unanswered = False
        while self.lease.held():
            sent = time.monotonic()
            try:
                return send(self._cluster.best(), timeout)
            except RefusedError as error:
                if unanswered:
                    raise self.lease.end(str(error)) from None
                raise
            except UnreachableError as error:
                if sent > give_up:
                    raise self.lease.end(str(error)) from None
            unanswered = True
            # Hurry past a frozen member, but give a slow cluster the time it needs.
            if time.monotonic() - sent >= timeout:
                timeout *= 1.5
            self.lease.pause(0.05)
        raise self.lease.end("its lease in etcd ran out")

    def _check_history(self) -> None:
        """Deal with history from before the last milestone, if etcd still has it.

        Compaction takes every program's history, and newer releases of etcd allow it only to root.
        So it needs `--etcd-compact`, and even then spares what is recent.
        """
        member, key = self._cluster.best(), self._layout.last_write
        try:
            now = member.read(key, _FIRST_TIMEOUT).header.revision
            previous, self._milestone = self._milestone, now
            if not previous or not member.remembers(key, previous - 1, _FIRST_TIMEOUT):
                return
            if self._compacts:
                member.compact(previous, _FIRST_TIMEOUT)
            else:
                log.warning(
                    "etcd keeps over %d MiB of old values, and refuses writes once it is full. "
                    "Start it with --auto-compaction-retention=1h, or pass --etcd-compact.",
                    COMPACT_BYTES >> 20,
                )
        except StoreError as error:
            log.warning("old values may pile up (%s); see etcd's auto-compaction", error)
