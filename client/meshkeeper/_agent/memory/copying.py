"""The primary keeps each blob on two hosts, and a replica of the catalog on every node."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from .catalog import CatalogRecord
from .primary_state import PrimaryState, in_background

_RETRY_SECONDS = _LEAVING_SECONDS = 0.5
_QUIET_SECONDS = 30.0


class Copier:
    """All methods but those of its threads need the lock of the shared state."""

    def __init__(self, shared: PrimaryState) -> None:
        self._shared = shared
        self._hosts = dict(shared.peers)
        self._under_way: set[str] = set()
        self._tried: dict[str, set[str]] = defaultdict(set)
        self._turns = {address: threading.Semaphore(2) for address in self._hosts}
        self.drops: dict[str, set[str]] = defaultdict(set)
        """By node: the blobs that it is yet to be told to drop."""

    def is_idle_for(self, record: CatalogRecord) -> bool:
        return self._under_way.isdisjoint(record.blobs)

    def is_safe(self, record: CatalogRecord) -> bool:
        """Whether it would outlive any one host in memory, as far as the job has two."""
        wanted = min(2, len(set(self._hosts.values())))
        holders = (self._shared.holders.get(blob, ()) for blob in record.blobs)
        return all(len({self._hosts[a] for a in each}) >= wanted for each in holders)

    def staying_holders(self, blob: str) -> list[str]:
        shared = self._shared
        holders = shared.holders.get(blob, ())
        return [a for a in holders if a not in shared.leaving and a not in shared.silent]

    def ensure(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            if blob not in self._under_way and (target := self._target_for(blob)):
                self._under_way.add(blob)
                self._tried[blob].add(target)
                in_background("copy", self._copy, blob, self._shared.holders[blob][:], target)

    def drop_unlisted(self) -> None:
        shared = self._shared
        for blob in shared.holders.keys() - set(shared.catalog.blobs()):
            self._tried.pop(blob, None)
            for address in shared.holders.pop(blob):
                self.drops[address].add(blob)

    def _target_for(self, blob: str) -> str | None:
        """The next node in rank order that is on another host. A blob gets two tries."""
        shared, addresses = self._shared, list(self._hosts)
        holders, covered = (
            shared.holders.get(blob),
            set(map(self._hosts.get, self.staying_holders(blob))),
        )
        if not holders or len(covered) >= 2 or (covered and len(self._tried[blob]) >= 2):
            return None
        first = addresses.index(holders[0])
        unfit = {*holders, *self._tried[blob], *shared.leaving, *shared.silent}
        fit = (a for a in addresses[first:] + addresses[:first] if a not in unfit)
        return next((address for address in fit if self._hosts[address] not in covered), None)

    def _copy(self, blob: str, sources: list[str], target: str) -> None:
        shared = self._shared
        try:
            with self._turns[target]:
                is_wanted = blob in shared.holders and not shared.is_closed
                is_copied = is_wanted and shared.call(target, "fetch", blob=blob, sources=sources)
        except OSError:
            is_copied = False
        with shared.changed:
            self._under_way.discard(blob)
            if is_copied:
                shared.holders.setdefault(blob, []).append(target)
            elif not shared.is_closed:
                self.ensure([blob])
            shared.on_change()


class Replicator:
    """Keeps one node's replica current. Each node has its own, so a frozen one delays no other."""

    def __init__(
        self, shared: PrimaryState, address: str, drops: set[str], roots: Callable[[], list[str]]
    ) -> None:
        self._shared, self._address, self._drops, self._roots = shared, address, drops, roots
        self._wanted, self._delivered = 0, -1
        self._sent: set[tuple[str, bool]] = set()
        self._news = threading.Event()
        in_background("replica", self._run)

    @property
    def is_done(self) -> bool:
        return self._delivered == self._wanted or self._address in self._shared.silent

    def tell(self, revision: int) -> None:
        if revision != self._wanted or self._drops or self._shared.is_closed:
            self._wanted = revision
            self._news.set()

    def nudge(self) -> None:
        self._news.set()

    def _run(self) -> None:
        while not self._shared.is_closed:
            self._news.clear()
            try:
                self._deliver()
            except OSError:
                time.sleep(_RETRY_SECONDS)
            else:
                # A primary that has lost its seat learns of its successor only from an answer.
                self._news.wait(_LEAVING_SECONDS if self._shared.leaving else _QUIET_SECONDS)

    def _deliver(self) -> None:
        shared = self._shared
        with shared.changed:
            records, revision, drops = shared.catalog.records, self._wanted, list(self._drops)
            versions = {(record.id, record.is_written) for record in records}
            news = {
                "revision": revision,
                "ids": [record.id for record in records],
                "records": [r.to_json() for r in records if (r.id, r.is_written) not in self._sent],
                "roots": self._roots(),
                "drops": drops,
            }
        if self._delivered < 0:
            news |= {"primary": shared.own.address, "peers": shared.peers}
        shared.call(self._address, "replicate", **news)
        with shared.changed:
            self._sent, self._delivered = versions, revision
            self._drops.difference_update(drops)
            shared.changed.notify_all()
