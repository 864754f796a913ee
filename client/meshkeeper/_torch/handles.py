"""Handles: `ProcessGroup` objects of their own over the backends of one shared group.

If duplicates were one object, nobody could tell which of them an operation is meant for. A handle
costs no connection and no thread, but the dispatcher sees which one was used, and each can be
destroyed alone. Whatever looks after connections, such as watching and recovery, deals with the
shared group only.

Meshes and functional collectives find a group by its name in torch's registry, and `group_name` is
the backend's, which is the tag. So each handle also has a *registry name*: the tag for the first,
and `TAG#2`, `TAG#3` and so on for the others. `patches.handle_names` has torch use those.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import private_names

registry_names: weakref.WeakKeyDictionary[ProcessGroup, str] = weakref.WeakKeyDictionary()
_shared: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()


def shared_group(group: ProcessGroup) -> ProcessGroup:
    """The group that a handle was made from. Any other group is its own."""
    return _shared.get(group, group)


def is_handle(group: ProcessGroup) -> bool:
    return group in _shared


def tag_of(registry_name: str) -> str:
    return registry_name.partition("#")[0]


def create(group: ProcessGroup, number: int, description: str | None = None) -> ProcessGroup:
    """A handle that is in none of torch's tables. All members must pass the same `number`."""
    # Libraries keep keys of their own in a group's store, and two holders may choose the same.
    store = PrefixStore(f"handle-{number}", c10d._world.pg_map[group][1])
    handle: Any = ProcessGroup(store, group.rank(), group.size())
    # Once the handle has backends, these two would change the backends too.
    handle._set_group_desc(description or "undefined")
    handle.bound_device_id = group.bound_device_id
    types = ProcessGroup.BackendType
    config = dict(pair.split(":") for pair in c10d._world.pg_backend_config[group].split(","))
    for device in group._device_types:
        kind = dist.Backend.backend_type_map.get(config[device.type], types.CUSTOM)
        handle._register_backend(device, kind, group._get_backend(device))
    handle._set_default_backend(getattr(types, group._get_backend_name().upper(), types.CUSTOM))
    _shared[handle] = group
    return handle  # type: ignore[no-any-return]


def register(handle: ProcessGroup, number: int) -> None:
    """Enter a handle in torch's tables. The first takes over the tag in the registry."""
    group, world = _shared[handle], c10d._world
    name: Any = f"{group.group_name}#{number + 1}" if number else group.group_name
    registry_names[handle] = name
    for table in private_names.GROUP_TABLES:
        getattr(world, table)[handle] = getattr(world, table)[group]
    world.pg_map[handle] = world.pg_map[group][0], handle.get_group_store()
    c10d._unregister_process_group(name)
    c10d._register_process_group(name, handle)


def unregister(handle: ProcessGroup) -> None:
    """Take a handle out of torch's tables. If it had the tag, the shared group gets that back."""
    group, world = _shared[handle], c10d._world
    for table in (*private_names.GROUP_TABLES, "pg_coalesce_state"):
        getattr(world, table).pop(handle, None)
    name: Any = registry_names[handle]
    c10d._unregister_process_group(name)
    if name == group.group_name:
        c10d._register_process_group(name, group)


def registered(group: ProcessGroup | None = None) -> list[ProcessGroup]:
    """The handles in torch's tables, of one shared group or of all."""
    found = filter(is_handle, list(c10d._world.pg_map))
    return [handle for handle in found if group is None or _shared[handle] is group]


def unregister_all(group: ProcessGroup | None = None) -> None:
    """Call it before backends go, or torch would shut each down again for each of its handles."""
    for handle in registered(group):
        unregister(handle)
