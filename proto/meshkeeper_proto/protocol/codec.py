"""Ranks, identities and meshes to protobuf and back. Reading validates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..errors import InvalidMeshError
from ..limits import (
    MAX_DIMS,
    MAX_FLATTENED,
    MAX_RANKS_PER_MESSAGE,
    MAX_STACK_FRAMES,
    MAX_WORLD_SIZE,
)
from ..model.identity import Identity
from ..model.interning import interner
from ..model.mesh import Dim, Mesh, MeshVersion, Template
from ..model.packed import pack
from ..model.ranks import Ranks, count_ranks
from ..model.strided import Block
from ..model.text import printable
from ..v1 import meshkeeper_pb2 as pb

_MANY_BLOCKS = 8

_intern = interner()


def write_ranks(ranks: Ranks, message: pb.RankList | None = None) -> pb.RankList:
    """Writes into `message` if one is given, which saves a copy."""
    message = pb.RankList() if message is None else message
    if ranks.encoded:
        message.MergeFromString(ranks.encoded)
        return message
    for start, axes in ranks.blocks:
        message.blocks.add(start=start, counts=[a[0] for a in axes], strides=[a[1] for a in axes])
    return message


def read_ranks(message: pb.RankList, stored: bool = False) -> Ranks:
    """A list that is `stored` was checked before it was written."""
    ranks = (Ranks.from_own_blocks if stored else Ranks.from_blocks)(pack(_blocks(message)))
    if len(ranks.blocks) < _MANY_BLOCKS:
        return ranks
    return replace(ranks, encoded=(message if stored else write_ranks(ranks)).SerializeToString())


def write_some_ranks(ranks: Sequence[int]) -> pb.RankList | None:
    """For a field that is left unset when it has no ranks."""
    return write_ranks(Ranks.of(ranks)) if ranks else None


def read_some_ranks(message: pb.RankList) -> Sequence[int]:
    return read_ranks(message).sequence() if message.blocks else ()


def limit_stack(frames: Sequence[str]) -> tuple[str, ...]:
    """The innermost frames, each as one short line."""
    return tuple(printable(frame) for frame in frames[-MAX_STACK_FRAMES:])


def check_total_ranks(sizes: Iterable[int], earlier: int = 0) -> int:
    """Refuse rank lists that together would take too long to expand. Returns the new total."""
    # A list that is too long by itself is refused unexpanded, with an error of its own.
    total = earlier + sum(min(size, MAX_WORLD_SIZE) for size in sizes)
    if total > MAX_RANKS_PER_MESSAGE:
        raise InvalidMeshError(
            f"a request lists {total} ranks in all, past the limit of {MAX_RANKS_PER_MESSAGE}"
        )
    return total


def count_listed(message: pb.RankList) -> int:
    return count_ranks(_blocks(message))


def _blocks(message: pb.RankList) -> Iterator[Block]:
    if len(message.blocks) > MAX_WORLD_SIZE:
        raise InvalidMeshError(f"a rank list is limited to {MAX_WORLD_SIZE} ranks")
    try:
        for block in message.blocks:
            yield block.start, tuple(zip(block.counts, block.strides, strict=True))
    except ValueError:
        raise InvalidMeshError("a rank block needs one stride for each count") from None


def write_identity(identity: Identity) -> pb.Identity:
    message = pb.Identity(backend=identity.backend, options=identity.options, lane=identity.lane)
    write_ranks(identity.ranks, message.ranks)
    return message


def read_identity(message: pb.Identity, stored: bool = False) -> Identity:
    backend = _intern(message.backend)
    return Identity(read_ranks(message.ranks, stored), backend, message.options, message.lane)


def write_mesh(mesh: Mesh) -> pb.Mesh:
    message = _write_shape(mesh)
    if mesh.ranks:
        write_ranks(mesh.ranks, message.ranks)
    return message


def _write_shape(mesh: Mesh) -> pb.Mesh:
    return pb.Mesh(
        name=mesh.name,
        dims=[
            pb.Dim(
                name=dim.name,
                size=dim.size,
                backend=dim.backend,
                options=dim.options,
                lane=dim.lane,
                timeout_seconds=dim.timeout,
            )
            for dim in mesh.dims
        ],
        flatten=[pb.Flatten(name=name, dims=dims) for name, dims in mesh.flatten],
    )


def read_mesh(message: pb.Mesh, stored: bool = False) -> Mesh:
    if len(message.dims) > MAX_DIMS or len(message.flatten) > MAX_FLATTENED:
        raise InvalidMeshError(
            f"a mesh is limited to {MAX_DIMS} dims and {MAX_FLATTENED} flattened dims"
        )
    return Mesh(
        message.name,
        tuple(_read_dim(dim) for dim in message.dims),
        read_ranks(message.ranks, stored) if message.HasField("ranks") else None,
        tuple((flat.name, tuple(flat.dims[: MAX_DIMS + 1])) for flat in message.flatten),
    )


def _read_dim(dim: pb.Dim) -> Dim:
    timeout = dim.timeout_seconds if dim.HasField("timeout_seconds") else None
    return Dim(dim.name, dim.size, dim.backend, dim.options, dim.lane, timeout)


def write_mesh_version(stored: MeshVersion) -> pb.MeshVersion:
    message = pb.MeshVersion(
        mesh=_write_shape(stored.mesh),
        version=stored.version,
        applied=stored.applied,
        template=stored.template,
        template_version=stored.template_version,
    )
    if stored.mesh.ranks:
        write_ranks(stored.mesh.ranks, message.mesh.ranks)
    return message


def read_mesh_version(message: pb.MeshVersion, stored: bool = False) -> MeshVersion:
    origin = printable(message.template), message.template_version
    return MeshVersion(read_mesh(message.mesh, stored), message.version, message.applied, *origin)


def read_template_version(message: pb.MeshVersion, stored: bool = False) -> MeshVersion:
    return MeshVersion(Template.of(read_mesh(message.mesh, stored)), message.version, applied=True)
