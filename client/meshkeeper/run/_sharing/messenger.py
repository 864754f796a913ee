"""Carries the guards' messages between ranks, through the default group's store.

A rank that is blocked in a collective must still answer its peers, and a store whose host is frozen
must not block a caller. So one thread in each process does all of this, and only ever polls. Each
correspondent has a counter in the store, which any rank raises when it has written something.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from torch.distributed import PrefixStore, Store

from ..._torch import groups

_SHORTEST_INTERVAL = 0.1
_POLLS_PER_SECOND = 2000
"""Of all ranks together, while nothing happens. It bounds the load on the store."""
_LONGEST_FAREWELL = 0.3
_FLUSH_SECONDS = 1.0
_LONGEST_NAP = 0.005
_CLOSED = "closed"


class Correspondent(Protocol):
    name: str
    """The key of its counter."""

    def exchange(self, store: Store, count: int) -> None:
        """Read the peers' messages, and write its own."""


class Messenger:
    def __init__(self, store: Store, prefix: str, rank: int, world_size: int) -> None:
        self.interval = max(_SHORTEST_INTERVAL, world_size / _POLLS_PER_SECOND)
        self.failure = ""
        """Why no more messages can be carried, if so."""
        self._correspondents: dict[str, Correspondent] = {}
        self._due: set[str] = set()
        self._polls = 0
        self._builds: Counter[str] = Counter()
        self._hurry = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(store, prefix, rank), name="meshkeeper-guard", daemon=True
        )
        self._first_to_add = threading.Lock()

    def unused_name(self, tag: str) -> str:
        """A group that is built again must not find its predecessor's keys."""
        self._builds[tag] += 1
        return f"{tag}/{self._builds[tag]}"

    def add(self, *correspondents: Correspondent) -> None:
        self._correspondents.update({one.name: one for one in correspondents})
        if self._first_to_add.acquire(blocking=False):
            self._thread.start()

    def remove(self, *correspondents: Correspondent) -> None:
        for correspondent in correspondents:
            self._correspondents.pop(correspondent.name, None)

    def send(self, correspondent: Correspondent) -> None:
        """Have it exchange its messages at once."""
        self._due.add(correspondent.name)
        self._hurry.set()

    def flush(self) -> None:
        """Wait briefly for a whole poll that starts after this call."""
        last = self._polls + 2  # One may be under way.

        def is_flushed() -> bool:
            self._hurry.set()
            return self._polls >= last or not self._thread.is_alive()

        wait_until(is_flushed, _FLUSH_SECONDS)

    def close(self) -> None:
        self.failure = self.failure or "this rank has left the job"
        if self._thread.is_alive():  # In a forked child it isn't.
            self._hurry.set()
            self._thread.join(_FLUSH_SECONDS + _LONGEST_FAREWELL)

    def _run(self, default: Store, prefix: str, rank: int) -> None:
        try:
            # A connection serves one call at a time, and a build may wait on torch's for long.
            own = default.clone() if groups.is_over_tcp(default) else default  # type: ignore[attr-defined]
            store = PrefixStore(prefix, own)
            self._poll(store)
            if rank == 0 and groups.is_hosted_by_rank_0(default):
                # The store ends with this rank, and torch prints a stack to whoever polls it then.
                store.set(_CLOSED, "1")
                time.sleep(min(2 * self.interval, _LONGEST_FAREWELL))
        except Exception as error:  # Callers must not wait for a thread that is gone.
            self.failure = self.failure or f"the store failed: {str(error).partition(chr(10))[0]}"

    def _poll(self, store: Store) -> None:
        store.add(_CLOSED, 0)
        counts: dict[str, int] = {}
        last_news = -math.inf
        while not self.failure:
            self._hurry.clear()
            due = {self._due.pop() for _ in range(len(self._due))}
            correspondents = self._correspondents.copy()
            for name in correspondents.keys() - counts.keys():
                store.add(name, 0)  # Reading a missing key would block.
            closed, *values = store.multi_get([_CLOSED, *correspondents])
            before, counts = counts, dict(zip(correspondents, map(int, values), strict=True))
            for name in correspondents:  # A variable would keep the last one's group connected.
                if name in due or counts[name] != before.get(name, 0):
                    last_news = time.monotonic()
                    correspondents[name].exchange(store, counts[name])
            self._polls += 1
            if closed != b"0":
                self.failure = "rank 0, which hosts the store, has left"
            elif not self.failure:
                quiet = time.monotonic() - last_news  # An answer is likely to follow news.
                self._hurry.wait(min(max(quiet / 4, self.interval / 100), self.interval))


def wait_until(done: Callable[[], object], limit: float) -> bool:
    began = time.monotonic()
    while not done():
        if (waited := time.monotonic() - began) > limit:
            return False
        time.sleep(min(waited / 4, _LONGEST_NAP))
    return True
