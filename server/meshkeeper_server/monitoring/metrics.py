"""Prometheus metrics. Those of jobs are read from the leader's core at each scrape."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from meshkeeper_proto.errors import KINDS
from meshkeeper_proto.v1.goodput_pb2 import Goodput, HostSummary

from ..core.facts.diagnosis import Verdict
from ..core.facts.job_status import JobStatus
from ..core.facts.link_status import LinkCondition, LinkStatus
from . import goodput

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_SCRAPE_SECONDS = 10
_JOB = "training_job"

_GAUGES: dict[str, tuple[str, Callable[[JobStatus], float]]] = {
    "requests_waiting": ("Requests that wait for other ranks.", lambda j: j.requests_waiting),
    "oldest_wait_seconds": ("The age of the oldest of them.", lambda j: j.oldest_wait),
    "workers_connected": ("Ranks that have a connected worker.", lambda j: j.workers_connected),
    "spares": ("Connected workers without a rank.", lambda j: j.spares),
    "nodes": ("Nodes of a launch that have a rank.", lambda j: j.nodes.seated),
    "spare_nodes": ("Those that have none.", lambda j: j.nodes.spares),
    "node_wait_seconds": (
        "For how long a launch has waited for nodes, to start or to restart, or 0.",
        lambda j: j.nodes.waiting_seconds,
    ),
    "launch_size": ("The world size before any shrinking.", lambda j: j.launch_size),
    "workers_expected": (
        "The world size, while the job has workers.",
        lambda j: j.workers_expected,
    ),
    "ranks_blocked": (
        "Ranks that a hang blocks.",
        lambda j: len(j.diagnosis.numbering.own(j.diagnosis.blocked)),
    ),
    "culprits": (
        "Ranks that a hung or slow job waits for.",
        lambda j: len(j.diagnosis.culprit_ranks),
    ),
    "hung_seconds": (
        "For how long the job has been hung, or 0.",
        lambda j: j.trouble_seconds if j.diagnosis.verdict.is_hang else 0,
    ),
    "quiet_seconds": (
        "For how long a quiet job has issued no operation, or 0.",
        lambda j: j.trouble_seconds if j.diagnosis.verdict is Verdict.QUIET else 0,
    ),
    "slowdown": (
        "How many times as long as their peers the job's slow ranks work, or 0.",
        lambda j: max((culprit.slowdown for culprit in j.diagnosis.culprits), default=0),
    ),
}
_COUNTERS: dict[str, tuple[str, Callable[[JobStatus], float]]] = {
    "groups_built": ("Group instances built, each counted once.", lambda j: j.counts.groups_built),
    "reuse_hits": ("Times that a worker was given a group it held.", lambda j: j.counts.reuse_hits),
    "links_built": (
        "Instances of the job's links that were built.",
        lambda j: j.counts.links_built,
    ),
    "links_broken": ("Those of them that broke.", lambda j: j.counts.links_broken),
    "groups_kept": ("Groups that a recovery kept.", lambda j: j.counts.groups_kept),
    "groups_rebuilt": ("Groups built again after a recovery.", lambda j: j.counts.groups_rebuilt),
    "spares_used": ("Spares that were given a rank.", lambda j: j.counts.spares_used),
    "resizes": ("Times that the job shrank or grew.", lambda j: j.counts.resizes),
    "evictions": ("Ranks that an operator evicted.", lambda j: j.counts.evictions),
    "restarts": ("Times that the latest launch restarted its workers.", lambda j: j.nodes.restarts),
    "generations": ("Complete sets of workers that the job has had.", lambda j: j.generation),
}


class Reading(NamedTuple):
    """What a scrape takes from the leader's core."""

    jobs: list[JobStatus]
    links: list[LinkStatus]
    goodput: dict[str, Goodput]
    troubled_hosts: list[HostSummary]


