"""Building, destroying and carrying over process groups, in torch's own tables."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from meshkeeper_proto.model.identity import Identity

from . import backends, captures, devices, handles, private_names

private_names.require(private_names.CLIENT)

DEFAULT_NAME = "0"
"""What torch calls the default group."""


class Revocable(Protocol):
    """What a build needs of its `patches.abandoning.Permit`."""

    def check(self) -> None: ...

    def guarding_tables(self) -> AbstractContextManager[None]: ...


def default_group() -> ProcessGroup | None:
    return c10d._world.default_pg


def default_store() -> Store:
    return c10d._get_default_store()


def is_over_tcp(store: Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


def is_hosted_by_rank_0(store: Store) -> bool:
    """As far as one can tell: torch's own ways to start put a TCPStore there, or in torchrun."""
    return is_over_tcp(store) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def gloo_address_key(name: str, place: int) -> str:
    """Where a member of a group publishes its address, as Gloo's first step in connecting."""
    return f"{name}//cpu//0/{place}"


def registered() -> list[ProcessGroup]:
    """The groups in torch's tables, without the handles that share their backends."""
    return [group for group in list(c10d._world.pg_map) if not handles.is_handle(group)]


def is_registered(group: ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def init_default(
    backend: str,
    store: Store,
    rank: int,
    size: int,
    connect_timeout: float,
    timeout: float | None,
    permit: Revocable,
) -> None:
    final = timeout or c10d._get_default_timeout(dist.Backend(backend)).total_seconds()
    with_gloo = "gloo" in backends.kinds(backend)
    first = timedelta(seconds=connect_timeout if with_gloo else final)
    # The device is only named where torch would otherwise guess it.
    device = devices.to_bind(backend)
    with permit.guarding_tables():
        # A failed attempt moves the counter, and the group must have the same name on every rank.
        c10d._world.group_count = 0
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=first, device_id=device
        )
        permit.check()
        set_timeout(c10d._get_default_group(), final)
        _forget_workspace(DEFAULT_NAME)
    # An operation that has to connect NCCL first waits for its peers in the store.
    store.set_timeout(timedelta(seconds=final))


def destroy_default(abort: bool = False) -> None:
    """Destroy every registered group. `abort` doesn't wait for operations that are under way."""
    handles.unregister_all()
    if abort:
        captures.reset_graphs_of(registered())
    for group in filter(captures.is_captured, registered()):
        captures.keep_connected(group)
        c10d._unregister_process_group(c10d._world.pg_names.pop(group))  # So torch passes it over.
    if dist.is_initialized():
        (c10d._abort_process_group if abort else dist.destroy_process_group)()
    # An interrupted start can leave a group that isn't the default one yet.
    for group in registered():
        detach(group)


def build(
    identity: Identity,
    tag: str,
    store: Store,
    options: object,
    description: str | None,
    connect_timeout: float,
    timeout: float,
    permit: Revocable,
) -> ProcessGroup:
    """Build a group under its tag. Only its members call this, and torch's counter stays put.

    In a world that is bound to a device, call it within `patches.splitting.prevented`.
    """
    ranks, backend = list(identity.ranks.sequence()), identity.backend
    first = timedelta(seconds=connect_timeout if "gloo" in backends.kinds(backend) else timeout)
    backend_options: Any = backends.build_options(identity, options)
    if backends.has_nccl(backend):
        backend_options._timeout = first
    device = devices.to_bind(backend)
    # Given a device, the older NCCL backend would connect after the permit's last check.
    connect_later = device is not None and not backends.connects_when_made(backend)
    with permit.guarding_tables():
        made: Any = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            dist.Backend(backend),
            store,
            tag,  # type: ignore[arg-type]
            backend_options=backend_options,
            timeout=first,
            device_id=None if connect_later else device,
            group_desc=description,
        )
        group: ProcessGroup = made[0]
        permit.check()
        c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
        _forget_workspace(tag)
    if gloo_backends_of(group):
        set_timeout(group, timeout)
    if connect_later:
        connect(group, device, permit)
    return group


