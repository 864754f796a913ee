"""`describe host`, `cordon` and `uncordon`."""

from __future__ import annotations

import argparse

from meshkeeper_proto.model.text import check_host_name
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.goodput_pb2 import CordonRequest

from ..coordinator import RemoteCoordinator
from ..output.listing import KINDS
from ..output.tables import ago, print_document, safe_lines, table, timestamp
from .goodput import span

_MEANINGS = {
    "ok": "It is seated like any other.",
    "suspect": "It has had repeated faults lately, so it goes behind every spare.",
}


def describe_host(args: argparse.Namespace) -> None:
    request = pb.NameRequest(name=check_host_name(args.host))
    host = RemoteCoordinator.named_by(args).call("DescribeHost", request)
    if args.output:
        print_document(KINDS["hosts"].document(host), args.output)
        return
    meaning = _MEANINGS.get(
        host.state, f"It was cordoned {ago(host.cordoned_at)}, and gets no seat."
    )
    parts = [f"Host {host.name}: {host.state}. {meaning}"]
    if host.running:
        parts.append(f"In use by: {', '.join(host.running)}")
    if host.faults:
        parts.append(
            f"Faults: {host.faults}, in {host.faulted_jobs} of its jobs. "
            f"They cost {span(host.lost_rank_seconds)}, summed over all ranks."
        )
        rows = (("", timestamp(fault.at), fault.kind, fault.job) for fault in host.latest)
        parts.append(table([("", "LATEST", "KIND", "JOB"), *rows]))
    else:
        parts.append("Faults: none")
    print(safe_lines("\n".join(parts)))


def cordon(args: argparse.Namespace) -> None:
    request = CordonRequest(host=check_host_name(args.host), cordoned=True)
    host = RemoteCoordinator.named_by(args).call("Cordon", request)
    print(f"{host.name} is cordoned")
    if host.running:
        jobs = ", ".join(host.running)
        print(
            f"It keeps the seats that it has in {jobs}. To free one now: meshkeeper drain JOB HOST"
        )


def uncordon(args: argparse.Namespace) -> None:
    request = CordonRequest(host=check_host_name(args.host), cordoned=False)
    print(f"{RemoteCoordinator.named_by(args).call('Cordon', request).name} is not cordoned")
