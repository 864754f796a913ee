"""Carries the guards' messages between ranks, through the default group's store.

A rank that is blocked in a collective must still answer its peers, and a store whose host is frozen
must not block a caller. So one thread in each process does all of this, and only ever polls. It
reads a counter for each merged group, which a peer raises when it has written something.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from torch.distributed import PrefixStore, Store, TCPStore

_SHORTEST_INTERVAL = 0.1
_POLLS_PER_SECOND = 2000
"""Of all ranks together, while nothing happens. It bounds the load on the store."""
_LONGEST_FAREWELL = 0.3
_CLOSED = "closed"


class Correspondent(Protocol):
    name: str

    def exchange(self, store: Store) -> Sequence[int]:
        """Read the peers' messages and write its own. Returns the ranks that have news."""

    def wake(self) -> None: ...


class Messenger:
    def __init__(self, store: Store, prefix: str, rank: int, world_size: int) -> None:
        self.interval = max(_SHORTEST_INTERVAL, world_size / _POLLS_PER_SECOND)
        self.failure = ""
        """Why no more messages can be carried, if so."""
        self._store: Store | None = store
        self._prefix = prefix
        self._rank = rank
        self._correspondents: dict[str, Correspondent] = {}
        self._due: set[str] = set()
        self._added: set[str] = set()
        self._rounds = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def add(self, correspondent: Correspondent) -> None:
        with self._changed:
            if self._correspondents.get(correspondent.name) is correspondent:
                return
            self._correspondents[correspondent.name] = correspondent
            self._added.add(correspondent.name)
            self._changed.notify_all()
            if self._thread is None and not self.failure:
                self._thread = threading.Thread(
                    target=self._run, name="meshkeeper-guard", daemon=True
                )
                self._thread.start()

    def remove(self, correspondent: Correspondent) -> None:
        with self._changed:
            self._correspondents.pop(correspondent.name, None)

    def send(self, correspondent: Correspondent) -> None:
        """Have it exchange its messages at once."""
        with self._changed:
            self._due.add(correspondent.name)
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        """Have all exchange their messages, and wait for that."""
        with self._changed:
            if self._correspondents:
                self._due.update(self._correspondents)
                self._changed.notify_all()
                last = self._rounds + 2  # One may be under way.
                self._changed.wait_for(lambda: self.failure or self._rounds >= last, timeout)

    def close(self) -> None:
        if os.getpid() != self._pid:  # A forked child has no thread, and maybe a locked lock.
            return
        self._stop("this rank has left the job")
        if self._thread:
            self._thread.join(1 + _LONGEST_FAREWELL)
        self._store = None

    def _run(self) -> None:
        assert self._store
        base = _innermost(self._store)
        try:
            # A connection serves one call at a time, and a build may wait on torch's for long.
            own = self._store.clone() if isinstance(base, TCPStore) else self._store  # type: ignore[attr-defined]
            store = PrefixStore(self._prefix, own)
            self._poll(store)
            agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if self._rank == 0 and isinstance(base, TCPStore) and not agents:
                # The store ends with this rank, and torch prints a stack to whoever polls it then.
                store.set(_CLOSED, "1")
                time.sleep(min(2 * self.interval, _LONGEST_FAREWELL))
        except Exception as error:  # Callers must not wait for a thread that is gone.
            self._stop(f"the store failed: {str(error).partition(chr(10))[0]}")

    def _poll(self, store: Store) -> None:
        store.add(_CLOSED, 0)
        heard: dict[str, bytes] = {}
        last_news = -math.inf
        while True:
            with self._changed:
                self._rounds += 1
                self._changed.notify_all()
                quiet = time.monotonic() - last_news
                self._changed.wait_for(
                    lambda: self._due or self._added or self.failure, self.pause(quiet)
                )
                if self.failure:
                    return
                due, added = self._due, self._added
                self._due, self._added = set(), set()
                correspondents = dict(self._correspondents)
            if not correspondents:
                continue
            for name in correspondents.keys() - heard.keys():
                store.add(f"{name}/news/{self._rank}", 0)  # Reading a missing key would block.
            keys = [f"{name}/news/{self._rank}" for name in correspondents]
            closed, *counts = store.multi_get([_CLOSED, *keys])
            before, heard = heard, dict(zip(correspondents, counts, strict=True))
            for name, correspondent in correspondents.items():
                # Adding is no news: a set-up that merges many groups would be polled throughout.
                if is_news := name in due or heard[name] != before.get(name, b"0"):
                    last_news = time.monotonic()
                if is_news or name in added:
                    for rank in correspondent.exchange(store):
                        store.add(f"{name}/news/{rank}", 1)
            if closed != b"0":
                self._stop("rank 0, which hosts the store, has left")

    def pause(self, quiet: float) -> float:
        """How long to wait before the next poll, after `quiet` seconds without news."""
        return min(max(quiet / 4, self.interval / 100), self.interval)

    def _stop(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify_all()
            correspondents = list(self._correspondents.values())
        for correspondent in correspondents:
            correspondent.wake()


def read(store: Store, keys: Sequence[str]) -> dict[str, bytes]:
    """Those of the keys that exist. It doesn't wait for the others."""
    present = list(keys) if store.check(list(keys)) else [key for key in keys if store.check([key])]
    return dict(zip(present, store.multi_get(present), strict=True)) if present else {}


def _innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