def connect(group: ProcessGroup, device: Any, permit: Revocable) -> None:
    wrapper = group._get_backend(device)
    nccl: Any = getattr(wrapper, "wrapped_pg", wrapper)
    group.bound_device_id = nccl.bound_device_id = device
    nccl.eager_connect_single_device(device)
    try:
        permit.check()
    except Exception:  # `discard` came too early to see the communicator.
        nccl.abort()
        raise


def _forget_workspace(name: str) -> None:
    """Symmetric memory caches one by the group's name, mapped to the earlier group's members."""
    module = sys.modules.get("torch.distributed._symmetric_memory")
    getattr(module, "_group_name_to_workspace_tensor", {}).pop(name, None)


def destroy(group: ProcessGroup) -> None:
    handles.unregister_all(group)
    if is_registered(group) and captures.is_captured(group):
        captures.keep_connected(group)
        detach(group)
    elif is_registered(group):
        tag = c10d._world.pg_to_tag.get(group)
        dist.destroy_process_group(group)
        if not c10d._world.tags_to_pg.get(tag or "", True):
            del c10d._world.tags_to_pg[tag or ""]


def discard(tag: str) -> list[ProcessGroup]:
    """Remove whatever a failed build has registered, and return it."""
    found = [group for group, name in list(c10d._world.pg_names.items()) if name == tag]
    for group in found:
        detach(group)
        abort_unused(group)
    return found


def abort_unused(group: ProcessGroup) -> None:
    """Gloo closes when it is dropped, but a communicator may stay, with its memory."""
    for backend in backends_of(group):
        if not isinstance(backend, dist.ProcessGroupGloo):
            with suppress(AttributeError, RuntimeError):  # Not every backend can abort.
                backend.abort()


def get_timeout(group: ProcessGroup) -> float:
    for backend in backends_of(group):
        with suppress(AttributeError, RuntimeError):  # Third-party backends need have no options.
            return float(backend.options._timeout.total_seconds())
    return c10d._get_default_timeout(dist.get_backend(group)).total_seconds()


def set_timeout(group: ProcessGroup, seconds: float) -> None:
    for backend in backends_of(group):
        with suppress(AttributeError, RuntimeError):  # Third-party backends need not support it.
            backend.set_timeout(timedelta(seconds=seconds))


@dataclass(eq=False)
class Detached:
    """A working group out of torch's tables, so that destroying the default group spares it."""

    group: ProcessGroup
    entries: dict[str, Any]
    recorder: Any
    """From 2.15 on, the hook that feeds the flight recorder, until the group is attached again."""

    def __del__(self) -> None:
        if self.recorder is not None:  # Just dropped, it could be freed on NCCL's watchdog thread.
            self.recorder.remove()


def detach(group: ProcessGroup) -> Detached:
    handles.unregister_all(group)
    world = c10d._world
    tables = {name: getattr(world, name) for name in private_names.GROUP_TABLES}
    entries = {name: table.pop(group) for name, table in tables.items() if group in table}
    for tag in ("", entries.get("pg_to_tag", "")):
        if group in world.tags_to_pg.get(tag, ()):
            world.tags_to_pg[tag].remove(group)
    world.pg_coalesce_state.pop(group, None)
    if "pg_names" in entries:
        c10d._unregister_process_group(entries["pg_names"])
    return Detached(group, entries, _recorders().pop(group, None))


def _recorders() -> dict[ProcessGroup, Any]:
    return getattr(c10d._world, "pg_flight_recorder_hooks", {})


def attach(detached: Detached) -> None:
    group, world = detached.group, c10d._world
    for name, entry in detached.entries.items():
        getattr(world, name)[group] = entry
    for tag in ("", detached.entries["pg_to_tag"]):
        world.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(detached.entries["pg_names"], group)
    if detached.recorder is not None:
        _recorders()[group], detached.recorder = detached.recorder, None


def backends_of(group: ProcessGroup) -> list[Any]:
    found = {id(b): b for b in (group._get_backend(device) for device in group._device_types)}
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    return [getattr(backend, "wrapped_pg", backend) for backend in found.values()]


def gloo_backends_of(group: ProcessGroup) -> list[Any]:
    return [backend for backend in backends_of(group) if isinstance(backend, dist.ProcessGroupGloo)]
