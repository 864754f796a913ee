"""`meshkeeper-server serve`: binds the ports, and leads whenever the store lets it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import signal
from collections.abc import Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshkeeper_proto.dialing import DEFAULT_ADDRESS, KEEPALIVE_OPTIONS, MESSAGE_SIZE_OPTIONS
from meshkeeper_proto.errors import CoordinatorUnavailableError, InvalidConfigError
from meshkeeper_proto.mesh import Mesh
from meshkeeper_proto.meshfile import read_mesh_file
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import add_CoordinatorServicer_to_server

from .core.state import Timing
from .listening import split_address
from .metrics import Metrics
from .probes import serve_probes
from .service import Service
from .store import LeadershipLostError, Store, open_store
from .term import Term

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
_SERVER_OPTIONS: list[tuple[str, Any]] = [
    *KEEPALIVE_OPTIONS,
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # A whole job connects at once, and gRPC drops a burst of more than 1,000 streams by default.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="gRPC (%(default)s)")
    add("--metrics", default="127.0.0.1:7471", metavar="HOST:PORT", help="HTTP (%(default)s)")
    add("--advertise", metavar="HOST:PORT", help="where standbys send clients (as --listen)")
    add("--store", default="sqlite:meshkeeper.db", metavar="URL", help="(%(default)s)")
    add("--meshes", metavar="FILE", help="a mesh file to apply on becoming the leader")


def run(args: argparse.Namespace) -> int:
    asyncio.run(_serve(args))
    return 0


async def _serve(args: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    host, port = split_address("--listen", args.listen)
    meshes = read_mesh_file(args.meshes) if args.meshes else []
    async with contextlib.AsyncExitStack() as stack:
        store = open_store(args.store)
        stack.push_async_callback(store.close)
        service, metrics = Service(store), Metrics()
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        checks = health.aio.HealthServicer()
        add_CoordinatorServicer_to_server(service, server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        names = (_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        address = f"{host}:{_bind(server, host, port)}"

        def ready() -> bool:
            return service.term is not None or bool(store.leader())

        probes = stack.enter_context(serve_probes(args.metrics, metrics.registry, ready))
        await server.start()
        stack.push_async_callback(server.stop, 0.2)
        await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        print(f"listening on {address}, metrics on {probes}", flush=True)

        leading = asyncio.create_task(
            _lead(store, service, metrics, args.advertise or address, meshes)
        )
        leading.add_done_callback(lambda _: stop.set())
        await stop.wait()
        if service.term:
            with contextlib.suppress(CoordinatorUnavailableError, asyncio.TimeoutError):
                await asyncio.wait_for(service.term.settled(), 0.5)
        leading.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leading
        log.info("stopped")


def _bind(server: grpc.aio.Server, host: str, port: int) -> int:
    try:
        return server.add_insecure_port(f"{host}:{port}")
    except RuntimeError as error:
        raise InvalidConfigError(
            f"can't listen on {host}:{port}: the port is in use, or the host isn't this machine. "
            "Choose another with --listen."
        ) from error


async def _lead(
    store: Store, service: Service, metrics: Metrics, advertise: str, meshes: Sequence[Mesh]
) -> None:
    while True:
        await store.campaign(advertise)
        try:
            term = await Term.start(store, metrics, Timing())
            term.core.apply(meshes, term.now())
            service.term = term
            metrics.lead(term.core, term.now)
            log.info("leading, with %d stored jobs", len(term.core.records))
            await term.run()
        except LeadershipLostError as error:
            log.warning("%s", error)
        finally:
            service.term = None
            metrics.stand_by()
        log.warning("no longer leading")
