"""The gRPC service: hands each call to the current term, and errors back as statuses."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from meshkeeper_proto import codec, errors
from meshkeeper_proto.dialing import ERROR_METADATA, LEADER_METADATA
from meshkeeper_proto.limits import MAX_MESHES_PER_APPLY
from meshkeeper_proto.text import check_job_name, check_mesh_name, job_of
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from . import views
from .core.state import Job
from .store.base import Store
from .stream import Stream
from .term import Term

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Scope = Container[str] | None
Item = TypeVar("Item", bound=Message)

_PAGE_BYTES = 256 << 10
_CODES = {
    errors.InvalidMeshError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.MeshNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AccessDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.CoordinatorUnavailableError: grpc.StatusCode.UNAVAILABLE,
}


class Service:
    def __init__(self, store: Store) -> None:
        self.term: Term | None = None
        self._store = store

    async def Work(self, _: AsyncIterator[pb.WorkerBatch], context: Context) -> None:
        async with self._call(context) as (term, scope):
            stream = Stream(scope, context.write)
            term.open(stream)
            reader = asyncio.create_task(_read(term, stream, context))
            try:
                if error := await stream.ended:
                    raise error
            finally:
                reader.cancel()
                term.close(stream)

    async def Apply(self, request: pb.ApplyRequest, context: Context) -> pb.ApplyResponse:
        async with self._call(context) as (term, _):
            if len(request.meshes) > MAX_MESHES_PER_APPLY:
                raise errors.InvalidMeshError(
                    f"{len(request.meshes)} meshes at once; the limit is {MAX_MESHES_PER_APPLY}"
                )
            codec.check_total_ranks(mesh.ranks for mesh in request.meshes)
            meshes = await asyncio.to_thread(lambda: [codec.read_mesh(m) for m in request.meshes])
            response = pb.ApplyResponse()
            for stored, changed in term.core.apply(meshes, term.now()):
                name, job = stored.mesh.name, term.core.view(stored.mesh.job, term.now())
                pin = job.record.pins.get(name) if job.generation else None
                pinned = pin.version if pin and pin.version != stored.version else 0
                response.meshes.add(
                    name=name, version=stored.version, changed=changed, pinned_version=pinned
                )
            await term.settled({mesh.job for mesh in meshes})
            return response

    async def ListJobs(self, request: pb.ListRequest, context: Context) -> None:
        async for page in self._list(request, context, lambda job: [views.summary(job)]):
            await context.write(pb.JobPage(jobs=page))

    async def ListMeshes(self, request: pb.ListRequest, context: Context) -> None:
        async for page in self._list(request, context, views.meshes):
            await context.write(pb.MeshPage(meshes=page))

    async def ListGroups(self, request: pb.ListRequest, context: Context) -> None:
        async for page in self._list(request, context, views.groups):
            await context.write(pb.GroupPage(groups=page))

    async def ListWorkers(self, request: pb.ListRequest, context: Context) -> None:
        async for page in self._list(request, context, views.workers):
            await context.write(pb.WorkerPage(workers=page))

    async def GetMesh(self, request: pb.NameRequest, context: Context) -> pb.MeshVersion:
        async with self._call(context) as (term, scope):
            stored = term.core.mesh(check_mesh_name(request.name), scope)
            await term.settled({stored.mesh.job})
            return codec.write_mesh_version(stored)

    async def DescribeJob(self, request: pb.NameRequest, context: Context) -> pb.JobDescription:
        async with self._call(context) as (term, scope):
            job = term.core.view(check_job_name(request.name), term.now(), scope)
            description = views.description(job)
            await term.settled({job.name})
            return description

    async def DeleteMesh(self, request: pb.NameRequest, context: Context) -> pb.DeleteResponse:
        async with self._call(context) as (term, scope):
            term.core.delete_mesh(check_mesh_name(request.name), term.now(), scope)
            await term.settled({job_of(request.name)})
            return pb.DeleteResponse()

    async def DeleteJob(self, request: pb.NameRequest, context: Context) -> pb.DeleteResponse:
        async with self._call(context) as (term, scope):
            term.core.delete_job(check_job_name(request.name), term.now(), scope)
            await term.settled({request.name})
            return pb.DeleteResponse()

    async def Export(self, request: pb.ExportRequest, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this coordinator can't export")

    async def Import(self, _: AsyncIterator[pb.ArchivePiece], context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this coordinator can't import")

    async def _list(
        self, request: pb.ListRequest, context: Context, items: Callable[[Job], Iterable[Item]]
    ) -> AsyncIterator[list[Item]]:
        async with self._call(context) as (term, scope):
            core = term.core
            if request.job:
                names = [check_job_name(request.job)]
            else:
                names = sorted(n for n in {*core.records, *core.active} if not scope or n in scope)
            snapshots = [items(core.view(name, term.now(), scope)) for name in names]
            await term.settled(set(names))
        for page in _pages(item for snapshot in snapshots for item in snapshot):
            yield page

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[tuple[Term, Scope]]:
        """Every call runs in this."""
        try:
            if self.term is None:
                problem = self._store.problem() or "this coordinator doesn't lead"
                raise errors.CoordinatorUnavailableError(problem)
            yield self.term, None
        except errors.MeshkeeperError as error:
            metadata = [(ERROR_METADATA, type(error).__name__)]
            if leader := self._store.leader():
                metadata.append((LEADER_METADATA, leader))
            code = _CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION)
            await context.abort(code, str(error), tuple(metadata))


async def _read(term: Term, stream: Stream, context: Context) -> None:
    try:
        while isinstance(batch := await context.read(), pb.WorkerBatch):
            await term.receive(stream, batch)
    except DecodeError:
        stream.end(errors.InvalidMeshError("a message is not a WorkerBatch"))
    except (grpc.RpcError, grpc.aio.BaseError):
        pass  # The peer has gone.
    except Exception:
        log.exception("a worker's message could not be handled")
        stream.end(errors.CoordinatorUnavailableError("an internal error; see the server's log"))
    stream.end()


def _pages(items: Iterable[Item]) -> Iterator[list[Item]]:
    page: list[Item] = []
    size = 0
    for item in items:
        page.append(item)
        size += item.ByteSize()
        if size >= _PAGE_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page
