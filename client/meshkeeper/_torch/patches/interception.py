"""Puts a handler between a program and torch's functions that create and destroy groups."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.ranks import Ranks

from .. import backends, groups, handles, private_names
from .diversion import DivertedCall, divert

_KNOWN_ARGUMENTS = {
    *("ranks", "sort_ranks", "parent_pg", "split_ranks", "use_local_synchronization", "pg_tag"),
    *("timeout", "backend", "backend_options", "pg_options", "group_desc", "device_id"),
}
_OTHER_BACKENDS = {"gloo", "xccl", "ucc", "fake", "threaded"}
"""Those of torch's own backends that are not over NCCL."""


@dataclass(frozen=True)
class World:
    """The default group."""

    rank: int
    identity: Identity
    timeout: float
    simulated: bool
    """The other ranks are not processes, so nobody could join a job with us."""


@dataclass(frozen=True)
class GroupRequest:
    identity: Identity
    backend: str | None
    timeout: timedelta | None
    options: object | None
    group_desc: str | None


class GroupHandler(Protocol):
    @property
    def answers(self) -> bool:
        """Whether `create` replaces torch, which non-members must then not call either."""

    def begin(self, world: World) -> None: ...

    def end(self) -> None: ...

    def create(self, request: GroupRequest, stock: Callable[[], ProcessGroup]) -> ProcessGroup:
        """Called on members only."""

    def created_by_torch(self, reason: str) -> None: ...

    def before_destroy(self, group: ProcessGroup | None) -> None:
        """None is the whole world."""

    def release(self, group: ProcessGroup) -> bool:
        """Return False to have torch destroy the group."""


class _LeaveToTorch(Exception):
    """Members and non-members must both raise it, or torch's name counter would drift apart."""


_installed: _Interceptor | None = None


def install(handler: GroupHandler, on_world: Callable[[], None]) -> None:
    """A later handler replaces the first, unless that has joined a job."""
    global _installed
    if _installed:
        _installed.replace_handler(handler)
        return
    private_names.check_interception()
    interceptor = _installed = _Interceptor(handler, on_world)
    divert(c10d._new_group_with_tag, interceptor.new_group)
    divert(c10d.split_group, interceptor.split_group)
    divert(c10d.init_process_group, interceptor.init)
    divert(c10d.destroy_process_group, interceptor.destroy)
    interceptor.follow_default_group()


class _Interceptor:
    def __init__(self, handler: GroupHandler, on_world: Callable[[], None]) -> None:
        self._handler = handler
        self._default: weakref.ref[ProcessGroup] | None = None
        self._on_world = on_world

    def replace_handler(self, handler: GroupHandler) -> None:
        if not self._handler.answers:
            self._handler.end()
            self._handler, self._default = handler, None
            self.follow_default_group()

    def follow_default_group(self) -> None:
        """Tell the handler of a change, also of one that was made by a client or by an abort."""
        current = dist.group.WORLD
        if self._default and (current is None or self._default() is not current):
            self._default = None
            self._handler.end()
        if current is not None and not self._default:
            self._on_world()
            self._handler.begin(_describe_world(current))
            self._default = weakref.ref(current)

    def init(self, call: DivertedCall) -> None:
        self.follow_default_group()
        call.stock()
        self.follow_default_group()

    def destroy(self, call: DivertedCall) -> None:
        group = call.get("group")
        if group is None or group is dist.group.WORLD:
            self._handler.before_destroy(None)
        # A group that was destroyed before is torch's to refuse. A new one may have its name.
        elif isinstance(group, ProcessGroup) and groups.is_registered(group):
            self._handler.before_destroy(handles.shared_group(group))
            self.follow_default_group()
            if self._handler.release(group):
                return
        call.stock()
        self.follow_default_group()

    def new_group(self, call: DivertedCall) -> Any:
        if isinstance(call.get("ranks"), Iterator):  # It can be read only once.
            call.bound.arguments["ranks"] = list(call.get("ranks"))
        # Before 2.14, torch answers None here. It does nothing else, so it can always be asked.
        if call.get("use_local_synchronization") and not _is_member(call.get("ranks")):
            return call.stock()
        return self._create(call, _read_new_group, dist.GroupMember.NON_GROUP_MEMBER)

    def split_group(self, call: DivertedCall) -> Any:
        outsider = dist.GroupMember.NON_GROUP_MEMBER if _splits_as_new_group() else None
        return self._create(call, _read_split_group, outsider)

    def _create(
        self, call: DivertedCall, read: Callable[[DivertedCall], GroupRequest], outsider: object
    ) -> Any:
        if not dist.is_initialized():
            return call.stock()
        self.follow_default_group()
        try:
            request = read(call)
        except (_LeaveToTorch, MeshkeeperError, ValueError, TypeError) as error:
            request, reason = None, str(error)
        if request is None:  # If the arguments are simply wrong, torch raises its usual error.
            group = call.stock()
            if isinstance(group, ProcessGroup):
                self._handler.created_by_torch(reason)
            return group
        if dist.get_rank() in request.identity.ranks.sequence():
            return self._handler.create(request, call.stock)
        return outsider if self._handler.answers else call.stock()


