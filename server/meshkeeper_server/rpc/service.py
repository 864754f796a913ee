"""The gRPC service: hands each call to the current term, and errors back as statuses."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from meshkeeper_proto import errors
from meshkeeper_proto.limits import MAX_ARCHIVE_BYTES, MAX_MESHES_PER_APPLY
from meshkeeper_proto.model.mesh import Mesh, Template
from meshkeeper_proto.model.text import (
    check_host_name,
    check_job_name,
    check_mesh_name,
    check_template_name,
    job_of,
)
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import goodput_pb2, nodes_pb2
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.durable import CLUSTER, TEMPLATES
from ..core.garbage import drop_frames
from ..core.nodes.summaries import status_with_nodes
from ..core.state import Job
from ..core.status import timeline
from ..leader import backup, records
from ..leader.isolation import Calls
from ..leader.streams import WorkStream
from ..leader.term import Term
from ..security.rights import Rights
from ..security.tokens import Tokens
from ..store.base import Store
from . import attending, diagnoses, views
from .refusals import Context, abort, quiet_if_peer_goes

log = logging.getLogger(__name__)

Item = TypeVar("Item", bound=Message)

_PAGE_BYTES = 32 << 10
"""Other calls wait while a page of a list is made."""
_ARCHIVE_PIECE_BYTES = 256 << 10
_FAULTS_DESCRIBED = 20


class Service:
    def __init__(self, store: Store, tokens: Tokens) -> None:
        self.term: Term | None = None
        self.calls = Calls()
        self.archive_bytes = 0
        """The total size of the archives that are being imported."""
        self._store = store
        self._tokens = tokens

    async def Work(self, _: AsyncIterator[bytes], context: Context) -> None:
        async with self._call(context) as (term, caller):
            # A sidecar waits for the headers before it writes.
            await context.send_initial_metadata(())
            caller = self._caller(context)  # The token may have changed meanwhile.
        # The rest runs outside `_call`, whose frames would take 1 KiB for each open stream.
        stream = WorkStream(caller.scope, context.write)
        self._tokens.watch(stream, caller)
        term.open(stream)
        self.calls.begun += 1
        reader = asyncio.create_task(_read(term, stream, context))
        try:
            error = await stream.ended
        finally:
            self.calls.ended += 1
            reader.cancel()
            self._tokens.unwatch(stream)
            term.close(stream)
        if error:
            await abort(context, error, self._store.leader())

    async def Attend(self, state: nodes_pb2.NodeState, context: Context) -> nodes_pb2.Orders:
        async with self._call(context) as (term, caller):
            caller.require(check_job_name(state.job))
            return await attending.attend(term, state, caller)

    async def Apply(self, data: bytes, context: Context) -> pb.ApplyResponse:
        async with self._call(context) as (term, caller):
            request = _parse(pb.ApplyRequest, data)
            if (count := len(request.meshes) + len(request.templates)) > MAX_MESHES_PER_APPLY:
                raise errors.InvalidMeshError(
                    f"{count} meshes at once; the limit is {MAX_MESHES_PER_APPLY}"
                )
            if request.templates:
                caller.require_operator("changing a template")
            for mesh in request.meshes:
                caller.require(check_mesh_name(mesh.name))
            meshes = await asyncio.to_thread(_read_meshes, request)
            response = pb.ApplyResponse()
            for stored, changed in term.core.apply(meshes, term.now(), caller.quota):
                if isinstance(stored.mesh, Template):
                    response.templates.add(
                        name=stored.mesh.name, version=stored.version, changed=changed
                    )
                    continue
                name, job = stored.mesh.name, term.core.view(stored.mesh.job, term.now())
                pin = job.record.pins.get(name) if job.generation else None
                pinned = pin.version if pin and pin.version != stored.version else 0
                response.meshes.add(
                    name=name, version=stored.version, changed=changed, pinned_version=pinned
                )
            await term.settled({TEMPLATES, *(mesh.job for mesh in meshes)})
            return response

    async def ListJobs(self, request: pb.ListRequest, context: Context) -> None:
        await self._list(request, context, views.summaries, lambda p: pb.JobPage(jobs=p))

    async def ListMeshes(self, request: pb.ListRequest, context: Context) -> None:
        meshes = views.pins if request.pinned else views.meshes
        await self._list(request, context, meshes, lambda p: pb.MeshPage(meshes=p))

    async def ListGroups(self, request: pb.ListRequest, context: Context) -> None:
        await self._list(request, context, views.groups, lambda p: pb.GroupPage(groups=p))

    async def ListWorkers(self, request: pb.ListRequest, context: Context) -> None:
        await self._list(request, context, views.workers, lambda p: pb.WorkerPage(workers=p))

    async def ListLinks(self, request: pb.ListRequest, context: Context) -> None:
        async with self._call(context) as (term, caller):
            linked = term.core.with_links(_jobs_to_list(request, term, caller))
            links = map(views.link, term.core.links_of(linked, term.now(), caller.scope))
            async for page in self._pages(context, term, caller, links, request.job):
                await context.write(pb.LinkPage(links=page))

    async def ListTemplates(self, request: pb.ListRequest, context: Context) -> None:
        async with self._call(context) as (term, caller):
            templates, only = term.core.templates, request.template
            names = [check_template_name(only)] if only else templates.names(caller.templates)
            listed = [templates.get(name, caller.templates) for name in sorted(names)]
            items = map(codec.write_mesh_version, listed)
            async for page in self._pages(context, term, caller, items, TEMPLATES):
                await context.write(pb.TemplatePage(templates=page))

    async def GetMesh(self, request: pb.NameRequest, context: Context) -> pb.MeshVersion:
        async with self._call(context) as (term, caller):
            stored = term.core.mesh(caller.require(check_mesh_name(request.name)), caller.scope)
            await term.settled({stored.mesh.job})
            return codec.write_mesh_version(stored)

    async def DescribeJob(self, request: pb.NameRequest, context: Context) -> pb.JobDescription:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.name))
            links = term.core.links_of([name], term.now(), caller.scope)
            status = status_with_nodes(
                term.core.view(name, term.now(), caller.scope), with_waits=True
            )
            await term.settled({name})
            return await asyncio.to_thread(views.description, status, links)

    async def Diagnose(self, request: pb.NameRequest, context: Context) -> pb.Diagnosis:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.name))
            diagnosis = await diagnoses.diagnose(term, name, caller.scope)
            await term.settled({name})
            return diagnosis

    async def GetTimeline(self, request: pb.NameRequest, context: Context) -> pb.Timeline:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.name))
            entries = timeline.entries(term.core.view(name, term.now(), caller.scope).record)
            await term.settled({name})
            return pb.Timeline(entries=map(records.write_entry, entries))

    async def GetGoodput(self, request: pb.NameRequest, context: Context) -> goodput_pb2.Goodput:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.name))
            report = term.core.goodput(name, term.now(), caller.scope)
            await term.settled({name})
            return report

    async def ListHosts(self, request: pb.ListRequest, context: Context) -> None:
        async with self._call(context) as (term, caller):
            scope = {*_jobs_to_list(request, term, caller)} if request.job else caller.scope
            hosts = term.core.view_hosts(term.now(), scope).all()
            async for page in self._pages(context, term, caller, hosts, request.job):
                await context.write(goodput_pb2.HostPage(hosts=page))

    async def DescribeHost(
        self, request: pb.NameRequest, context: Context
    ) -> goodput_pb2.HostSummary:
        async with self._call(context) as (term, caller):
            hosts = term.core.view_hosts(term.now(), caller.scope)
            host = hosts.describe(check_host_name(request.name), _FAULTS_DESCRIBED)
            await term.settled(caller.scope)
            return host

    async def Cordon(
        self, request: goodput_pb2.CordonRequest, context: Context
    ) -> goodput_pb2.HostSummary:
        async with self._call(context) as (term, caller):
            caller.require_operator("cordon" if request.cordoned else "uncordon")
            term.core.cordon(check_host_name(request.host), request.cordoned, term.now())
            host = term.core.view_hosts(term.now()).summary(request.host, most_faults=1)
            await term.settled({CLUSTER})
            return host

    async def DeleteMesh(self, request: pb.NameRequest, context: Context) -> pb.DeleteResponse:
        async with self._call(context) as (term, caller):
            name = caller.require(check_mesh_name(request.name))
            term.core.delete_mesh(name, term.now(), caller.scope)
            await term.settled({job_of(request.name)})
            return pb.DeleteResponse()

    async def DeleteTemplate(self, request: pb.NameRequest, context: Context) -> pb.DeleteResponse:
        async with self._call(context) as (term, caller):
            caller.require_operator("deleting a template")
            term.core.templates.delete(check_template_name(request.name))
            await term.settled({TEMPLATES})
            return pb.DeleteResponse()

    async def DeleteJob(self, request: pb.NameRequest, context: Context) -> pb.DeleteResponse:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.name))
            term.core.delete_job(name, term.now(), caller.scope)
            await term.settled({request.name})
            return pb.DeleteResponse()

    async def Evict(self, request: pb.EvictRequest, context: Context) -> pb.WorkerSummary:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.job))
            seat = term.core.evict(name, request.rank, request.generation, term.now(), caller.scope)
            evicted = views.worker_summary(seat)
            await term.settled({name})
            return evicted

    async def Drain(self, request: nodes_pb2.DrainRequest, context: Context) -> nodes_pb2.NodePage:
        async with self._call(context) as (term, caller):
            name = caller.require(check_job_name(request.job))
            staying = term.core.drain(name, request.host, term.now(), caller.scope)
            await term.settled({name})
            return nodes_pb2.NodePage(nodes=staying)

    async def Export(self, request: pb.ExportRequest, context: Context) -> None:
        async with self._call(context) as (term, caller):
            caller.require_operator("export")
            data = await backup.export_jobs(term, self._store)
            for start in range(0, len(data), _ARCHIVE_PIECE_BYTES):
                self._caller(context).require_operator("export")
                await context.write(
                    pb.ArchivePiece(data=data[start : start + _ARCHIVE_PIECE_BYTES])
                )

    async def Import(self, messages: AsyncIterator[bytes], context: Context) -> pb.ImportResponse:
        async with self._call(context) as (term, caller):
            caller.require_operator("import")
            pieces: list[bytes] = []
            size = 0
            async for message in messages:
                self._caller(context).require_operator("import")
                pieces.append(_parse(pb.ArchivePiece, message).data)
                if (size := size + len(pieces[-1])) > MAX_ARCHIVE_BYTES:
                    raise errors.InvalidConfigError(
                        f"an archive is limited to {MAX_ARCHIVE_BYTES >> 20} MiB"
                    )
            data = await asyncio.to_thread(b"".join, pieces)
            self._caller(context).require_operator("import")
            self.archive_bytes += size
            try:
                jobs, templates = await backup.import_archive(term, data)
            finally:
                self.archive_bytes -= size
            return pb.ImportResponse(jobs=jobs, templates=templates)

    async def _list(
        self,
        request: pb.ListRequest,
        context: Context,
        items: Callable[[Job], Iterable[Item]],
        page_of: Callable[[list[Item]], Message],
    ) -> None:
        async with self._call(context) as (term, caller):
            # Jobs are read as the pages are made, so one may be deleted before it is reached.
            names = filter(term.core.knows, _jobs_to_list(request, term, caller))
            listed = (item for name in names for item in items(term.core.view(name, term.now())))
            async for page in self._pages(context, term, caller, listed, request.job):
                await context.write(page_of(page))

    async def _pages(
        self, context: Context, term: Term, caller: Rights, items: Iterable[Item], job: str
    ) -> AsyncIterator[list[Item]]:
        """Yields each page once it is durable. An empty `job` stands for all of the caller's."""
        for page in _cut_into_pages(items):
            await term.settled({job} if job else caller.scope)
            if self._caller(context) != caller:
                raise errors.CoordinatorUnavailableError("the token has changed")
            if page:
                yield page

    def _caller(self, context: Context) -> Rights:
        """A stream asks again for each message, because its token may have been revoked."""
        return self._tokens.caller(context.invocation_metadata())

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[tuple[Term, Rights]]:
        """Authenticate a call, check that this coordinator leads, and turn errors into statuses."""
        self.calls.begun += 1
        try:
            caller = self._caller(context)
            if self.term is None:
                self._store.note_redirect()
                problem = self._store.problem() or "this coordinator doesn't lead"
                raise errors.CoordinatorUnavailableError(problem)
            with quiet_if_peer_goes():
                yield self.term, caller
        except errors.MeshkeeperError as error:
            await abort(context, error, self._store.leader())
        finally:
            self.calls.ended += 1


