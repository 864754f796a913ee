"""`describe`: a job's state and troubles, a mesh's layout, or both for a name that is both."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Any

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.model.text import check_mesh_name, job_of
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.nodes_pb2 import CheckpointStatus, NodeSummary

from ..coordinator import RemoteCoordinator
from ..output.grid import draw
from ..output.listing import KINDS, job_state, last_active
from ..output.tables import ago, print_document, safe_lines, table, timestamp

_NODES_SHOWN = 32


def describe(args: argparse.Namespace) -> None:
    name = check_mesh_name(args.name)
    coordinator = RemoteCoordinator.named_by(args)
    is_job = name == job_of(name)
    # GetMesh goes first, because its error lists the nearest names.
    mesh = None if is_job else coordinator.call("GetMesh", pb.NameRequest(name=name))
    job = coordinator.call("DescribeJob", pb.NameRequest(name=job_of(name)))
    if is_job:
        mesh = next((stored for stored in job.meshes if stored.mesh.name == name), None)
    if args.output:
        document = {
            "job": _job_document(job) if is_job else None,
            "mesh": KINDS["meshes"].document(mesh) if mesh else None,
        }
        print_document(document, args.output)
        return
    parts = _job_parts(job) if is_job else []
    if mesh:
        parts += _mesh_parts(codec.read_mesh_version(mesh), job)
    print(safe_lines("\n\n".join(parts)))


def _job_document(job: pb.JobDescription) -> dict[str, Any]:
    return {
        **KINDS["jobs"].document(job.summary),
        "pins": dict(sorted(job.pins.items())),
        "waits": list(job.waits),
        "recovery": job.recovery,
        "node_list": list(map(_node_document, job.nodes)),
        "checkpoints": _checkpoints_document(job.checkpoints),
        "misfits": _misfits(job),
        "watched_meshes": list(map(_watched_mesh_document, job.watched_meshes)),
        "links": list(map(KINDS["links"].document, job.links)),
        "errors": [{"at": timestamp(event.at), "text": event.text} for event in job.errors],
        "lost": [{"at": timestamp(event.at), "text": event.text} for event in job.lost],
    }


def _checkpoints_document(status: CheckpointStatus) -> dict[str, Any]:
    newest = {"memory": status.in_memory, "storage": status.stored}
    return {
        **{
            place: {"path": saved.path, "saved_at": timestamp(saved.saved_at)}
            if saved.path
            else None
            for place, saved in newest.items()
        },
        "problem": status.problem,
    }


def _checkpoints(status: CheckpointStatus) -> str:
    rows = [
        (place, f"{saved.path}, saved {ago(saved.saved_at)}" if saved.path else "none yet")
        for place, saved in (("In memory:", status.in_memory), ("At storage:", status.stored))
    ]
    return table([*rows, *([("Problem:", f"it {status.problem}")] if status.problem else [])])


def _node_document(node: NodeSummary) -> dict[str, Any]:
    rank = node.node_rank if node.HasField("node_rank") else None
    return {"host": node.host, "node_rank": rank, "workers": node.workers, "state": node.state}


def _nodes(nodes: Sequence[NodeSummary]) -> str:
    """Of a large launch, the nodes that simply run are the first to be left out."""
    shown = sorted(range(len(nodes)), key=lambda at: nodes[at].state == "running")[:_NODES_SHOWN]
    documents = (_node_document(nodes[at]) for at in sorted(shown))
    rows = [["-" if cell is None else cell for cell in each.values()] for each in documents]
    more = f"\nand {len(nodes) - len(shown)} more; `-o json` lists all" * (len(nodes) > len(shown))
    return table([["HOST", "RANK", "WORKERS", "STATE"], *rows]) + more


def _watched_mesh_document(mesh: pb.Mesh) -> dict[str, Any]:
    dims = [{"name": dim.name, "size": dim.size} for dim in mesh.dims]
    return {"dims": dims, "ranks": list(codec.read_some_ranks(mesh.ranks))}


def _job_parts(job: pb.JobDescription) -> list[str]:
    summary = job.summary
    workers = f"{summary.workers_connected} of {summary.world_size} connected"
    if summary.launch_size > summary.world_size:
        workers += f"; shrunk from {summary.launch_size}"
    facts = [
        ("State:", job_state(summary)),
        ("Verdict:", _verdict(summary)),
        ("Generation:", summary.generation or "none yet"),
        ("Workers:", workers if summary.world_size else "none yet"),
        *([("Spares:", summary.spares)] if summary.spares else []),
        *(
            [("Nodes:", f"{summary.nodes} seated, {summary.spare_nodes} spare")]
            if job.nodes
            else []
        ),
        *([("Restarts:", summary.restarts)] if job.nodes or summary.restarts else []),
        ("Live groups:", summary.groups_live),
        ("Connected:", _connected(summary)),
        ("Active:", last_active(summary)),
    ]
    sections = {
        f"Job {summary.name}": table(facts),
        "Waiting": "\n".join(job.waits),
        "Recovery in progress": job.recovery,
        "Nodes": _nodes(job.nodes) if job.nodes else "",
        "Newest checkpoints": _checkpoints(job.checkpoints) if job.HasField("checkpoints") else "",
        "Last errors": _events(job.errors),
        "Lost workers": _events(job.lost),
        "Meshes": KINDS["meshes"].table(job.meshes) if job.meshes else "",
        "Meshes of the script's own": "\n".join(map(str, map(codec.read_mesh, job.watched_meshes))),
        "Meshes that don't fit": "\n".join(_misfits(job).values()),
        "Links": KINDS["links"].table(job.links) if job.links else "",
    }
    return [f"{title}\n{indent(text, '  ')}" for title, text in sections.items() if text]


def _misfits(job: pb.JobDescription) -> dict[str, str]:
    """Why, by name. An `apply` can't know the world, and the job finds out only as it restarts."""
    # A job that has shrunk is restarted at the size of its launch.
    size = job.summary.launch_size or job.summary.world_size
    found = {}
    for stored in job.meshes:
        try:
            if stored.applied and size:
                codec.read_mesh(stored.mesh).fit(size)
        except InvalidMeshError as error:
            found[stored.mesh.name] = str(error)
    return found


