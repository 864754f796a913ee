"""A real `DeviceMesh` over groups that already exist."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.mesh import Mesh


def assemble(device: str, fitted: Mesh, groups: Sequence[ProcessGroup]) -> DeviceMesh:
    """`groups` are in the order of `Mesh.groups_of`, so there are none for a rank outside."""
    assert fitted.ranks is not None
    ranks = fitted.ranks.sequence()
    if isinstance(ranks, range):
        layout = torch.arange(ranks.start, ranks.stop, ranks.step, dtype=torch.int, device="cpu")
    else:
        layout = torch.tensor(ranks, dtype=torch.int, device="cpu")
    names = fitted.dim_names if fitted.dim_names[0] else None
    mesh = DeviceMesh(device, layout.view(fitted.shape), mesh_dim_names=names, _init_backend=False)
    own = groups[: len(fitted.dims)]
    mesh._dim_group_names = [group.group_name for group in own]
    getattr(mesh, "_pg_registry", {}).update({group.group_name: group for group in own})
    for (name, dims), group in zip(fitted.flatten, groups[len(own) :], strict=False):
        _flatten(mesh, name, dims, group)
    return mesh


def _flatten(mesh: DeviceMesh, name: str, dims: tuple[str, ...], group: ProcessGroup) -> None:
    """torch's own flattening keeps its books, and gets our group instead of making one."""

    def use_group(first: Any, *args: Any, **kwargs: Any) -> list[Any]:
        return [group.group_name]

    with patch.object(DeviceMesh, "_init_process_groups", staticmethod(use_group)):
        mesh[dims]._flatten(name)


def retire(mesh: DeviceMesh) -> None:
    """Let go of a released mesh's groups, even if the user keeps the mesh."""
    getattr(mesh, "_pg_registry", {}).clear()
    # DTensor caches results by meshes' equality, which ignores their groups.
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
