"""Notes the script's own calls that make groups and meshes, for which torch has no hooks.

`init_process_group` and `new_group` wait for other ranks, and no recorder shows that. Both block in
functions that they look up in their module at each call, so wrapping those sees every caller, and
leaves the two themselves to `interception`.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.limits import MAX_RECENT_OPERATIONS, MAX_WATCHED_MESHES
from meshkeeper_proto.model.mesh import Dim
from meshkeeper_proto.model.ranks import Ranks

from ..._arguments.call_sites import call_site
from ..._arguments.variables import whole_or_none
from .. import groups

INIT, NEW_GROUP = "init_process_group", "new_group"
_COUNT = re.compile(r"\d{1,9}")


class WorldListener(Protocol):
    def before_init(self, url: str, rank: int, world_size: int) -> None:
        """The ranks are about to meet at `url`. The numbers are -1 if the script gave none."""

    def after_init(self) -> None: ...

    def before_destroy(self) -> None:
        """The backends have been shut down, and the groups are still in torch's tables."""


@dataclass(frozen=True, eq=False, slots=True)
class GroupCall:
    kind: str
    sequence: str
    """Calls meet if they have the same number in the same sequence."""
    number: int
    ranks: Sequence[int]
    world_size: int
    site: str


events = 0
"""Grows whenever a call starts or ends."""
under_way: dict[int, GroupCall] = {}
"""By thread."""
latest = {kind: deque[GroupCall](maxlen=MAX_RECENT_OPERATIONS) for kind in (INIT, NEW_GROUP)}
"""By kind, oldest first."""
meshes: dict[tuple[tuple[Dim, ...], Ranks], None] = {}
"""The meshes of which this process is the lowest rank, in the order in which they were made."""

_listener: WorldListener | None = None


def listen(listener: WorldListener) -> None:
    """If there is a default group already, the listener hears of it at once."""
    global _listener
    install()
    _listener = listener
    if c10d._world.default_pg is not None:
        listener.after_init()


@functools.cache
def install() -> None:
    _wrap(c10d, "rendezvous", _rendezvous)
    _wrap(c10d, "_new_process_group_helper", _new_process_group)
    _wrap(c10d, "_update_default_pg", _update_default_group)
    _wrap(DeviceMesh, "_setup_world_group_and_device", _set_up_mesh)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(plain, *args, **kwargs)

    setattr(owner, name, wrapped)


def _rendezvous(plain: Any, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
    """torch's function only checks its arguments, and returns a generator that waits."""
    meeting = plain(url, rank, world_size, **kwargs)
    if _listener:
        _listener.before_init(url, rank, world_size)
    size = world_size if world_size > 0 else whole_or_none("WORLD_SIZE") or 0

    def meet() -> Iterator[object]:
        with _noting(GroupCall(INIT, INIT, 1, range(size), size, call_site())):
            outcome = next(meeting)
        yield outcome

    return meet()


def _new_process_group(plain: Any, *args: Any, **kwargs: Any) -> Any:
    if any(frame.f_globals is vars(groups) for frame, _ in traceback.walk_stack(sys._getframe())):
        return plain(*args, **kwargs)  # The coordinator knows of a client's own builds.
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    size, ranks, name = (
        given["group_size"],
        given["global_ranks_in_group"],
        str(given["group_name"]),
    )
    if not dist.is_initialized():
        call = GroupCall(INIT, INIT, 1, range(size), size, call_site())
    else:
        # Members meet by the group's name: torch's count of calls, or a hash of the members.
        sequence, number = (NEW_GROUP, int(name)) if _COUNT.fullmatch(name) else (name, 1)
        call = GroupCall(
            NEW_GROUP, sequence, number, tuple(ranks), dist.get_world_size(), call_site()
        )
    with _noting(call):
        return plain(*args, **kwargs)


@contextmanager
def _noting(call: GroupCall) -> Iterator[None]:
    global events
    if call.kind == INIT:  # It waits twice: for the store, and then for the backend.
        latest[INIT].clear()
    latest[call.kind].append(call)
    under_way[threading.get_ident()] = call
    events += 1
    try:
        yield
    finally:
        under_way.pop(threading.get_ident(), None)
        events += 1


def _update_default_group(plain: Any, group: ProcessGroup | None) -> None:
    if group is None:
        if _listener:
            _listener.before_destroy()
        meshes.clear()
        for calls in latest.values():
            calls.clear()
    plain(group)
    if group is not None and _listener:
        _listener.after_init()


def _set_up_mesh(plain: Any, mesh: DeviceMesh) -> Any:
    default_group = plain(mesh)
    # A mesh that the coordinator couldn't show, or one of fake tensors, is no reason to fail.
    with suppress(Exception):
        is_root = not hasattr(mesh, "_get_root_mesh") or mesh._get_root_mesh() is mesh
        if is_root and len(meshes) < MAX_WATCHED_MESHES and mesh.mesh.min() == dist.get_rank():
            names = mesh.mesh_dim_names or [""] * mesh.mesh.ndim
            dims = tuple(map(Dim, names, mesh.mesh.shape))
            meshes[dims, Ranks.of(mesh.mesh.flatten().tolist())] = None
    return default_group
