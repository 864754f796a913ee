"""Where a rank lies in a mesh, in terms that outlast the mesh and a change of its size."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.text import quoted

from .._torch import dtensors


@dataclass(frozen=True, slots=True)
class Axis:
    """One dim of a mesh, and a rank's coordinate along it."""

    name: str
    size: int
    index: int

    def __str__(self) -> str:
        return f"{self.name}={self.index} of {self.size}"


def axes_of(mesh: DeviceMesh) -> tuple[Axis, ...]:
    """Empty if the dims have no names, or this rank is not in the mesh."""
    return tuple(map(Axis, mesh.mesh_dim_names or (), mesh.shape, mesh.get_coordinate() or ()))


def root_dims(mesh: DeviceMesh, name: str) -> tuple[str, ...]:
    """The dims of the root mesh that a dim stands for. A flattened dim stands for several."""
    root = dtensors.root_of(mesh)
    names = root.mesh_dim_names or ()
    if name in names:
        return (name,)
    along = dtensors.sub_mesh(root, (name,)).mesh
    coordinates = torch.isin(root.mesh, along).nonzero().T.tolist()
    return tuple(dim for dim, seen in zip(names, coordinates, strict=True) if len(set(seen)) > 1)


@dataclass(frozen=True, slots=True)
class MeshPosition:
    """A rank's coordinate in a whole mesh, not in a slice of one."""

    mesh: str
    """Empty for a mesh that did not come from `get_mesh`."""
    axes: tuple[Axis, ...]

    def __str__(self) -> str:
        return f"{self.mesh or 'the mesh'} ({', '.join(map(str, self.axes)) or 'whole'})"

    @property
    def dim_names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    def outside(self, replicated: Collection[str]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.name not in replicated)


@dataclass(frozen=True, slots=True)
class Target:
    """The arguments of `restore`, checked."""

    root: DeviceMesh
    position: MeshPosition
    replicated: frozenset[str]

    @staticmethod
    def of(mesh: object, replicated: object, named: dict[str, DeviceMesh]) -> Target:
        """`named` are the meshes from `get_mesh` that the process holds."""
        if not isinstance(mesh, DeviceMesh):
            raise InvalidMeshError(f"restore takes a DeviceMesh, not {quoted(mesh)}")
        # Ranks that differ in a dim that was sliced away have different shards all the same.
        root = dtensors.root_of(mesh)
        name = next((name for name, held in named.items() if held is root), "")
        if not root.mesh_dim_names:
            raise InvalidMeshError("restore needs a mesh whose dims have names")
        if root.get_coordinate() is None:
            raise InvalidMeshError("restore needs a mesh that has the calling rank in it")
        try:
            root.get_all_groups()
        except RuntimeError:
            raise InvalidMeshError(
                "restore was passed a mesh whose groups are gone. Get it anew in each attempt."
            ) from None
        dims = [replicated] if isinstance(replicated, str) else replicated
        if not isinstance(dims, tuple | list | None):
            raise InvalidMeshError(f"replicated takes the name of a dim, not {quoted(replicated)}")
        spanned: set[str] = set()
        for dim in dims or ():
            try:
                spanned.update(root_dims(root, dim))
            except (KeyError, TypeError):
                raise InvalidMeshError(
                    f"replicated names the dim {quoted(dim)}, but the mesh has only "
                    f"{', '.join(map(repr, root.mesh_dim_names))}"
                ) from None
        return Target(root, MeshPosition(name, axes_of(root)), frozenset(spanned))

    def shard_at(self, position: MeshPosition) -> str:
        """What the ranks along `replicated` have in common. It labels a copy, and reads well."""
        return str(MeshPosition(self.position.mesh, position.outside(self.replicated)))

    def is_resized(self, earlier: MeshPosition) -> bool:
        now = {axis.name: axis.size for axis in self.position.axes}
        return any(axis.size != now[axis.name] for axis in earlier.axes)

    def predecessors(self, earlier: MeshPosition) -> list[MeshPosition]:
        """This rank's position in the mesh of `earlier`, or after a resize all its replicas'."""
        mine, resized = {axis.name: axis for axis in self.position.axes}, self.is_resized(earlier)
        choices = [
            [Axis(axis.name, axis.size, index) for index in range(axis.size)]
            if resized and axis.name in self.replicated
            else [mine[axis.name]]
            for axis in earlier.axes
        ]
        return [MeshPosition(earlier.mesh, axes) for axes in itertools.product(*choices)]

    def counterpart(self, earlier: Iterable[MeshPosition]) -> MeshPosition:
        """Of a worker's positions at some commit, the one in the mesh that this one continues."""
        mine, known = self.position, list(earlier)
        alike = [other for other in known if set(other.dim_names) == set(mine.dim_names)]
        if not alike:
            had = " and ".join(sorted({str(other.dim_names) for other in known}))
            raise InvalidMeshError(
                f"restore was passed a mesh with the dims {mine.dim_names}, but at the commit "
                + (f"the meshes had the dims {had}" if had else "no mesh was held")
            )
        return next((other for other in alike if other.mesh == mine.mesh), alike[0])