def handlers(service: Service) -> grpc.GenericRpcHandler:
    """Like the generated handlers, except that the methods for long messages are given bytes."""
    described = pb.DESCRIPTOR.services_by_name["Coordinator"]
    by_name = {}
    for method in described.methods:
        ends = (
            "stream" if is_stream else "unary"
            for is_stream in (method.client_streaming, method.server_streaming)
        )
        kind = GetMessageClass(method.input_type)
        parse = None if method.name in ("Work", "Apply", "Import") else kind.FromString
        by_name[method.name] = getattr(grpc, "{}_{}_rpc_method_handler".format(*ends))(
            getattr(service, method.name), parse, lambda message: message.SerializeToString()
        )
    return grpc.method_handlers_generic_handler(described.full_name, by_name)


def _parse(kind: type[Item], data: bytes) -> Item:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise errors.InvalidMeshError(f"a message is not an {kind.__name__}") from None


def _read_meshes(request: pb.ApplyRequest) -> list[Mesh]:
    everything = chain(request.meshes, request.templates)
    codec.check_total_ranks(codec.count_listed(mesh.ranks) for mesh in everything)
    templates = map(Template.of, map(codec.read_mesh, request.templates))
    return [*map(codec.read_mesh, request.meshes), *templates]


async def _read(term: Term, stream: WorkStream, context: Context) -> None:
    try:
        while isinstance(batch := await context.read(), bytes):
            await term.intake.receive(stream, batch)
            del batch  # Otherwise each idle stream would keep its last batch in memory.
    except DecodeError as error:
        drop_frames(error)
        stream.end(errors.InvalidMeshError("a message is not a WorkerBatch"))
    except (grpc.RpcError, grpc.aio.BaseError):
        pass  # The peer has gone.
    except Exception:
        log.exception("a worker's message could not be handled")
        stream.end(errors.CoordinatorUnavailableError("an internal error; see the server's log"))
    stream.end()


def _jobs_to_list(request: pb.ListRequest, term: Term, caller: Rights) -> Sequence[str]:
    if not request.job:
        return sorted(filter(caller.may_use, {*term.core.records, *term.core.active}))
    name = caller.require(check_job_name(request.job))
    return [term.core.view(name, term.now(), caller.scope).name]


def _cut_into_pages(items: Iterable[Item]) -> Iterator[list[Item]]:
    """The last page may be empty."""
    page: list[Item] = []
    size = 0
    for item in items:
        page.append(item)
        if (size := size + item.ByteSize()) >= _PAGE_BYTES:
            yield page
            page, size = [], 0
    yield page
