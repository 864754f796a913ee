"""`MeshClient`, through which a worker gets its meshes and groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.dialing import Credentials, Dialer
from meshkeeper_proto.errors import InvalidConfigError, MeshConflictError, MeshkeeperError
from meshkeeper_proto.identity import decode_options
from meshkeeper_proto.mesh import Mesh
from meshkeeper_proto.text import job_of, quoted

from . import process, settings
from .definition import group_ranks, mesh_definition
from .held import HeldMesh
from .membership import Membership, Want
from .sites import call_site
from .torch_adapter import backends
from .world import WorldSettings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _AlsoOnClass(Generic[Arguments, Result]):
    """A method that, called on the class, runs on the process-wide client."""

    def __init__(self, method: Callable[Concatenate[MeshClient, Arguments], Result]) -> None:
        self._method = method

    def __get__(
        self, client: MeshClient | None, cls: type[MeshClient]
    ) -> Callable[Arguments, Result]:
        if client is not None:
            bound: Callable[Arguments, Result] = self._method.__get__(client, cls)
            return bound

        @functools.wraps(self._method.__get__(cls))
        def on_class(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return self._method(cls._process_wide(), *args, **kwargs)

        return on_class


class MeshClient:
    """A worker's handle on the coordinator. Every rank of the world must join the job.

    Args:
        address: `host:port` or `unix:PATH`, or several with commas. Else `MESHKEEPER_ADDRESS`.
        job: The job to join now. Else `MESHKEEPER_JOB`, else that of the first mesh asked for.
        rank: Else that of torch's default group, else from the environment.
        world_size: Likewise.
        device: Else the accelerator, if there is one.
        timeout: For any wait on the coordinator or on other ranks. Else `MESHKEEPER_TIMEOUT`.
        backend: Of the default group, if the client has to make it. Else the device's.
        group_timeout: Of that group's operations, which other groups inherit. Else torch's.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        job: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | torch.device | None = None,
        timeout: float | timedelta | None = None,
        *,
        backend: str | None = None,
        group_timeout: float | timedelta | None = None,
    ) -> None:
        self._addresses = None if address is None else settings.addresses(address)
        self._job = settings.job(job)
        self._rank, self._world_size = rank, world_size
        self._device = None if device is None else backends.parse_device(device)
        self._timeout = settings.timeout(timeout)
        self._backend = backend
        self._group_timeout = (
            None if group_timeout is None else settings.seconds("group_timeout", group_timeout)
        )
        self._process = process.current()
        self._membership: Membership | None = None
        self._device_type = ""
        self._closed = False
        with self._process.turn:
            if self._job:
                self._join(self._job)
            self._process.clients.append(self)

    @_AlsoOnClass
    def get_mesh(
        self,
        name: str,
        mesh_shape: Sequence[int] | None = None,
        mesh_dim_names: Sequence[str] | None = None,
        *,
        mesh: Any = None,
        flatten: Mapping[str, Sequence[str]] | None = None,
        backend: str | None = None,
        lane: str | None = None,
    ) -> DeviceMesh:
        """The mesh `JOB` or `JOB/NAME`, over groups that are shared with all other users.

        With `mesh_shape` (one size may be -1) or `mesh` (the ranks, as a tensor, an array or nested
        lists), it is defined if need be; `backend` and `lane` then apply to every dim. All ranks
        must pass the same definition, or none. A client holds a mesh once, however often it asks.
        """
        arguments = (name, mesh_shape, mesh_dim_names, mesh, flatten, backend, lane)
        spelling = _spelling(*arguments)
        if (entry := self._held_mesh(name)) and spelling in entry.spellings:
            return self._hit(entry)
        definition = mesh_definition(*arguments)
        if entry is None:
            with self._process.turn:
                membership = self._join(self._job or job_of(name), name, definition)
                entry = self._held_mesh(name)
                if entry is None:
                    entry = self._build_mesh(membership, name, definition)
                    entry.spellings.update([spelling] if spelling else [])
                    return entry.mesh
        if definition and definition.fit(dist.get_world_size()) != entry.fitted:
            raise MeshConflictError(
                f"there are two definitions of mesh {name}:\n"
                f"  {call_site()} asks for {definition}\n"
                f"  this process holds {entry.fitted}\n"
                "Give another layout another name."
            )
        entry.spellings.update([spelling] if spelling else [])
        return self._hit(entry)

    def new_group(
        self,
        ranks: Iterable[int] | None = None,
        backend: str | None = None,
        timeout: float | timedelta | None = None,
        pg_options: object = None,
        lane: str | None = None,
        *,
        sort_ranks: bool = True,
        group_desc: str | None = None,
    ) -> Any:
        """The one process group with this identity, as `torch.distributed.new_group` returns it.

        Only members need call it; a non-member gets `GroupMember.NON_GROUP_MEMBER`. A `lane` asks
        for a separate group over the same ranks. Each call is one hold.
        """
        membership = self._joined()
        if membership is None:
            with self._process.turn:
                membership = self._join(self._job)
        claim = membership.session.claim
        members = group_ranks(ranks, claim.world_size, sort_ranks)
        lane = "" if lane is None else lane
        identity = backends.identify(members, backend, pg_options, lane, self._device_type)
        seconds = None if timeout is None else settings.seconds("timeout", timeout)
        if claim.rank not in members.sequence():
            return dist.GroupMember.NON_GROUP_MEMBER
        want = Want(identity, seconds, pg_options, group_desc)
        with membership.lock:
            held = membership.held.groups.get(identity.key)
            if held and membership.usable(held):
                return self._hold(membership, want, "")
        with self._process.turn:
            membership = self._join(self._job)
            with membership.lock:
                return self._hold(membership, want, call_site())

    def release(self, group: ProcessGroup | DeviceMesh) -> None:
        """Drop one hold on a group or a mesh. The last destroys it; every member must release."""
        if group is None or isinstance(group, int):  # What a non-member was given.
            return
        with self._process.turn:
            if membership := self._joined():
                with membership.lock:
                    if membership.held.release(self, group):
                        return
        raise MeshkeeperError(
            f"this client doesn't hold {quoted(group)}. Release what get_mesh or new_group "
            "returned, once; after recover() or destroy_process_group(), nothing is held."
        )

    def recover(self) -> None:
        """After a peer died, wait for its replacement and form a new generation with it.

        This drops every hold in the process, and builds only the default group. Run the set-up
        again, as the replacement does: groups that could be kept are returned as they were.
        """
        with self._process.turn:
            self._check_open()
            membership = self._process.membership
            if membership is None or membership.stale:
                raise MeshkeeperError("recover() is for a process that has joined its job")
            membership.recover(self._timeout)

    def close(self) -> None:
        """Drop this client's holds. The last client to close leaves the job."""
        shared = self._process
        if shared is not process.current():  # A forked child leaves its parent's job alone.
            return
        with shared.turn:
            if self._closed:
                return
            self._closed, self._membership = True, None
            shared.clients.remove(self)
            if not shared.clients:
                shared.leave()
            elif membership := shared.membership:
                with membership.lock:
                    membership.held.release_all(self)

    def __enter__(self) -> MeshClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def _process_wide(cls) -> MeshClient:
        shared = process.current()
        if oldest := shared.clients[:1]:
            return oldest[0]
        with shared.turn:
            return shared.clients[0] if shared.clients else cls()

    def _check_open(self) -> None:
        if self._process is not process.current():
            raise MeshkeeperError(
                "this client belongs to the process that this one was forked from"
            )
        if self._closed:
            raise MeshkeeperError("this client is closed")

    def _joined(self) -> Membership | None:
        """The process's membership, if this client can use it as it is."""
        self._check_open()
        membership = self._membership
        if membership is None or membership is not self._process.membership:
            return None
        return None if membership.default_group is None or membership.stale else membership

    def _join(self, job: str | None, mesh: str = "", definition: Mesh | None = None) -> Membership:
        """Join, unless the process has. The caller has the turn."""
        if joined := self._joined():
            return joined
        shared = self._process
        if shared.membership and shared.membership.stale:
            shared.leave()
        known = (
            settings.Place(dist.get_rank(), dist.get_world_size())
            if dist.is_initialized()
            else None
        )
        if shared.membership:
            self._check_same(shared.membership)
        place = settings.place(self._rank, self._world_size, known)
        device = self._device or torch.device(backends.default_device())
        if definition:
            definition.fit(place.world_size)
        backends.select_device(device, settings.local_rank(), place.rank)
        if shared.membership is None:
            membership = self._new_membership(job, place, device.type, own_world=known is None)
            try:
                membership.join(self._timeout, "" if definition else mesh)
            except BaseException:
                membership.leave()
                raise
            shared.membership = membership
        self._membership, self._device_type = shared.membership, device.type
        self._job = shared.membership.session.claim.job
        return shared.membership

    def _new_membership(
        self, job: str | None, place: settings.Place, device: str, own_world: bool
    ) -> Membership:
        if job is None:
            raise InvalidConfigError(
                "the client has no job: pass job=, set MESHKEEPER_JOB, or get a mesh first"
            )
        addresses = self._addresses or settings.addresses(None)
        world = None
        if own_world:
            backend = backends.resolve(self._backend, device)
            keep_nccl = settings.switch("MESHKEEPER_KEEP_NCCL")
            world = WorldSettings(backend, self._group_timeout, keep_nccl)
        return Membership(job, place, Dialer(addresses, Credentials.from_environment()), world)

    def _check_same(self, membership: Membership) -> None:
        job, addresses = membership.session.claim.job, membership.connection.dialer.addresses
        if membership.default_group is None:
            raise MeshkeeperError(f"the recovery of {job} hasn't finished: call recover() again")
        if self._job not in (None, job) or self._addresses not in (None, addresses):
            raise InvalidConfigError(
                f"this process belongs to {job} at {','.join(addresses)}; one job at a time. "
                "Close its other clients first."
            )

    def _held_mesh(self, name: str) -> HeldMesh | None:
        membership = self._joined()
        if membership is None or not isinstance(name, str):
            return None
        entry = membership.held.meshes.get((name, self._device_type))
        return entry if entry and all(map(membership.usable, entry.groups)) else None

    def _hit(self, entry: HeldMesh) -> DeviceMesh:
        assert self._membership
        with self._membership.lock:
            entry.holders.add(self)
            self._membership.session.hits += len(entry.groups)
        return entry.mesh

    def _build_mesh(self, membership: Membership, name: str, definition: Mesh | None) -> HeldMesh:
        site, device = call_site(), self._device_type
        if definition:  # Nothing is stored that this process can't use.
            self._wants(membership, definition.fit(dist.get_world_size()))
        fitted = membership.define(name, definition, site, self._timeout)
        wants = self._wants(membership, fitted)
        with membership.lock:
            membership.acquire(wants, name, site, self._timeout)
            entry = membership.held.add_mesh(device, fitted, [want.identity for want in wants])
            entry.holders.add(self)
        return entry

    def _wants(self, membership: Membership, fitted: Mesh) -> list[Want]:
        wants = []
        for i, (dim, ranks) in enumerate(fitted.groups_of(membership.session.claim.rank)):
            options = decode_options(dim.options) or None
            identity = backends.identify(
                ranks, dim.backend or None, options, dim.lane, self._device_type
            )
            wants.append(Want(identity, dim.timeout, options, f"mesh_{dim.name or f'dim_{i}'}"))
        membership.held.check_distinct(self._device_type, fitted, [want.identity for want in wants])
        return wants

    def _hold(self, membership: Membership, want: Want, site: str) -> ProcessGroup:
        membership.acquire([want], "", site, self._timeout)
        held = membership.held.groups[want.identity.key]
        held.holds[self] += 1
        return held.group


def _spelling(name: object, shape: object, names: object, *others: object) -> object:
    """The usual arguments of `get_mesh` as a key, which spares a hit from parsing them. Or None."""
    if any(other is not None for other in others):
        return None
    key = (name, *(tuple(part) if type(part) is list else part for part in (shape, names)))
    try:
        hash(key)
    except TypeError:
        return None
    # A tensor hashes by identity, and can change.
    return key if all(part is None or type(part) is tuple for part in key[1:]) else None
