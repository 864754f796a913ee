"""Finds ranks that keep taking longer than the others that issue the same operations.

Ranks that train together finish their steps together, so a slow rank takes no more time for a step
than its peers. It shows in the share of that time in which it works, while they wait.

If another rank is late in each step, all shares are equal, as in a job that communicates a lot.
That shows only lap by lap: in each, one rank works for as much longer as its peers wait.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from meshkeeper_proto.protocol.messages import Lap, Pace

from .steps import Steps

SLOWDOWN = 1.5
# The shares are sampled, so a rank near the limit would go in and out of the verdict.
_SLOWDOWN_TO_STAY = 1.35
# In a job that mostly communicates, 4% against 2% is noise.
_LEAST_GAP = 0.15
# One long pause must not pass for a slow rank, so it has to lag for most of the time.
_LEAST_LAG = 0.1
_MOSTLY = 0.8
_MOST_PACES = 64
# Laps are sampled about 20 times a second, so a smaller difference between two may be noise.
_LEAST_LATENESS = 0.15
_FEWEST_LATE_LAPS = 5
_DELAY = 8.0
"""How long a pace may be under way, a sidecar's folding included."""

Shares = dict[int, float]
"""For some ranks that issue the same operations: the share of its time that each works."""


class PaceRecord(NamedTuple):
    """A rank's latest paces, oldest first."""

    at: float
    paces: tuple[Pace, ...]


def extended(record: PaceRecord | None, pace: Pace, now: float, window: float) -> PaceRecord:
    """Add a pace to a record, and drop those that aren't needed to cover the window."""
    paces = (*record.paces, pace) if record else (pace,)
    covered = sum([pace.seconds for pace in paces])
    while covered - paces[0].seconds >= window:
        covered -= paces[0].seconds
        paces = paces[1:]
    if len(paces) > _MOST_PACES:
        paces = tuple(map(_merged, paces[:-1:2], paces[1::2])) + paces[-1:]
    return PaceRecord(now, paces)


def find_slow(
    records: Mapping[int, PaceRecord], kinds: Sequence[Shares], slow_before: Container[int]
) -> Steps[dict[int, float]]:
    """Each slow rank, with how many times as long it works as the median of its kind."""
    slow = {}
    for shares in kinds:
        usual = max(median_low(shares.values()), 0.01)
        yield len(shares) // 4
        for rank, share in shares.items():
            limit = _SLOWDOWN_TO_STAY if rank in slow_before else SLOWDOWN
            stands_out = share >= max(limit * usual, usual + _LEAST_GAP)
            if stands_out and _lags(records[rank], usual + max((share - usual) / 3, _LEAST_LAG)):
                slow[rank] = share / usual
            yield 1
    return slow


def find_stragglers(
    records: Mapping[int, PaceRecord], kinds: Sequence[Shares], window: float, was_slow: bool
) -> Steps[dict[int, float]]:
    """The ranks that take turns at being late, each with how much that slows the job."""
    for shares in kinds:
        laps: defaultdict[int, list[tuple[int, Lap]]] = defaultdict(list)
        for rank in shares:
            for pace in records[rank].paces:
                for lap in pace.laps:
                    laps[lap.finished].append((rank, lap))
                yield 1 + len(pace.laps)
        late_laps, lost_seconds = Counter[int](), 0.0
        for same_lap in laps.values():
            rank, lateness = _latest(same_lap)
            if lateness >= _LEAST_LATENESS:
                late_laps[rank] += 1
                # A few long pauses, such as checkpoints, must not pass for a slow job.
                lost_seconds += min(lateness, window / 10)
            yield 2 * len(same_lap)
        seconds = sum(pace.seconds for pace in records[next(iter(shares))].paces)
        slowdown = seconds / max(seconds - lost_seconds, seconds / 100)
        count = late_laps.total()
        takes_turns = count >= _FEWEST_LATE_LAPS and max(late_laps.values()) < _MOSTLY * count
        if takes_turns and slowdown >= (_SLOWDOWN_TO_STAY if was_slow else SLOWDOWN):
            return dict.fromkeys(late_laps, slowdown)
    return {}


def _latest(same_lap: list[tuple[int, Lap]]) -> tuple[int, float]:
    """The rank that worked longest in a lap, and for how long that kept its peers waiting."""
    rank, own = max(same_lap, key=lambda entry: entry[1].working)
    delays = (min(own.working - lap.working, lap.waiting - own.waiting) for _, lap in same_lap)
    return rank, median_low([delay for delay in delays if delay >= _LEAST_LATENESS] or [0.0])


def shares_by_kind(
    records: Mapping[int, PaceRecord], now: float, window: float
) -> Steps[list[Shares]]:
    """Of the ranks whose paces are recent and cover the window."""
    kinds: defaultdict[frozenset[int], Shares] = defaultdict(dict)
    for rank, (at, paces) in records.items():
        seconds = working = 0.0
        signatures = set()
        for pace in paces:
            seconds += pace.seconds
            working += pace.working_seconds
            if pace.operations:
                signatures.add(pace.signature)
        if seconds >= window and signatures and now - at <= 2 * paces[-1].seconds + _DELAY:
            kinds[frozenset(signatures)][rank] = working / seconds
        yield 2 + len(paces) // 4
    return list(kinds.values())


def _lags(record: PaceRecord, share: float) -> bool:
    """Whether it worked for at least this share in most of its paces."""
    lagging = sum(p.seconds for p in record.paces if p.working_seconds >= share * p.seconds)
    return lagging >= _MOSTLY * sum(pace.seconds for pace in record.paces)


def _merged(first: Pace, second: Pace) -> Pace:
    return Pace(
        first.seconds + second.seconds,
        first.working_seconds + second.working_seconds,
        first.operations + second.operations,
        second.signature,
        first.laps + second.laps,
    )
