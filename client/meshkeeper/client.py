"""`MeshClient`, through which a worker gets its meshes and groups."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from meshkeeper_proto.errors import (
    InvalidConfigError,
    InvalidMeshError,
    MeshConflictError,
    MeshkeeperError,
)
from meshkeeper_proto.model.identity import decode_options
from meshkeeper_proto.model.link import LinkDefinition
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.text import (
    check_label,
    check_mesh_name,
    check_template_name,
    job_of,
    quoted,
)

from ._arguments import settings
from ._arguments.call_sites import call_site
from ._arguments.definitions import group_ranks, mesh_definition
from ._arguments.links import link_sides
from ._arguments.loop_arguments import LoopArguments
from ._health.recovery import freeing
from ._links.table import is_link, table_of
from ._runtime import process
from ._runtime.builder import Want
from ._runtime.membership import Caller, Membership
from ._torch import backends, link_groups, meshes

if TYPE_CHECKING:
    from ._elastic.attempt import Attempt
    from ._elastic.loop import Loop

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
            this_process = process.current()
            if oldest := list(this_process.clients.values())[:1]:
                return self._method(oldest[0], *args, **kwargs)
            with this_process.making_client:
                if oldest := list(this_process.clients.values())[:1]:
                    return self._method(oldest[0], *args, **kwargs)
                made = cls()
                try:
                    return self._method(made, *args, **kwargs)
                finally:
                    # Nobody could close it, and it would keep a later client's job open.
                    if this_process.membership is None:
                        made.close()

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
        spare: Have no rank until `attempts()` is given a lost one. Else `MESHKEEPER_SPARE`.
        join: With False, the first request joins the job. If that is `attempts()`, its
            `shrink_after` also lets the job start without ranks that never come.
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
        spare: bool | None = None,
        join: bool = True,
    ) -> None:
        self._arguments = settings.Arguments(
            None if address is None else settings.addresses(address),
            settings.job(job),
            settings.integer("rank", rank),
            settings.integer("world_size", world_size),
            None if device is None else str(backends.parse_device(device)),
            None if backend is None else check_label("the backend", backend),
            None if group_timeout is None else settings.seconds("group_timeout", group_timeout),
            settings.spare(spare),
        )
        self._caller = Caller(settings.timeout(timeout))
        self._process = process.current()
        self._membership: Membership | None = None
        """The last that this client used."""
        self._device_type = ""
        self._loop: Loop | None = None
        with self._process.request():
            if self._arguments.job and join:
                self._join_or_stand_by()
            self._process.clients[self._caller] = self

    @_AlsoOnClass
    def get_mesh(
        self,
        name: str | None = None,
        mesh_shape: Sequence[int] | None = None,
        mesh_dim_names: Sequence[str] | None = None,
        *,
        mesh: Any = None,
        flatten: Mapping[str, Sequence[str]] | None = None,
        backend: str | None = None,
        lane: str | None = None,
        template: str | None = None,
    ) -> DeviceMesh:
        """The mesh `JOB` or `JOB/NAME`, over groups that are shared with all other users.

        With `mesh_shape` (one size may be -1) or `mesh` (the ranks, as a tensor, an array or nested
        lists), it is defined if need be; `backend` and `lane` then apply to every dim. All ranks
        must pass the same definition, or none. A client holds a mesh once, however often it asks.

        With `template` instead, the job takes a copy of that template unless it has one already,
        and keeps it through restarts. `name` may then be left out, for the job's default mesh.
        """
        if template is not None:
            if any(
                a is not None for a in (mesh_shape, mesh_dim_names, mesh, flatten, backend, lane)
            ):
                raise InvalidMeshError(
                    "a template defines the whole mesh: pass only a name with it"
                )
            return self._mesh_from_template(name, check_template_name(template))
        if name is None:
            raise InvalidMeshError("get_mesh needs the mesh's name, or a template")
        definition = mesh_definition(name, mesh_shape, mesh_dim_names, mesh, flatten, backend, lane)
        self._check_shrinkable(definition)
        try:
            if (held := self._hit_mesh(name, definition)) is not None:
                return held
        finally:
            self._process.run_deferred()
        with self._process.request():
            membership = self._join(name, definition)
            held = self._hit_mesh(name, definition)
            return self._build_mesh(membership, name, definition) if held is None else held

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
        seconds = None if timeout is None else settings.seconds("timeout", timeout)
        if group_desc is not None and not isinstance(group_desc, str):
            raise InvalidConfigError(f"group_desc must be a string, not {quoted(group_desc)}")
        membership = self._joined()
        if membership is None:
            with self._process.request():
                membership = self._join()
        claim = membership.session.claim
        members = group_ranks(ranks, claim.world_size, sort_ranks)
        lane = "" if lane is None else lane
        identity = backends.identify(members, backend, pg_options, lane, self._device_type)
        if claim.rank not in members.sequence():
            return dist.GroupMember.NON_GROUP_MEMBER
        want = Want(identity, seconds, pg_options, group_desc)
        try:
            with membership.driver.lock:
                held = membership.registry.groups.get(identity.key)
                if held and self._joined() is membership and membership.usable(held):
                    membership.session.hits += 1
                    return membership.registry.hold(
                        self._caller, identity, membership.timeout_of(want)
                    )
        finally:
            self._process.run_deferred()
        with self._process.request():
            membership = self._join()
            membership.acquire(self._caller, [want], "", call_site())
            with membership.driver.lock:
                return membership.registry.hold(self._caller, identity, membership.timeout_of(want))

    def link(
        self,
        name: str,
        members: Mapping[str, Iterable[int] | None],
        backend: str | None = None,
        timeout: float | timedelta | None = None,
    ) -> Any:
        """A process group over ranks of several jobs, such as `{"trainer": [0], "engine": None}`.

        Every member passes the same mapping, in which None is all of a job's ranks. The group's
        ranks follow its order: address them by `group_src` and `group_dst`. A non-member gets
        `GroupMember.NON_GROUP_MEMBER`. `timeout` bounds this wait and the group's operations.

        While all is well, this returns the held group. Once a member is lost, operations raise
        `RuntimeError`, and this waits for a new group. A client holds a link once.
        """
        seconds = None if timeout is None else settings.seconds("timeout", timeout)
        sides = link_sides(name, members)
        self._check_open()
        membership = self._membership
        # Not `_joined`, which would wait for a recovery that another thread is in.
        is_joined = membership and membership is self._process.membership and not membership.stale
        if not (membership and is_joined) or self._process.interrupts_a_call:
            with self._process.request():
                membership = self._join()
        if membership.session.claim.spare:
            raise process.spare_has_no_rank(membership.session.claim.job)
        if backend is None:
            backend = link_groups.default_backend(self._device_type)
        definition = LinkDefinition(name, sides, backends.resolve(backend, self._device_type))
        try:
            group = table_of(membership).get(self._caller, definition, seconds)
        finally:
            self._process.run_deferred_unless_busy()
        return dist.GroupMember.NON_GROUP_MEMBER if group is None else group

    def release(self, group: ProcessGroup | DeviceMesh) -> None:
        """Drop this client's newest hold. The last destroys the group; all members must release."""
        self._check_open()
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            return
        if self._process.interrupts_a_call:
            self._process.defer(lambda: self._caller.closed or self._release(group))
            return
        if is_link(group):  # Without the request lock, which another thread may hold for long.
            self._release(group)
            return
        with self._process.request():
            if self._release(group):
                return
        raise MeshkeeperError(
            f"this client doesn't hold {quoted(group)}. Release what get_mesh or new_group "
            "returned, once; after recover() or destroy_process_group(), nothing is held."
        )

    def attempts(
        self,
        shrink_after: float | timedelta | None = None,
        min_world_size: int = 1,
        max_failures: int | None = None,
    ) -> Iterator[Attempt]:
        """The attempts of an elastic job: `for attempt in client.attempts(): with attempt: ...`.

        After a peer's failure the job recovers, and the next attempt follows. The loop ends when
        all ranks have finished one. A spare waits in it until it is given a rank.

        Args:
            shrink_after: How long to wait for a replacement or a spare before the job drops
                slices of its default mesh's -1 dim. With None, it never shrinks.
            min_world_size: It never shrinks below this.
            max_failures: The failure after this many is raised. With None, the limit is ten in a
                row with no commit between them.
        """
        arguments = LoopArguments.of(shrink_after, min_world_size, max_failures)
        self._check_open()
        from ._elastic.loop import Loop  # It imports DTensor, which takes a second.
        from .checkpoint import MeshkeeperFileSystem

        # The agents' list of checkpoints outlives a lost node only through a restart of all ranks.
        MeshkeeperFileSystem().step_aside()

        with self._process.request():
            membership = self._membership
            if membership is None or membership is not self._process.membership or membership.stale:
                membership = self._join_or_stand_by(in_loop=True)
            if self._loop is None or self._loop.membership is not membership:
                self._loop = Loop(membership, self._caller, self._device_type, self.new_group)
            return self._loop.run(arguments)

    def recover(self) -> None:
        """After a peer died, wait for its replacement and form a new generation with it.

        This drops every hold in the process, and builds only the default group. Run the set-up
        again, as the replacement does: groups that could be kept are returned as they were.
        """
        self._check_open()  # Before the lock, which a forked child may never get.
        with self._process.request():
            self._check_open()
            membership = self._process.membership
            if membership is None or membership.stale:
                raise MeshkeeperError("recover() is for a process that has joined its job")
            membership.recover(self._caller)

    def check(self, all_ranks: bool = False) -> None:
        """Raise a `RuntimeError` if an operation of this process has failed or was aborted.

        Call it before saving a checkpoint: an aborted NCCL operation leaves rubbish, and no error.
        It waits for the current CUDA stream, and sends nothing. With `all_ranks`, every rank must
        call it, and it adds a barrier that also rules out rubbish that another rank has passed on.
        """
        self._check_open()
        freeing.check()
        if all_ranks:
            dist.barrier()  # A rank that raised above never comes.
            freeing.check()

    def close(self) -> None:
        """Drop this client's holds, and end its requests. The last client leaves the job."""
        if self._process is process.current():  # A forked child leaves its parent's job alone.
            self._process.close(self._caller)
            self._membership = self._loop = None

    def __enter__(self) -> MeshClient:
        return self

    def __exit__(self, *exception: object) -> None:
        membership = self._process.membership
        if membership and self._process is process.current():
            membership.watching.report(sys.exc_info()[1] if any(exception) else None)
        incomplete = self._loop.incomplete if self._loop and not any(exception) else None
        self.close()
        if incomplete:
            raise incomplete

    def _check_shrinkable(self, definition: Mesh | None) -> None:
        if definition and self._loop:
            self._loop.check_mesh(definition)

    def _check_open(self) -> None:
        if self._process is not process.current():
            raise MeshkeeperError(process.FORKED)
        if self._caller.closed:
            raise MeshkeeperError("this client is closed")

    def _release(self, group: ProcessGroup | DeviceMesh) -> bool:
        if isinstance(group, ProcessGroup) and is_link(group):
            if self._membership and self._membership.links:
                self._membership.links.release(self._caller, group)
            return True
        membership = self._joined()
        if membership is None:
            return False
        with membership.releasing() as registry:
            return registry.release(self._caller, group)

    def _joined(self) -> Membership | None:
        """The process's membership, if this client can use it as it is."""
        self._check_open()
        membership = self._membership
        if membership is None or membership is not self._process.membership:
            return None
        return None if membership.default_group is None or membership.stale else membership

    def _join(self, mesh: str = "", definition: Mesh | None = None, job: str = "") -> Membership:
        """Join, unless the process has. Call it within a request."""
        membership = self._join_or_stand_by(mesh, definition, job)
        if membership.session.claim.spare:
            raise process.spare_has_no_rank(membership.session.claim.job)
        return membership

    def _join_or_stand_by(
        self, mesh: str = "", definition: Mesh | None = None, job: str = "", in_loop: bool = False
    ) -> Membership:
        if joined := self._joined():
            return joined
        last = self._membership.session.claim.job if self._membership else None
        wanted = self._arguments.job or job or job_of(mesh) or last
        membership, self._device_type = self._process.join(
            self._caller, self._arguments, wanted, mesh, definition, in_loop
        )
        self._membership = membership
        return membership

    def _mesh_from_template(self, name: str | None, template: str) -> DeviceMesh:
        wanted_job = "" if name is None else job_of(check_mesh_name(name))
        if membership := self._joined():
            name = name or membership.session.claim.job
            if membership.templates.get(name) == template:
                return self.get_mesh(name)
        with self._process.request():
            membership = self._join(job=wanted_job)
            job = membership.session.claim.job
            name = name or job
            if job_of(name) != job:
                raise InvalidMeshError(
                    f"this process is in {job}, so it can't have a mesh {name}. Name it "
                    f"{job}/{name.rpartition('/')[2]}, or leave the name out for the default mesh."
                )
            # The coordinator is asked even for a held mesh, which may be of another template.
            membership.look_up(self._caller, name, call_site(), template)
            held = self._hit_mesh(name, None)
            return self._build_mesh(membership, name, None, True) if held is None else held

    def _hit_mesh(self, name: str, definition: Mesh | None) -> DeviceMesh | None:
        membership = self._joined()
        if membership is None:
            return None
        with membership.driver.lock:
            entry = membership.registry.meshes.get((name, self._device_type))
            if entry is None or not all(map(membership.usable, entry.groups)):
                return None
            if definition and definition is not entry.asked_as:
                if definition.fit(membership.session.claim.world_size) != entry.fitted:
                    raise MeshConflictError(
                        f"there are two definitions of mesh {name}:\n"
                        f"  {call_site()} asks for {definition}\n"
                        f"  this process holds {entry.fitted}\n"
                        "Give another layout another name."
                    )
                entry.asked_as = definition
            self._check_open()  # Under the lock, or a hold could outlive close().
            entry.holders.add(self._caller)
            membership.session.hits += len(entry.groups)
            return entry.mesh

    def _build_mesh(
        self, membership: Membership, name: str, definition: Mesh | None, looked_up: bool = False
    ) -> DeviceMesh:
        site, pinned = call_site(), membership.pins.get(name)
        fitted = definition.fit(membership.session.claim.world_size) if definition else pinned
        is_known = fitted is not None and not looked_up
        fitted = fitted or membership.look_up(self._caller, name, site)
        self._check_shrinkable(definition or membership.definitions.get(name))
        # Checked before the coordinator hears of it: nothing is stored that can't be used here.
        wants = self._wants(membership, fitted)
        is_new = not all(membership.session.holds(want.identity.key) for want in wants)
        outline = functools.cache(functools.partial(meshes.outline, self._device_type, fitted))
        with membership.driver.while_waiting(outline):
            if is_known and (fitted != pinned or is_new):
                membership.define_and_acquire(self._caller, fitted, definition, wants, site)
            else:
                membership.acquire(self._caller, wants, name, site)
        mesh = outline()
        with membership.driver.lock:
            dims = [(want.identity, membership.timeout_of(want)) for want in wants]
            entry = membership.registry.add_mesh(mesh, fitted, dims)
            entry.holders.add(self._caller)
        return entry.mesh

    def _wants(self, membership: Membership, fitted: Mesh) -> list[Want]:
        wants = []
        for i, (dim, ranks) in enumerate(fitted.groups_of(membership.session.claim.rank)):
            options = decode_options(dim.options) or None
            identity = backends.identify(
                ranks, dim.backend or None, options, dim.lane, self._device_type
            )
            wants.append(Want(identity, dim.timeout, options, f"mesh_{dim.name or f'dim_{i}'}"))
        membership.registry.check_distinct(
            self._device_type, fitted, [want.identity for want in wants]
        )
        return wants
