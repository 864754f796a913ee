"""The arithmetic of one job's account, and the bounds on its size."""

from __future__ import annotations

from collections.abc import Iterable

from meshkeeper_proto.limits import (
    MAX_FAULTS_KEPT,
    MAX_FAULTY_HOSTS,
    MAX_LOSSES,
    MAX_STRETCHES,
)
from meshkeeper_proto.v1.goodput_pb2 import Goodput, LostTime, Occupation, StoredAccount, Stretch

USEFUL, STARTING, STALLED, SLOW = "useful", "starting", "stalled", "slow"
RESTARTING, WAITING, REDONE, UNKNOWN = "restarting", "waiting", "redone", "unknown"
CAUSES = (STARTING, STALLED, SLOW, RESTARTING, WAITING, REDONE, UNKNOWN)

_NEVER_MERGED = 8
"""The newest stretches stay apart, since time may still be moved out of them."""
_NEGLIGIBLE = 1e-6


class Account:
    """It works on a copy, since the stored value may be on its way to the store."""

    def __init__(self, stored: StoredAccount | None) -> None:
        self.data = StoredAccount()
        self.data.CopyFrom(stored or self.data)

    @property
    def useful_seconds(self) -> float:
        return sum(stretch.seconds.get(USEFUL, 0.0) for stretch in self.data.stretches)

    def book(self, until: float) -> None:
        """Give the time up to `until` to the current occupation."""
        data, occupation = self.data, self.data.occupation
        seconds = until - data.booked_until
        if seconds <= 0 or not data.is_open:
            return
        useful = seconds * (1.0 if occupation.cause == USEFUL else occupation.useful_share)
        parts = {occupation.cause: seconds - useful, USEFUL: useful}
        kept = {cause: part for cause, part in parts.items() if part > 0}
        data.stretches.add(start=data.booked_until, end=until, seconds=kept)
        data.booked_until = until
        self._add_loss(occupation, seconds - useful)
        self._merge_stretches()

    def switch(self, occupation: Occupation, at: float) -> None:
        """`at` may be in the past. What is booked already stays as it is."""
        self.book(at)
        self.data.occupation.CopyFrom(occupation)

    def move(self, start: float, end: float, sources: Iterable[str], to: Occupation) -> None:
        """Give booked time to another cause. The sources are causes that have no host or site."""
        self._split_at(start)
        self._split_at(end)
        inside = [s for s in self.data.stretches if start <= s.start and s.end <= end]
        for source in sources:
            moved = 0.0
            for stretch in inside:
                if source in stretch.seconds:
                    seconds = stretch.seconds[source]
                    del stretch.seconds[source]
                    stretch.seconds[to.cause] += seconds
                    moved += seconds
            self._add_loss(Occupation(cause=source), -moved)
            self._add_loss(to, moved)
        self._merge_stretches()

    def add_fault(self, host: str, kind: str, at: float) -> None:
        records = self.data.hosts
        record = next((record for record in records if record.host == host), None)
        if record is None:
            if len(records) >= MAX_FAULTY_HOSTS:
                records.remove(min(records, key=lambda record: record.latest[-1].at))
            record = records.add(host=host)
        record.faults += 1
        record.latest.add(at=at, kind=kind)
        del record.latest[:-MAX_FAULTS_KEPT]

    def blame(self, hosts: Iterable[str]) -> None:
        """Charge these hosts with what the job has lost in this trouble, and will lose in it."""
        data = self.data
        data.blamed[:] = hosts
        unblamed, data.unblamed_rank_seconds = data.unblamed_rank_seconds, 0.0
        self._charge(unblamed)

    def end_trouble(self) -> None:
        del self.data.blamed[:]
        self.data.unblamed_rank_seconds = 0.0

    def report(self) -> Goodput:
        data, useful = self.data, self.useful_seconds
        return Goodput(
            seconds=useful + sum(loss.seconds for loss in data.lost),
            useful_seconds=useful,
            lost=sorted(data.lost, key=lambda loss: -loss.seconds),
            stretches=data.stretches,
            maybe_redone_seconds=min(data.maybe_redone_seconds, useful),
            longest_wait=data.longest_wait if data.HasField("longest_wait") else None,
        )

    def _add_loss(self, occupation: Occupation, seconds: float) -> None:
        if occupation.cause == USEFUL or not seconds:
            return
        lost, rank_seconds = self.data.lost, seconds * self.data.ranks
        loss = self._loss(occupation.cause, occupation.host, occupation.site)
        loss.seconds += seconds
        loss.rank_seconds = max(loss.rank_seconds + rank_seconds, 0.0)
        if loss.seconds < _NEGLIGIBLE:
            lost.remove(loss)
        if occupation.cause not in (STARTING, UNKNOWN):
            self._charge(rank_seconds)
        while len(lost) > MAX_LOSSES:  # The smallest keeps its cause, and loses its host and site.
            least = min((x for x in lost if x.host or x.site), key=lambda x: x.seconds)
            rest = self._loss(least.cause, "", "")
            rest.seconds += least.seconds
            rest.rank_seconds += least.rank_seconds
            lost.remove(least)

    def _loss(self, cause: str, host: str, site: str) -> LostTime:
        found = (x for x in self.data.lost if (x.cause, x.host, x.site) == (cause, host, site))
        return next(found, None) or self.data.lost.add(cause=cause, host=host, site=site)

    def _charge(self, rank_seconds: float) -> None:
        data = self.data
        if not data.blamed:
            data.unblamed_rank_seconds += rank_seconds
            return
        for record in data.hosts:
            if record.host in data.blamed:
                record.lost_rank_seconds += rank_seconds / len(data.blamed)

    def _split_at(self, at: float) -> None:
        """Within a stretch that has several causes, each is taken to be spread evenly."""
        stretches = self.data.stretches
        for index, whole in enumerate(stretches):
            if whole.start < at < whole.end:
                share = (whole.end - at) / (whole.end - whole.start)
                later = {cause: seconds * share for cause, seconds in whole.seconds.items()}
                for cause, seconds in later.items():
                    whole.seconds[cause] -= seconds
                end, whole.end = whole.end, at
                stretches.insert(index + 1, Stretch(start=at, end=end, seconds=later))
                return

    def _merge_stretches(self) -> None:
        """Past the limit, the two shortest neighbours become one."""
        stretches = self.data.stretches
        while len(stretches) > MAX_STRETCHES:
            spans = [(stretch.start, stretch.end) for stretch in stretches[:-_NEVER_MERGED]]
            index = min(range(len(spans) - 1), key=lambda i: spans[i + 1][1] - spans[i][0])
            first, second = stretches[index], stretches[index + 1]
            first.end = second.end
            for cause, seconds in second.seconds.items():
                first.seconds[cause] += seconds
            del stretches[index + 1]


def as_of(stored: StoredAccount | None, now: float) -> Account:
    """For reading: with the current occupation booked too."""
    account = Account(stored)
    account.book(now)
    return account


def interrupted(stored: StoredAccount, last_seen_at: float) -> StoredAccount:
    """An open account as a new leader takes it over. Nobody knows what happened in between."""
    account = Account(stored)
    account.switch(Occupation(cause=UNKNOWN), last_seen_at)
    return account.data


def check_account(stored: StoredAccount) -> StoredAccount:
    """Raises a `ValueError` for one that the arithmetic could not go on with."""
    hosts = {record.host for record in stored.hosts if record.latest}
    if len(hosts) < len(stored.hosts) or any(loss.cause not in CAUSES for loss in stored.lost):
        raise ValueError("its account is inconsistent")
    return stored
