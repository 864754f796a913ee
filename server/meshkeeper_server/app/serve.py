"""`meshkeeper-server serve`: binds the ports, and leads whenever the store lets it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import signal
import socket
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshkeeper_proto.errors import CoordinatorUnavailableError, InvalidConfigError
from meshkeeper_proto.transport.dialing import KEEPALIVE_OPTIONS, SERVER_SIZE_OPTIONS
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..addresses import is_loopback, is_wildcard
from ..leader.isolation import give_way_when_cut_off
from ..leader.retention import expire_jobs
from ..leader.term import Term
from ..monitoring.metrics import Metrics
from ..monitoring.probes import serve_probes
from ..rpc.refusals import SizeGate, TokenGate
from ..rpc.service import Service, handlers
from ..store import LeadershipLostError, Store, open_store
from .options import Options
from .resources import (
    collect_garbage,
    favour_the_event_loop,
    raise_descriptor_limit,
    share_one_heap,
)

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
SERVER_OPTIONS: list[tuple[str, Any]] = [
    # Clients ping sooner than this, so the server has to ping only those that have gone silent.
    *{**dict(KEEPALIVE_OPTIONS), "grpc.keepalive_time_ms": 2500}.items(),
    *SERVER_SIZE_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    # Channelz's tables take 0.7 KiB for each connection, and nothing reads them.
    ("grpc.enable_channelz", 0),
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # A whole job connects at once, and gRPC drops a burst of more than 1,000 streams by default.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


def run(args: argparse.Namespace) -> int:
    options = Options.from_arguments(args)
    if warning := exposure(options):
        log.warning("%s", warning)
    raise_descriptor_limit()
    share_one_heap()
    favour_the_event_loop()
    asyncio.run(_serve(options))
    return 0


def exposure(options: Options) -> str:
    """What the options leave open to the network, if anything."""
    if is_loopback(options.host):
        return ""
    where = f"listening on {options.host}"
    if not options.tokens.required and not (options.tls and options.tls.is_mutual):
        return (
            f"{where} without authentication: anyone who can reach the port can join, read and "
            "delete every job. Pass --token-file."
        )
    if options.tls is None:
        return f"{where} without TLS: tokens cross the network as plain text. Pass --tls-cert."
    return ""


async def _serve(options: Options) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        store = open_store(options.store, options.etcd)
        stack.push_async_callback(store.close)
        service, metrics = Service(store, options.tokens), Metrics()
        server = await _grpc_server(service, options)
        port = _bind(server, options)

        def ready() -> bool:
            return (service.term is not None and store.leading()) or bool(store.leader())

        def ranks() -> int:
            return service.term.core.worker_count if service.term else 0

        def stored_bytes() -> int:
            return service.archive_bytes + (service.term.core.stored_bytes if service.term else 0)

        stack.callback(asyncio.create_task(collect_garbage(ranks, stored_bytes)).cancel)
        probes = stack.enter_context(serve_probes(options.metrics, metrics.registry, ready))
        await server.start()
        stack.push_async_callback(server.stop, 0.2)
        print(f"listening on {options.host}:{port}, metrics on {probes}", flush=True)

        host = socket.gethostname() if is_wildcard(options.host) else options.host
        advertise = options.advertise or f"{host}:{port}"
        leading = asyncio.create_task(_lead(store, service, metrics, advertise, options))
        leading.add_done_callback(lambda _: stop.set())
        stack.callback(asyncio.create_task(options.tokens.follow()).cancel)
        if options.tls:
            stack.callback(asyncio.create_task(options.tls.follow()).cancel)
        await stop.wait()
        if service.term:
            with contextlib.suppress(CoordinatorUnavailableError, asyncio.TimeoutError):
                await asyncio.wait_for(service.term.settled(), 0.5)
        leading.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leading
        # Closing the ports takes a while, and a standby is waiting. So give up leadership first.
        await store.close()
        log.info("stopped")


async def _grpc_server(service: Service, options: Options) -> grpc.aio.Server:
    gates = [TokenGate(options.tokens)] if options.tokens.required else []
    server = grpc.aio.server(
        handlers=[handlers(service)], options=SERVER_OPTIONS, interceptors=[*gates, SizeGate()]
    )
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return server


def _bind(server: grpc.aio.Server, options: Options) -> int:
    address = f"{options.host}:{options.port}"
    try:
        if options.tls:
            return server.add_secure_port(address, options.tls.credentials)
        return server.add_insecure_port(address)
    except RuntimeError as error:
        raise InvalidConfigError(
            f"can't listen on {address}: the port is in use, or the host isn't this machine. "
            "Choose another with --listen."
        ) from error


async def _lead(
    store: Store, service: Service, metrics: Metrics, advertise: str, options: Options
) -> None:
    while True:
        await store.campaign(advertise)
        chores = []
        try:
            term = await Term.start(store, metrics, options.timing, options.meshes)
            service.term = term
            metrics.lead(term.recent_jobs)
            log.info(
                "leading, with %d stored jobs",
                len(term.core.records),
                extra={"fields": {"event": "leading"}},
            )
            chores.append(asyncio.create_task(give_way_when_cut_off(store, service.calls)))
            if options.retention:
                kept = {mesh.job for mesh in options.meshes if mesh.kind == "mesh"}
                chores.append(asyncio.create_task(expire_jobs(term, options.retention, kept)))
            await term.run()
        except LeadershipLostError as error:
            log.warning("%s", error)
        finally:
            service.term = None
            metrics.stand_by()
            for chore in chores:
                chore.cancel()
        log.warning("no longer leading", extra={"fields": {"event": "deposed"}})
        # A store that ends every term at once must not make this spin.
        await asyncio.sleep(0.1)
