"""A real `DeviceMesh` over groups that already exist."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from meshkeeper_proto.model.mesh import Mesh

from . import devices
from .patches import flattening

_CAN_PRESERVE_ORDER = "preserve_rank_order" in inspect.signature(DeviceMesh.__init__).parameters

_retired: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
"""By their ids, since meshes over different groups can be equal."""


def outline(device: str, fitted: Mesh) -> DeviceMesh:
    """A mesh with no groups yet. It takes as long as a round trip, so it is made during one."""
    assert fitted.ranks is not None
    devices.select_if_none(device)
    ranks = fitted.ranks.sequence()
    if isinstance(ranks, range):
        layout = torch.arange(ranks.start, ranks.stop, ranks.step, dtype=torch.int, device="cpu")
    else:
        layout = torch.tensor(ranks, dtype=torch.int, device="cpu")
    names = fitted.dim_names if fitted.dim_names[0] else None
    arguments: dict[str, Any] = {"mesh_dim_names": names, "_init_backend": False}
    # Where torch can, let it keep our order in what the user flattens. The flag is part of
    # equality, so a mesh that sorting wouldn't change goes without.
    if _CAN_PRESERVE_ORDER and bool((layout.diff() < 0).any()):
        arguments["preserve_rank_order"] = True
    return DeviceMesh(device, layout.view(fitted.shape), **arguments)


def fill(mesh: DeviceMesh, fitted: Mesh, groups: Sequence[ProcessGroup]) -> None:
    """`groups` are in the order of `Mesh.groups_of`, so there are none for a rank outside."""
    own = groups[: len(fitted.dims)]
    mesh._dim_group_names = [group.group_name for group in own]
    getattr(mesh, "_pg_registry", {}).update({group.group_name: group for group in own})
    for (name, dims), group in zip(fitted.flatten, groups[len(own) :], strict=False):
        _flatten(mesh, name, dims, group)
    # Another thread's cache may yield an old mesh, and the compiler reads that one's registry.
    for old in _retired.copy().values() if hasattr(mesh, "_pg_registry") else ():
        if old == mesh and old._dim_group_names == mesh._dim_group_names:
            old._pg_registry = mesh._pg_registry


def _flatten(mesh: DeviceMesh, name: str, dims: tuple[str, ...], group: ProcessGroup) -> None:
    """torch's own flattening keeps its books, and gets our group instead of making one."""

    # torch 2.9 keeps those books by equality, and would hand out an earlier mesh's entry.
    for book in ("root_to_flatten_mapping", "flatten_name_to_root_dims"):
        getattr(_mesh_resources, book, {}).get(mesh, {}).pop(name, None)
    with flattening.using(group):
        mesh[dims]._flatten(name)._dim_group_names = [group.group_name]


def retire(mesh: DeviceMesh) -> None:
    """Let go of a released mesh's groups, even if the user keeps the mesh."""
    getattr(mesh, "_pg_registry", {}).clear()
    _retired[id(mesh)] = mesh
    # DTensor caches results by meshes' equality, which ignores their groups.
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor, debug

        if hasattr(debug, "_clear_sharding_prop_cache"):
            debug._clear_sharding_prop_cache()
        else:  # torch 2.9
            DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
