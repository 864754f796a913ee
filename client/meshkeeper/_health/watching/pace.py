"""How much of its time a process works, and which other ranks that can be compared with."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from operator import index

from meshkeeper_proto.limits import MAX_LAPS
from meshkeeper_proto.protocol.messages import Lap, Pace

from ..._torch.recorder import GroupFacts

# Longer than any step in which a slow rank could be found, so that all windows see the same.
_IN_USE_SECONDS = 30.0
# A shorter lap has too few samples to say how it was spent.
_SHORTEST_LAP_SECONDS = 0.15

_Use = tuple[str, int, int | None, str]
"""A group's name and size, with a transfer's peer and kind, or with None and "" for collectives."""


class PaceMeter:
    def __init__(self, now: float) -> None:
        self._since = now
        self._sampled = self._working = 0.0
        self._counts: dict[_Use, int] = {}
        self._last_used: dict[_Use, float] = {}
        self._finished = 0
        self._lap_seconds = self._lap_working = 0.0
        self._laps: list[Lap] = []

    def add(self, seconds: float, working: bool) -> None:
        self._sampled += seconds
        self._working += seconds * working
        self._lap_seconds += seconds
        self._lap_working += seconds * working

    def note_finished(self, finished: int) -> None:
        """A change in the number of finished operations ends a lap."""
        if finished == self._finished:
            return
        if self._lap_seconds >= _SHORTEST_LAP_SECONDS and len(self._laps) < MAX_LAPS:
            waiting = max(self._lap_seconds - self._lap_working, 0.0)
            self._laps.append(Lap(self._finished, self._lap_working, waiting))
        self._finished, self._lap_seconds, self._lap_working = finished, 0.0, 0.0

    def take(self, groups: Sequence[GroupFacts], now: float) -> Pace:
        """The pace since the last one."""
        counts: dict[_Use, int] = {}
        for group in groups:
            counts[group.name, group.members.size, None, ""] = group.collectives
            for route in group.routes:
                peer = None if route.peer is None else index(route.peer)
                use = group.name, group.members.size, peer, route.kind
                counts[use] = counts.get(use, 0) + route.started
        new = {use: max(count - self._counts.get(use, 0), 0) for use, count in counts.items()}
        self._last_used = {
            use: now if count else self._last_used[use]
            for use, count in new.items()
            if count or now - self._last_used.get(use, -math.inf) < _IN_USE_SECONDS
        }
        seconds = now - self._since
        share = self._working / self._sampled if self._sampled else 1.0
        self._since, self._sampled, self._working, self._counts = now, 0.0, 0.0, counts
        laps, self._laps = tuple(self._laps), []
        return Pace(seconds, share * seconds, sum(new.values()), self._signature(groups), laps)

    def _signature(self, groups: Sequence[GroupFacts]) -> int:
        """A digest of the sizes of the groups in use, and of where this rank's transfers go."""
        roles = []
        for group in groups:
            uses = [use for use in self._last_used if use[0] == group.name]
            steps = {peer - group.place for _, _, peer, _ in uses if peer is not None}
            # The middle stages of a pipeline issue the same operations, and may rightly differ.
            is_between = min(steps, default=0) < 0 < max(steps, default=0)
            stage = group.place // min(map(abs, steps - {0})) if is_between else 0
            if uses:
                kinds = sorted({kind for *_, kind in uses})
                roles.append((group.members.size, kinds, sorted(steps), stage))
        digest = hashlib.blake2b(repr(sorted(roles)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little")
