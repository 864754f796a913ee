"""Each kind of thing that `get` lists, as a row and as a document."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from meshkeeper_proto.meshfile import mesh_document
from meshkeeper_proto.model.identity import decode_options
from meshkeeper_proto.model.ranks import name_ranks
from meshkeeper_proto.protocol import codec, links
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.goodput_pb2 import HostSummary

from .tables import ago, duration, table, timestamp


@dataclass(frozen=True)
class Kind:
    row: Callable[[Any], dict[str, object]]
    """Each column's heading and cell."""
    document: Callable[[Any], dict[str, Any]]
    key: Callable[[Any], object]
    """What an entry is known by while it changes."""

    def cells(self, entries: Sequence[Any]) -> list[list[object]]:
        """The headings come first."""
        rows = [self.row(entry) for entry in entries]
        return [[*rows[0]], *(["-" if c == "" else c for c in row.values()] for row in rows)]

    def table(self, entries: Sequence[Any]) -> str:
        return table(self.cells(entries))


def job_state(job: pb.JobSummary) -> str:
    return "failed" if job.failed else job.state


def last_active(job: pb.JobSummary) -> str:
    """A job that has stopped is still connected, but was last active before it stopped."""
    has_stopped = job.verdict not in ("healthy", "slow", "unknown")
    return ago(job.active_at - job.verdict_seconds * has_stopped)


def _culprits(job: pb.JobSummary) -> str:
    if job.culprit.job:
        return f"rank {job.culprit.rank} of {job.culprit.job}"
    ranks = codec.read_some_ranks(job.culprit_ranks)
    return name_ranks(ranks) if ranks else ""


def _job_row(job: pb.JobSummary) -> dict[str, object]:
    return {
        "NAME": job.name,
        "STATE": job_state(job),
        "VERDICT": job.verdict,
        "GENERATION": job.generation or "",
        "WORKERS": f"{job.workers_connected}/{job.world_size}" if job.world_size else "",
        "MESHES": job.meshes,
        "LIVE-GROUPS": job.groups_live,
        "WAITING": job.requests_waiting,
        "ACTIVE": last_active(job),
        "CONNECTED-GROUPS": job.groups_connected,
        "SPARES": job.spares,
        "CULPRITS": _culprits(job),
        "FOR": duration(job.verdict_seconds) if job.verdict_seconds else "",
        "NODES": f"{job.nodes}+{job.spare_nodes}" if job.spare_nodes else job.nodes or "",
        "RESTARTS": job.restarts if job.nodes or job.restarts else "",
    }


def _job_document(job: pb.JobSummary) -> dict[str, Any]:
    return {
        **_fields(job),
        "active_at": timestamp(job.active_at),
        "culprit_ranks": list(codec.read_some_ranks(job.culprit_ranks)),
        "culprit": _culprit_document(job) if job.HasField("culprit") else None,
    }


def _culprit_document(job: pb.JobSummary) -> dict[str, Any]:
    fields = ("rank", "host", "pid", "reason", "user_frame")
    return {"job": job.culprit.job or job.name, **{f: getattr(job.culprit, f) for f in fields}}


def _mesh_row(message: pb.MeshVersion) -> dict[str, object]:
    mesh = codec.read_mesh(message.mesh)
    return {
        "NAME": mesh.name,
        "VERSION": message.version,
        "SOURCE": "applied" if message.applied else _origin(message),
        "DIMS": ", ".join(map(str, mesh.dims)),
        "RANKS": mesh.ranks or "all",
    }


def _origin(message: pb.MeshVersion) -> str:
    return f"{message.template} v{message.template_version}" if message.template else "code"


def _template_row(message: pb.MeshVersion) -> dict[str, object]:
    return {heading: cell for heading, cell in _mesh_row(message).items() if heading != "SOURCE"}


def _template_document(message: pb.MeshVersion) -> dict[str, Any]:
    return mesh_document(codec.read_template_version(message))


