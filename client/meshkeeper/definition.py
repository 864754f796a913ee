"""Turns the arguments of `get_mesh` and `new_group` into definitions and rank lists."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.limits import MAX_DIMS, MAX_WORLD_SIZE
from meshkeeper_proto.mesh import Dim, Mesh, read_layout
from meshkeeper_proto.ranks import Ranks, as_integer
from meshkeeper_proto.text import check_mesh_name, quoted


def mesh_definition(
    name: str,
    mesh_shape: Sequence[int] | None,
    mesh_dim_names: Sequence[str] | None,
    mesh: Any,
    flatten: Mapping[str, Sequence[str]] | None,
    backend: str | None,
    lane: str | None,
) -> Mesh | None:
    """None if the mesh is asked for by name alone."""
    check_mesh_name(name)
    if mesh_shape is None and mesh is None:
        if mesh_dim_names or flatten or backend or lane:
            raise InvalidMeshError(f"to define mesh {name}, also pass mesh_shape or mesh")
        return None
    shape: tuple[int, ...] = ()
    ranks = None
    if mesh is not None:
        shape, ranks = read_layout(_plain(mesh))
    if mesh_shape is not None:
        sizes = tuple(as_integer("a size", size) for size in _listed("mesh_shape", mesh_shape))
        if len(shape) > 1 and sizes != shape:
            raise InvalidMeshError(f"mesh_shape is {sizes}, but the mesh has the shape {shape}")
        shape = sizes
    names = (
        [""] * len(shape) if mesh_dim_names is None else _listed("mesh_dim_names", mesh_dim_names)
    )
    if len(names) != len(shape):
        raise InvalidMeshError(
            f"mesh {name} has the shape {shape}, so it takes {len(shape)} names, "
            f"not {quoted(tuple(names))}"
        )
    if not isinstance(flatten or {}, Mapping):
        raise InvalidMeshError(f"flatten must map names to dims, not be {quoted(flatten)}")
    backend = backend.lower() if isinstance(backend, str) else backend
    return Mesh(
        name,
        tuple(Dim(n, s, backend or "", lane=lane or "") for n, s in zip(names, shape, strict=True)),
        ranks,
        tuple((flat, tuple(_listed("flatten", dims))) for flat, dims in (flatten or {}).items()),
    )


def group_ranks(ranks: Iterable[int] | None, world_size: int, sort: bool) -> Ranks:
    if ranks is None:
        return Ranks.of(range(world_size))
    plain = _plain(ranks)
    if isinstance(plain, str) or not isinstance(plain, Iterable):
        raise InvalidMeshError(f"ranks must be a list, not {quoted(ranks)}")
    members = Ranks.of(plain)
    if members.highest >= world_size:
        raise InvalidMeshError(
            f"rank {members.highest} is out of range: a world of {world_size} has the ranks "
            f"0 to {world_size - 1}"
        )
    return Ranks.of(sorted(members.sequence())) if sort else members


def _listed(what: str, value: Any) -> list[Any]:
    plain = _plain(value)
    if not isinstance(plain, list | range):
        raise InvalidMeshError(f"{what} takes a tuple or a list, not {quoted(value)}")
    if len(plain) > MAX_DIMS:
        raise InvalidMeshError(f"{what} has {len(plain)} entries; the limit is {MAX_DIMS}")
    return list(plain)


def _plain(value: Any, depth: int = 0) -> Any:
    """Tensors and arrays as nested lists, in their logical order."""
    if hasattr(value, "tolist"):
        count = value.numel() if hasattr(value, "numel") else getattr(value, "size", 0)
        _check_count(count)
        value = value.tolist()
    if isinstance(value, list | tuple) and depth <= MAX_DIMS:
        _check_count(len(value))
        return [item if type(item) is int else _plain(item, depth + 1) for item in value]
    # torch.Tensor([0, 1]) holds floats, and a stock DeviceMesh takes it.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_count(count: int) -> None:
    if count > MAX_WORLD_SIZE:
        raise InvalidMeshError(f"a rank list has {count} ranks; the limit is {MAX_WORLD_SIZE}")
