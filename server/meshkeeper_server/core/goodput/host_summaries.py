"""Hosts, as a caller sees them: only through the jobs that its token may use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from heapq import nlargest

from meshkeeper_proto.errors import MeshNotFoundError
from meshkeeper_proto.model.text import printable, quoted
from meshkeeper_proto.v1.goodput_pb2 import HostFault, HostSummary

from ..catalog.names import nearest
from ..durable import UNKNOWN_WORKER, JobRecord
from ..hosts import Hosts, has_repeated_faults
from ..state import Job

_JOBS_NAMED = 16


class HostView:
    def __init__(
        self,
        hosts: Hosts,
        records: Mapping[str, JobRecord],
        active: Mapping[str, Job],
        scope: Container[str] | None,
        now: float,
    ) -> None:
        self._hosts, self._scope, self._now = hosts, scope, now
        self._records = records
        self._running: defaultdict[str, list[str]] = defaultdict(list)
        for name in sorted(name for name in active if scope is None or name in scope):
            for host in _hosts_in_use(active[name]):
                self._running[host].append(name)

    @cached_property
    def names(self) -> set[str]:
        names = {*self._running, *(self._hosts.record.cordons if self._scope is None else ())}
        for name, record in self._records.items():
            if self._scope is None or name in self._scope:
                names.update(_stored_hosts(record))
        return names

    def describe(self, host: str, most_faults: int) -> HostSummary:
        if host not in self.names:
            near = ", ".join(map(printable, nearest(host, self.names)))
            hint = f" Did you mean {near}?" if near else ""
            raise MeshNotFoundError(f"no job has used a host named {quoted(host)}.{hint}")
        return self.summary(host, most_faults)

    def summary(self, host: str, most_faults: int) -> HostSummary:
        records = self._hosts.records_of(host, self._scope)
        faults = ((f.at, f.kind, job) for job, record in records.items() for f in record.latest)
        latest = nlargest(most_faults, faults)
        state = "suspect" if has_repeated_faults(records.values(), self._now) else "ok"
        return HostSummary(
            name=host,
            state="cordoned" if self._hosts.is_cordoned(host) else state,
            faults=sum(record.faults for record in records.values()),
            lost_rank_seconds=sum(record.lost_rank_seconds for record in records.values()),
            faulted_jobs=len(records),
            latest=[HostFault(at=at, kind=kind, job=job) for at, kind, job in latest],
            running=self._running.get(host, [])[:_JOBS_NAMED],
            cordoned_at=self._hosts.record.cordons.get(host, 0.0),
        )

    def troubled(self) -> list[HostSummary]:
        """Those that have a fault or a cordon, the worst first."""
        names = {*self._hosts.with_faults(), *self._hosts.record.cordons}
        if self._scope is not None:
            names &= self.names
        found = (self.summary(host, most_faults=1) for host in names)
        kept = (host for host in found if host.faults or host.cordoned_at)
        return sorted(kept, key=lambda host: (-host.faults, -host.lost_rank_seconds, host.name))

    def all(self) -> Iterable[HostSummary]:
        troubled = self.troubled()
        yield from troubled
        for host in sorted(self.names.difference(host.name for host in troubled)):
            yield self.summary(host, most_faults=1)


def _hosts_in_use(job: Job) -> set[str]:
    hosts = {worker.claim.host for worker in (*job.newcomers.values(), *job.spares.values())}
    hosts.update(node.state.host for node in job.nodes.by_id.values() if not node.is_gone)
    if job.generation and job.generation.roster.workers[0] != UNKNOWN_WORKER:
        hosts.update(job.generation.roster.distinct_hosts)
    return hosts


def _stored_hosts(record: JobRecord) -> Iterable[str]:
    if record.roster and record.roster.workers[0] != UNKNOWN_WORKER:
        yield from record.roster.distinct_hosts
    yield from (seat.host for seat in (record.launch.seats if record.launch else ()) if seat.host)
    yield from (entry.host for entry in (record.account.hosts if record.account else ()))