def _mesh_document(message: pb.MeshVersion) -> dict[str, Any]:
    return mesh_document(codec.read_mesh_version(message))


def _group_row(group: pb.GroupSummary) -> dict[str, object]:
    return {
        "JOB": group.job,
        "TAG": group.tag,
        "LIVE": "yes" if group.live else "no",
        "BACKEND": group.identity.backend,
        "LANE": group.identity.lane,
        "RANKS": codec.read_ranks(group.identity.ranks),
        "CONNECTED": "yes" if group.connected else "no",
        "OPTIONS": group.identity.options,
        "MESH": group.mesh,
        "DIM": group.dim,
        "SITE": group.site,
    }


def _group_document(group: pb.GroupSummary) -> dict[str, Any]:
    return {
        "job": group.job,
        "tag": group.tag,
        "ranks": list(codec.read_ranks(group.identity.ranks).sequence()),
        "backend": group.identity.backend,
        "options": decode_options(group.identity.options),
        "lane": group.identity.lane,
        "live": group.live,
        "connected": group.connected,
        "mesh": group.mesh or None,
        "dim": group.dim or None,
        "site": group.site or None,
    }


def _link_row(link: pb.LinkSummary) -> dict[str, object]:
    definition = links.read_definition(link.definition)
    return {
        "NAME": definition.name,
        "MEMBERS": ", ".join(map(str, definition.sides)),
        "STATE": link.state,
        "BACKEND": definition.backend,
        "INSTANCES": link.instances,
        "TAG": link.tag,
    }


def _link_document(link: pb.LinkSummary) -> dict[str, Any]:
    definition = links.read_definition(link.definition)
    return {
        "name": definition.name,
        "jobs": definition.jobs,
        "members": {s.job: list(s.ranks.sequence()) if s.ranks else None for s in definition.sides},
        "tag": link.tag,
        "backend": definition.backend,
        "state": link.state,
        "live": link.state == "live",
        "size": link.size,
        "instances": link.instances,
        "waiting": link.waiting,
        "waiting_seconds": link.waiting_seconds,
    }


def _worker_row(worker: pb.WorkerSummary) -> dict[str, object]:
    return {name.upper(): "" if v is None else v for name, v in _worker_document(worker).items()}


def _worker_document(worker: pb.WorkerSummary) -> dict[str, Any]:
    return {**_fields(worker), "rank": None if worker.state == "spare" else worker.rank}


def _fields(message: pb.JobSummary | pb.WorkerSummary) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _host_row(host: HostSummary) -> dict[str, object]:
    return {
        "NAME": host.name,
        "STATE": host.state,
        "FAULTS": host.faults,
        "LOST-RANK-TIME": duration(host.lost_rank_seconds) if host.faults else "",
        "LAST-FAULT": "".join(f"{f.kind} in {f.job}, {ago(f.at)}" for f in host.latest[:1]),
        "IN-USE-BY": ", ".join(host.running),
    }


def _host_document(host: HostSummary) -> dict[str, Any]:
    return {
        "name": host.name,
        "faults": host.faults,
        "lost_rank_seconds": host.lost_rank_seconds,
        "state": host.state,
        "faulted_jobs": host.faulted_jobs,
        "latest": [{"at": timestamp(f.at), "kind": f.kind, "job": f.job} for f in host.latest],
        "running": list(host.running),
        "cordoned_at": timestamp(host.cordoned_at),
    }


KINDS = {
    "jobs": Kind(_job_row, _job_document, attrgetter("name")),
    "meshes": Kind(_mesh_row, _mesh_document, attrgetter("mesh.name")),
    "templates": Kind(_template_row, _template_document, attrgetter("mesh.name")),
    "groups": Kind(_group_row, _group_document, attrgetter("job", "tag")),
    "workers": Kind(_worker_row, _worker_document, attrgetter("job", "rank", "host", "pid")),
    "links": Kind(_link_row, _link_document, attrgetter("tag")),
    "hosts": Kind(_host_row, _host_document, attrgetter("name")),
}