ReadJobs = Callable[[], Coroutine[None, None, Reading]]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._loop = asyncio.get_running_loop()
        self._read_jobs: ReadJobs | None = None
        ProcessCollector(registry=self.registry)
        leader = Gauge("meshkeeper_leader", "1 on the leader, else 0.", registry=self.registry)
        leader.set_function(lambda: self._read_jobs is not None)
        requests = Histogram(
            "meshkeeper_request_seconds",
            "From a request's arrival to its grant, the wait for other ranks included.",
            ["request"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self._requests = {kind: requests.labels(kind) for kind in ("join", "acquire")}
        self.store_seconds = Histogram(
            "meshkeeper_store_commit_seconds",
            "How long a write to the store takes.",
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self.store_errors = Counter(
            "meshkeeper_store_errors", "Writes to the store that failed.", registry=self.registry
        )
        self.registry.register(self)

    def lead(self, read_jobs: ReadJobs) -> None:
        self._read_jobs = read_jobs

    def stand_by(self) -> None:
        self._read_jobs = None

    def observe_requests(self, kind: str, latencies: Iterable[float]) -> None:
        for seconds in latencies:
            self._requests[kind].observe(seconds)

    def collect(self) -> Iterable[Metric]:
        """Runs on a scrape's thread, while the core belongs to the event loop."""
        found = Reading([], [], {}, [])
        if read := self._read_jobs:
            reading = asyncio.run_coroutine_threadsafe(read(), self._loop)
            found = reading.result(_SCRAPE_SECONDS)
        return [
            *_job_metrics(found.jobs),
            _link_metric([job.name for job in found.jobs], found.links),
            *goodput.of_jobs(found.goodput, _JOB),
            *goodput.of_hosts(found.troubled_hosts),
        ]


def _link_metric(jobs: list[str], links: list[LinkStatus]) -> Metric:
    family = GaugeMetricFamily(
        "meshkeeper_links", "The links that name the job, by state.", labels=[_JOB, "state"]
    )
    counts = {job: dict.fromkeys(LinkCondition, 0) for job in jobs}
    for link in links:
        for job in counts.keys() & link.definition.jobs:
            counts[job][link.condition] += 1
    for job, by_condition in counts.items():
        if any(by_condition.values()):  # Most jobs have none.
            for condition, count in by_condition.items():
                family.add_metric([job, condition.value], count)
    return family


def _job_metrics(jobs: list[JobStatus]) -> list[Metric]:
    live = GaugeMetricFamily(
        "meshkeeper_groups_live", "Live groups, each counted once.", labels=[_JOB, "backend"]
    )
    connected = GaugeMetricFamily(
        "meshkeeper_groups_connected", "Live groups that have connected.", labels=[_JOB, "backend"]
    )
    errors = CounterMetricFamily(
        "meshkeeper_errors", "Errors that workers were given.", labels=[_JOB, "kind"]
    )
    verdicts = GaugeMetricFamily(
        "meshkeeper_verdict", "1 for the job's verdict, 0 for the others.", labels=[_JOB, "verdict"]
    )
    for job in jobs:
        for verdict in Verdict:
            verdicts.add_metric([job.name, verdict.value], verdict is job.diagnosis.verdict)
        for backend, count in job.groups_live.items():
            live.add_metric([job.name, backend], count)
            connected.add_metric([job.name, backend], job.groups_connected[backend])
        # Zeros too: increase() can't see a series' first value.
        for kind in KINDS:
            errors.add_metric([job.name, kind], job.counts.errors.get(kind, 0))
    families: list[Metric] = [live, connected, errors, verdicts]
    for family_type, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, (text, read) in table.items():
            family = family_type(f"meshkeeper_{name}", text, labels=[_JOB])
            for job in jobs:
                family.add_metric([job.name], read(job))
            families.append(family)
    return [*families, *_checkpoint_metrics(jobs)]


def _checkpoint_metrics(jobs: list[JobStatus]) -> list[Metric]:
    """Only of jobs that save through `meshkeeper://`."""
    age = GaugeMetricFamily(
        "meshkeeper_checkpoint_age_seconds",
        "The age of the newest checkpoint that is safe in memory, or at storage.",
        labels=[_JOB, "place"],
    )
    lag = GaugeMetricFamily(
        "meshkeeper_storage_lag_seconds",
        "For how long storage has been behind the job's memory, or 0.",
        labels=[_JOB],
    )
    now = time.time()
    for job in jobs:
        if status := job.nodes.checkpoints:
            lag.add_metric([job.name], max(0, now - (status.behind_since or now)))
            for place, saved in (("memory", status.in_memory), ("storage", status.stored)):
                if saved.path:
                    age.add_metric([job.name, place], max(0, now - saved.saved_at))
    return [age, lag]
