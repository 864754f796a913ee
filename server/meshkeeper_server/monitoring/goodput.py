"""The metrics of jobs' goodput and of hosts' faults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from meshkeeper_proto.v1.goodput_pb2 import Goodput, HostSummary

from ..core.goodput.account import CAUSES

MOST_HOSTS = 50
"""Only the worst hosts have series, so that their number doesn't grow with the cluster."""


def of_jobs(reports: Mapping[str, Goodput], label: str) -> list[Metric]:
    """All are gauges, since time that seemed useful may turn out to be lost."""
    goodput = GaugeMetricFamily(
        "meshkeeper_goodput", "The useful share of the job's time.", labels=[label]
    )
    useful = GaugeMetricFamily("meshkeeper_useful_seconds", "Time spent training.", labels=[label])
    lost = GaugeMetricFamily("meshkeeper_lost_seconds", "Time lost.", labels=[label, "cause"])
    for job, report in reports.items():
        if report.seconds:
            goodput.add_metric([job], report.useful_seconds / report.seconds)
            useful.add_metric([job], report.useful_seconds)
            for cause in CAUSES:
                seconds = sum(loss.seconds for loss in report.lost if loss.cause == cause)
                lost.add_metric([job, cause], seconds)
    return [goodput, useful, lost]


def of_hosts(worst_first: Sequence[HostSummary]) -> list[Metric]:
    faults = GaugeMetricFamily(
        "meshkeeper_host_faults", "Faults that began on the host, in stored jobs.", labels=["host"]
    )
    lost = GaugeMetricFamily(
        "meshkeeper_host_lost_rank_seconds", "What those faults cost.", labels=["host"]
    )
    for host in worst_first[:MOST_HOSTS]:
        faults.add_metric([host.name], host.faults)
        lost.add_metric([host.name], host.lost_rank_seconds)
    hosts = GaugeMetricFamily("meshkeeper_hosts", "Suspect and cordoned hosts.", labels=["state"])
    counts = Counter(host.state for host in worst_first)
    for state in ("suspect", "cordoned"):
        hosts.add_metric([state], counts[state])
    return [faults, lost, hosts]
