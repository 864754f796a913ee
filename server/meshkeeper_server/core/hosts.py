"""Hosts across jobs: their faults, which each job stores for itself, and operators' cordons.

Workers say which host they are on, so a team could invent faults for any host. So a job's seating
goes only by the jobs that its own token may use, and an operator's job only by operators' jobs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from itertools import islice

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.limits import MAX_CORDONS
from meshkeeper_proto.v1.goodput_pb2 import HostRecord, StoredAccount

from .durable import CLUSTER, Cordon, DropCordon, JobRecord, Write

REPEATED_FAULTS = 2
RECENT_SECONDS = 7 * 24 * 3600.0


class Hosts:
    def __init__(self) -> None:
        self.record = JobRecord(CLUSTER)
        self._writes: list[Write] = []
        self._accounts: dict[str, StoredAccount] = {}
        """Those that have faults, by job."""
        self._by_host: dict[str, dict[str, HostRecord]] = {}
        """Each host's records, by job."""

    def write(self, write: Write) -> None:
        self.record.apply(write)
        self._writes.append(write)

    def take_writes(self) -> list[Write]:
        taken, self._writes = self._writes, []
        return taken

    def note(self, record: JobRecord) -> None:
        """Update the index after a job has changed."""
        job, account = record.name, record.account if record.activity else None
        if account is self._accounts.get(job):
            return
        if before := self._accounts.pop(job, None):
            for entry in before.hosts:
                del self._by_host[entry.host][job]
                if not self._by_host[entry.host]:
                    del self._by_host[entry.host]
        if account and account.hosts:
            self._accounts[job] = account
            for entry in account.hosts:
                self._by_host.setdefault(entry.host, {})[job] = entry

    def set_cordon(self, host: str, is_cordoned: bool, now: float) -> None:
        if is_cordoned == self.is_cordoned(host):
            return
        if is_cordoned and len(self.record.cordons) >= MAX_CORDONS:
            raise InvalidConfigError(
                f"{MAX_CORDONS} hosts are cordoned already, which is the limit"
            )
        self.write(Cordon(host, now) if is_cordoned else DropCordon(host))

    def is_cordoned(self, host: str) -> bool:
        return host in self.record.cordons

    def with_faults(self) -> Iterable[str]:
        return self._by_host

    def records_of(self, host: str, scope: Container[str] | None) -> dict[str, HostRecord]:
        """By job."""
        records = self._by_host.get(host, {})
        return {job: entry for job, entry in records.items() if scope is None or job in scope}

    def is_avoided(self, host: str, scope: Container[str] | None, now: float) -> bool:
        """Whether the jobs of a token with this scope seat the host last."""
        if host not in self._by_host:
            return False
        records = self.records_of(host, scope).items()
        trusted = (
            r for job, r in records if scope is not None or not self._accounts[job].is_scoped
        )
        return has_repeated_faults(trusted, now)


def has_repeated_faults(records: Iterable[HostRecord], now: float) -> bool:
    recent: Iterator[object] = (
        fault for record in records for fault in record.latest if now - fault.at < RECENT_SECONDS
    )
    return len(list(islice(recent, REPEATED_FAULTS))) == REPEATED_FAULTS
