"""A place in the store where one claim at a time is posted, and its readers vouch for it.

It takes two keys, however many members and claims there are. One has the latest claim with its
serial number. The other counts: the poster adds one, which tells the readers, and each reader adds
one when it has vouched. The next claim is posted only when the count is full, so none is missed.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from torch.distributed import Store

from .order import OrderClaim

_EMPTY = '[0, ["", 0, 0, 0]]'


class Board:
    def __init__(self, name: str, readers: int, vouch: Callable[[OrderClaim], bool] | None) -> None:
        """Without `vouch`, this member only posts."""
        self.name = name
        self.open_claims: set[OrderClaim] = set()
        """This member's, each of which stays here until all readers have vouched for it."""
        self._counts_per_claim = readers + 1
        self._vouch = vouch
        self._last_read = 0

    def exchange(self, store: Store, count: int) -> None:
        key = f"{self.name}/claim"
        posted = store.compare_set(key, "", _EMPTY).decode()  # Unlike `get`, it never waits.
        serial, fields = json.loads(posted)
        claim = OrderClaim(*fields)
        if self._vouch and serial > self._last_read:
            self._last_read = serial
            if self._vouch(claim):
                count = store.add(self.name, 1)
        if count < serial * self._counts_per_claim:
            return
        self.open_claims -= {own for own in set(self.open_claims) if own.agrees_with(claim)}
        if waiting := set(self.open_claims):
            text = json.dumps([serial + 1, min(waiting)])
            if store.compare_set(key, posted, text).decode() == text:
                store.add(self.name, 1)