def _is_member(ranks: Any) -> bool:
    return ranks is None or dist.get_rank() in ranks


def _splits_as_new_group() -> bool:
    """From 2.14 on, `split_group` keeps the ranks' order, and answers non-members likewise."""
    return bool(torch.__version__ >= "2.14.0a0.dev0")


def _read_new_group(call: DivertedCall) -> GroupRequest:
    if call.get("pg_tag"):
        raise _LeaveToTorch("torch looks it up by a tag of its own")
    if call.get("device_id") not in (None, c10d._get_default_group().bound_device_id):
        raise _LeaveToTorch("it is bound to a device and the default group is not")
    ranks = call.get("ranks")
    if ranks is None:
        ranks = range(dist.get_world_size())
    elif call.get("sort_ranks", True):
        ranks = sorted(ranks)
    return _request(call, Ranks.of(ranks), call.get("backend"), call.get("backend_options"))


def _read_split_group(call: DivertedCall) -> GroupRequest:
    parent = call.get("parent_pg") or dist.group.WORLD
    if parent not in c10d._world.pg_group_ranks or not call.get("split_ranks"):
        raise _LeaveToTorch("it has no registered parent, or no ranks")
    members = dist.get_process_group_ranks(parent)
    parts = [Ranks.of(part) for part in call.get("split_ranks")]
    if any(part.highest >= len(members) for part in parts):
        raise _LeaveToTorch("a rank is outside its parent")
    places = next((part for part in parts if parent.rank() in part.sequence()), parts[0]).sequence()
    ranks = Ranks.of(members[at] for at in (places if _splits_as_new_group() else sorted(places)))
    backend = call.get("backend") or dist.get_backend(parent)
    return _request(call, ranks, backend, call.get("pg_options") or _options_of(parent))


def _request(
    call: DivertedCall, ranks: Ranks, backend: str | None, options: object | None
) -> GroupRequest:
    if ranks.highest >= dist.get_world_size():
        raise _LeaveToTorch("a rank is outside the world")
    timeout = call.get("timeout")
    if timeout is not None:
        c10d._check_valid_timeout(timeout)
    for name, value in call.bound.arguments.items():  # A newer torch may have added one.
        if name not in _KNOWN_ARGUMENTS and value != call.bound.signature.parameters[name].default:
            raise _LeaveToTorch(f"its argument {name} is newer than Meshkeeper")
    backend = backend or None
    identity = backends.identify(ranks, backend, options, "", backends.default_device())
    if identity.backend == dist.Backend.MPI:
        raise _LeaveToTorch("MPI builds a group on all ranks at once")
    if not all(map(backends.has_nccl, backends.kinds(identity.backend) - _OTHER_BACKENDS)):
        raise _LeaveToTorch("its backend is a plugin, whose operations the guard may not see")
    return GroupRequest(identity, backend, timeout, options, call.get("group_desc"))


def _options_of(group: ProcessGroup) -> Any:
    """Those of the accelerator's backend, if there is one."""
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return getattr(group._get_backend(devices[0]), "options", None) if devices else None


def _describe_world(default: ProcessGroup) -> World:
    return World(
        rank=default.rank(),
        identity=backends.default_identity(),
        timeout=groups.get_timeout(default),
        simulated=dist.get_backend() in ("fake", "threaded"),
    )