def _connected(summary: pb.JobSummary) -> str:
    unused = summary.groups_live - summary.groups_connected
    return f"{summary.groups_connected} of them" + f"; {unused} never used" * bool(unused)


def _verdict(job: pb.JobSummary) -> str:
    if job.failed:
        return f"{job.verdict}; `meshkeeper diagnose {job.name}` says how it ended"
    if job.verdict in ("unknown", "healthy"):
        return job.verdict
    return f"{job.verdict}; `meshkeeper diagnose {job.name}` says why"


def _events(events: Iterable[pb.Event]) -> str:
    return "\n".join(
        f"{timestamp(event.at)} ({ago(event.at)})  " + event.text.replace("\n", "\n  ")
        for event in events
    )


def _mesh_parts(stored: MeshVersion, job: pb.JobDescription) -> list[str]:
    mesh = stored.mesh
    version = f"{stored.version}, {'applied' if stored.applied else 'defined in code'}"
    if stored.template:
        version = f"{stored.version}, from template {stored.template} v{stored.template_version}"
    if job.pins.get(mesh.name, stored.version) != stored.version:
        version += f"; generation {job.summary.generation} pinned version {job.pins[mesh.name]}"
    facts = [("Version:", version)]
    facts += [("" if at else "Dims:", str(dim)) for at, dim in enumerate(mesh.dims)]
    facts += [
        ("" if at else "Flattened:", f"{name} = {' x '.join(parts)}")
        for at, (name, parts) in enumerate(mesh.flatten)
    ]
    fitted, remark = _fit(mesh, job.summary.world_size)
    facts.append(("Ranks:", remark))
    return [f"Mesh {mesh.name}\n{indent(table(facts), '  ')}", indent(draw(fitted), "  ")]


def _fit(mesh: Mesh, world_size: int) -> tuple[Mesh, str]:
    """The mesh as it will be drawn, and how many ranks that shows."""
    if mesh.ranks is not None:
        own = mesh.ranks.highest + 1
        remark = f"{mesh.ranks.size} listed"
    elif -1 in mesh.shape:
        fixed = -math.prod(mesh.shape)
        own = 2 * fixed if 2 * fixed <= MAX_WORLD_SIZE else fixed
        remark = f"any multiple of {fixed}, drawn for {own}"
    else:
        own = math.prod(mesh.shape)
        remark = f"all of a world of {own}"
    if world_size:
        try:
            fitted = mesh.fit(world_size)
        except InvalidMeshError:
            remark += f"; this doesn't fit the job's latest world of {world_size}"
        else:
            return fitted, f"{math.prod(fitted.shape)} of the job's {world_size}"
    return mesh.fit(own), remark
