"""Measures how much of its time a slow job loses.

The verdict averages over a window, so it comes and goes long after the slowness does. The time
that is lost is read from the paces instead: it is what the slow rank works more than its peers.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from statistics import median

from ..facts.diagnosis import Cause, Diagnosis
from ..watching.paces import PaceRecord

_PEERS = 16


def earliest_measurable(diagnosis: Diagnosis, paces: Mapping[int, PaceRecord]) -> float:
    """The paces may reach back beyond the verdict's window, and so may the slowness."""
    own = paces.get(diagnosis.culprits[0].rank)
    if own is None or diagnosis.culprits[0].cause is not Cause.SLOW:
        return diagnosis.since
    return min(diagnosis.since, own.at - sum(pace.seconds for pace in own.paces))


class Slowness:
    def __init__(self, since: float) -> None:
        self.since = self.measured_until = since
        self._lost_seconds = 0.0

    def measure(self, diagnosis: Diagnosis, paces: Mapping[int, PaceRecord]) -> float:
        """Returns the useful share of the time from `since` to `measured_until`."""
        culprit = max(diagnosis.culprits, key=lambda culprit: culprit.slowdown)
        own = paces.get(culprit.rank)
        peers = _peers(own, paces, {*diagnosis.culprit_ranks}) if own else []
        start = self.measured_until
        if own and peers and culprit.cause is Cause.SLOW:
            end = min(own.at, median(peer.at for peer in peers))
            usual = median(_working(peer, start, end) for peer in peers)
            self._lost_seconds += _working(own, start, end) - usual
            self.measured_until = max(start, end)
        if self.measured_until == self.since:
            return 1 / max(culprit.slowdown, 1.0)
        return 1 - min(max(self._lost_seconds / (self.measured_until - self.since), 0.0), 1.0)


def _peers(own: PaceRecord, paces: Mapping[int, PaceRecord], slow: set[int]) -> list[PaceRecord]:
    signature = own.paces[-1].signature
    others = (record for rank, record in paces.items() if rank not in slow)
    return list(islice((r for r in others if r.paces[-1].signature == signature), _PEERS))


def _working(record: PaceRecord, start: float, end: float) -> float:
    """For how many of the seconds between `start` and `end` the rank worked."""
    working, covered, at = 0.0, 0.0, record.at
    for pace in reversed(record.paces):
        overlap = min(at, end) - max(at - pace.seconds, start)
        if overlap > 0:
            working += overlap * pace.working_seconds / pace.seconds
            covered += overlap
        at -= pace.seconds
    return working / covered * (end - start) if covered else 0.0
