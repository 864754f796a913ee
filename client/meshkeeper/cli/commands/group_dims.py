"""Finds each listed group's mesh and dim. For a huge job that would hold up the coordinator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator


def name_dims(groups: Sequence[pb.GroupSummary], coordinator: RemoteCoordinator, job: str) -> None:
    """Set `dim`, and `mesh` for a group that was there before its mesh, as the default one is."""
    meshes = _meshes_in_use(coordinator, job)
    named = set()
    # Groups can differ in their backend alone. A dim's is then the one that its mesh asked for,
    # or else the default group, which nobody asked for.
    for group in sorted(groups, key=lambda g: (not g.mesh, bool(g.site))):
        ranks, lane = codec.read_ranks(group.identity.ranks), group.identity.lane
        for mesh in meshes[group.job]:
            place = mesh.name, ranks, lane
            is_candidate = group.mesh == mesh.name if group.mesh else place not in named
            if is_candidate and (dims := mesh.dims_over(ranks, lane)):
                alike = [dim for dim in dims if dim.backend in ("", group.identity.backend)]
                group.mesh, group.dim = mesh.name, ",".join(dim.name for dim in alike or dims)
                named.add(place)
                break


def _meshes_in_use(coordinator: RemoteCoordinator, job: str) -> dict[str, list[Mesh]]:
    sizes = {j.name: j.world_size for j in coordinator.listed("jobs", pb.ListRequest(job=job))}
    meshes = defaultdict(list)
    for stored in coordinator.listed("meshes", pb.ListRequest(job=job, pinned=True)):
        mesh = codec.read_mesh(stored.mesh)
        with suppress(InvalidMeshError):  # It is from a world of another size.
            meshes[mesh.job].append(mesh.fit(sizes.get(mesh.job, 0)))
    return meshes
