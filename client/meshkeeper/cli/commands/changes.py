"""`apply`, `delete` and `evict`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from meshkeeper_proto.meshfile import read_mesh_file
from meshkeeper_proto.model.mesh import Mesh, Template
from meshkeeper_proto.model.text import (
    check_job_name,
    check_mesh_name,
    check_template_name,
    printable,
)
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator


def apply(args: argparse.Namespace) -> None:
    coordinator = RemoteCoordinator.named_by(args)
    meshes = read_mesh_file(args.file)
    if not meshes:
        print("The file lists no meshes.")
    stored = store_meshes(coordinator, meshes)
    for kind, mesh in [
        *(("template", t) for t in stored.templates),
        *(("mesh", m) for m in stored.meshes),
    ]:
        outcome = "unchanged" if not mesh.changed else "created" if mesh.version == 1 else "updated"
        line = f"{kind} {printable(mesh.name)} {outcome}, version {mesh.version}"
        if mesh.pinned_version:
            line += f"; the running job keeps version {mesh.pinned_version} until a full restart"
        print(line)


def store_meshes(coordinator: RemoteCoordinator, meshes: Sequence[Mesh]) -> pb.ApplyResponse:
    request = pb.ApplyRequest()
    for mesh in meshes:
        (request.templates if isinstance(mesh, Template) else request.meshes).append(
            codec.write_mesh(mesh)
        )
    return coordinator.call("Apply", request) if meshes else pb.ApplyResponse()


NAME_CHECKS = {"mesh": check_mesh_name, "template": check_template_name, "job": check_job_name}


def delete(args: argparse.Namespace) -> None:
    method, name = f"Delete{args.kind.title()}", NAME_CHECKS[args.kind](args.name)
    RemoteCoordinator.named_by(args).call(method, pb.NameRequest(name=name))
    print(f"{args.kind} {name} deleted")


def evict(args: argparse.Namespace) -> None:
    coordinator, job = RemoteCoordinator.named_by(args), check_job_name(args.job)
    seen = coordinator.call("DescribeJob", pb.NameRequest(name=job)).summary.generation
    worker = coordinator.call("Evict", pb.EvictRequest(job=job, rank=args.rank, generation=seen))
    print(f"rank {worker.rank} ({printable(worker.host)}, pid {worker.pid}) evicted from {job}")
