"""The page's files, and the JSON that it asks for. There is no route but GET."""

from __future__ import annotations

import asyncio
import weakref
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from meshkeeper_proto import errors
from meshkeeper_proto.model.text import check_job_name
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator
from .access import Access
from .documents import Document, GroupIndex, JobOutline, WorkerIndex, plain
from .reader import SharedReader

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    # With trusted types required and none allowed, the browser refuses to parse a string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES = {
    errors.InvalidMeshError: 400,
    errors.AccessDeniedError: 403,
    errors.MeshNotFoundError: 404,
    errors.CoordinatorUnavailableError: 503,
}
_HOSTS_PAUSE = 3.0
_RANKS_LISTED_PER_SECOND = 10_000
"""Listing workers or groups keeps the coordinator busy, so a larger job's are listed less often."""


def application(reader: SharedReader, access: Access) -> web.Application:
    async def index(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_STATIC / "index.html")

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    api = _Api(reader)
    app = web.Application(middlewares=[_guard(access), _errors_as_json])
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            web.get("/", index),
            web.static("/static", _STATIC),
            web.get("/api/jobs", api.jobs),
            web.get("/api/hosts", api.hosts),
            web.get("/api/jobs/{job}", api.job),
            web.get("/api/jobs/{job}/ranks/{rank:[0-9]{1,7}}", api.rank),
        ]
    )
    return app


def _guard(access: Access) -> Middleware:
    trusted: weakref.WeakSet[asyncio.Transport] = weakref.WeakSet()

    async def may_read(request: web.Request) -> bool:
        connection = request.transport
        if access.accepts(request.headers.get("Authorization", "")) or connection in trusted:
            return True
        if connection is None:
            return False
        ends = [connection.get_extra_info(end)[:2] for end in ("peername", "sockname")]
        if await asyncio.to_thread(access.trusts, *ends):
            trusted.add(connection)
        return connection in trusted

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not access.answers_under(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="That is not this page's host name. See --host-name.\n")
        if request.path != "/" and not request.path.startswith("/static/"):
            if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                raise web.HTTPForbidden(text="Other sites may not ask for this.\n")
            if not await may_read(request):
                return _problem(401, "KeyNeeded", "Open the link that `meshkeeper ui` printed.")
        return await handler(request)

    return guard


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except errors.MeshkeeperError as error:
        return _problem(_STATUSES.get(type(error), 502), type(error).__name__, str(error))


def _problem(status: int, kind: str, message: str) -> web.Response:
    return web.json_response({"kind": kind, "message": message}, status=status)


class _Api:
    def __init__(self, reader: SharedReader) -> None:
        self._address = reader.address
        self._read = reader.read

    async def jobs(self, _: web.Request) -> web.Response:
        pages = await self._read("jobs", lambda c: c.stream("ListJobs", pb.ListRequest()))
        return self._respond({"jobs": [plain(job) for page in pages for job in page.jobs]})

    async def hosts(self, _: web.Request) -> web.Response:
        def fetch(coordinator: RemoteCoordinator) -> Any:
            return plain(coordinator.listed("hosts", pb.ListRequest()))

        return self._respond({"hosts": await self._read("hosts", fetch, pause=_HOSTS_PAUSE)})

    async def job(self, request: web.Request) -> web.Response:
        outline = await self._outline(request)
        job = outline.summary
        diagnosis, timeline, goodput, states, spares, groups = await asyncio.gather(
            self._ask("Diagnose", job),
            self._ask("GetTimeline", job),
            self._ask("GetGoodput", job),
            self._worker_states(job),
            self._spares(job),
            self._groups(outline),
        )
        return self._respond(
            {
                **outline.document,
                "diagnosis": diagnosis,
                "timeline": timeline["entries"],
                "goodput": goodput,
                "worker_states": states,
                "spares": spares,
                "groups": groups.overview,
            }
        )

    async def rank(self, request: web.Request) -> web.Response:
        outline, rank = await self._outline(request), int(request.match_info["rank"])
        workers, groups = await asyncio.gather(
            self._workers(outline.summary), self._groups(outline)
        )
        return self._respond({"workers": workers.of_rank(rank), "groups": groups.of_rank(rank)})

    def _respond(self, document: Document) -> web.Response:
        return web.json_response({**document, "coordinator": self._address})

    async def _outline(self, request: web.Request) -> JobOutline:
        asked = pb.NameRequest(name=check_job_name(request.match_info["job"]))

        def fetch(coordinator: RemoteCoordinator) -> JobOutline:
            job = coordinator.call("DescribeJob", asked)
            is_behind = any(job.pins.get(m.mesh.name, m.version) != m.version for m in job.meshes)
            request = pb.ListRequest(job=asked.name, pinned=True)
            return JobOutline(job, coordinator.listed("meshes", request) if is_behind else ())

        return await self._read(("outline", asked.name), fetch)

    async def _ask(self, method: str, job: pb.JobSummary) -> Any:
        request = pb.NameRequest(name=job.name)
        return await self._read((method, job.name), lambda c: plain(c.call(method, request)))

    async def _worker_states(self, job: pb.JobSummary) -> Document | None:
        """Nothing if the summary and the diagnosis tell each worker's state without a list."""
        return None if _is_settled(job) else (await self._workers(job)).states

    async def _spares(self, job: pb.JobSummary) -> list[Document]:
        return (await self._workers(job)).first_spares if job.spares else []

    async def _workers(self, job: pb.JobSummary) -> WorkerIndex:
        request = pb.ListRequest(job=job.name)
        # One spare may die as another comes, and then no count shows it.
        counts_tell = _is_settled(job) and not job.spares
        return await self._read(
            ("workers", job.name, job.generation),
            lambda c: WorkerIndex(c.stream("ListWorkers", request)),
            pause=job.world_size / _RANKS_LISTED_PER_SECOND,
            version=(job.state, job.workers_connected) if counts_tell else None,
        )

    async def _groups(self, outline: JobOutline) -> GroupIndex:
        job = outline.summary
        request = pb.ListRequest(job=job.name)
        return await self._read(
            ("groups", job.name, job.generation),
            lambda c: GroupIndex(c.stream("ListGroups", request), outline.meshes),
            pause=job.world_size / _RANKS_LISTED_PER_SECOND,
            version=(job.groups_live, job.groups_connected, outline.meshes),
        )


def _is_settled(job: pb.JobSummary) -> bool:
    return job.state in ("idle", "running", "degraded") and not job.requests_waiting
