"""Has meshes and functional collectives tell the handles of one group apart. See `../handles.py`.

They turn a group into its `group_name`, and later the name back into a group, which would always
be the first handle. The places that do so differ between releases, and the compiler traces some of
them. So the property itself gives those modules the registry name, and all others the tag.

Which handle has which name depends on the order of requests, and a tag must not. So a mesh is saved
with its tags, and the compiler's cache doesn't take one handle's code for another's.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .. import handles
from . import waits

_LOOK_UP_BY_NAME = (
    "torch.distributed.device_mesh",
    "torch.distributed._functional_collectives",
    "torch.distributed.tensor.",
    "torch._",  # The parts of the compiler.
)
_SAVED_NAMES = "meshkeeper_registry_names"


@functools.cache
def install() -> None:
    cls: Any = ProcessGroup
    mesh_class: Any = DeviceMesh
    plain_name = cls.group_name.fget

    def group_name(group: ProcessGroup) -> Any:
        name = handles.registry_names.get(group)
        return name if name and not _wants_tag(sys._getframe().f_back) else plain_name(group)

    cls.group_name = property(waits.uncompiled(group_name))
    _save_meshes_with_tags(mesh_class)
    if plain_hash := getattr(mesh_class, "_stable_hash", None):
        mesh_class._stable_hash = lambda mesh: plain_hash(mesh) + "".join(_second_names(mesh))


def _wants_tag(caller: FrameType | None) -> bool:
    """Compiled code checks the name from C++ or `eval`, and must see the one that was traced."""
    if not caller or "group_name" not in (*caller.f_code.co_names, *caller.f_code.co_consts):
        return False
    return not caller.f_globals.get("__name__", "torch._").startswith(_LOOK_UP_BY_NAME)


def _second_names(mesh: DeviceMesh) -> list[str]:
    """The mesh's registry names, unless all of them are tags."""
    names = getattr(mesh, "_dim_group_names", [])
    return names if any(name != handles.tag_of(name) for name in names) else []


def _save_meshes_with_tags(cls: Any) -> None:
    plain_get = vars(cls).get("__getstate__", vars)
    plain_set = vars(cls).get("__setstate__", lambda mesh, state: mesh.__dict__.update(state))

    def get_state(mesh: DeviceMesh) -> Any:
        state = plain_get(mesh)
        if names := _second_names(mesh):
            tags = list(map(handles.tag_of, names))
            return {**state, "_dim_group_names": tags, _SAVED_NAMES: names}
        return state

    def set_state(mesh: DeviceMesh, state: dict[str, Any]) -> None:
        """A copy, as of a model, goes on using the handles of its original."""
        if names := state.pop(_SAVED_NAMES, None):
            live = {handles.registry_names[handle] for handle in handles.registered()}
            state["_dim_group_names"] = [n if n in live else handles.tag_of(n) for n in names]
        plain_set(mesh, state)

    cls.__getstate__, cls.__setstate__ = get_state, set_state
