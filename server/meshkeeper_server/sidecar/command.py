"""The sidecar's flags, and its process from start to stop."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import logging
import signal
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.transport.dialing import (
    KEEPALIVE_OPTIONS,
    SERVER_SIZE_OPTIONS,
    Credentials,
    Dialer,
    parse_addresses,
)
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..monitoring.probes import serve_probes
from . import queries, socket_file
from .relay import FLUSH_SECONDS, Relay

log = logging.getLogger(__name__)

_OPTIONS = [
    *KEEPALIVE_OPTIONS,
    *SERVER_SIZE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", required=True, metavar="unix:PATH", help="the socket for this pod's workers"
    )
    parser.add_argument(
        "--upstream",
        required=True,
        metavar="ADDRESSES",
        help="the coordinators, as HOST:PORT,HOST:PORT",
    )
    parser.add_argument(
        "--metrics",
        metavar="HOST:PORT",
        help="serve /metrics, /healthz and /readyz there (default: nowhere)",
    )


def run(args: argparse.Namespace) -> int:
    path = socket_file.parse_socket(args.listen)
    upstream = parse_addresses(args.upstream, "--upstream")
    if {args.listen, f"unix:{path}"} & set(upstream):
        raise InvalidConfigError(f"--upstream points the sidecar at its own socket, {path}")
    asyncio.run(_serve(path, upstream, Credentials.from_environment(), args.metrics))
    return 0


async def _serve(
    path: Path, upstream: tuple[str, ...], credentials: Credentials, metrics: str | None
) -> None:
    relay = Relay(Dialer(upstream, credentials))
    server = grpc.aio.server(
        handlers=[_handlers(relay, Dialer(upstream, credentials))], options=_OPTIONS
    )
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, relay.stop)
    socket_file.bind(server, path)
    await server.start()
    try:
        with contextlib.ExitStack() as stack:
            if metrics:
                # Ready whenever the socket is served: an unready pod would drop out of DNS, and
                # training must not depend on the coordinator.
                bound = stack.enter_context(serve_probes(metrics, _registry(relay), lambda: True))
                log.info("metrics and probes on %s", bound)
            log.info("relaying unix:%s to %s", path, ",".join(upstream))
            await relay.run()
    finally:
        await server.stop(FLUSH_SECONDS)


def _handlers(relay: Relay, dialer: Dialer) -> grpc.GenericRpcHandler:
    service = pb.DESCRIPTOR.services_by_name["Coordinator"]
    # grpc's type hints don't allow coroutines.
    stream_stream: Any = grpc.stream_stream_rpc_method_handler
    unary_stream: Any = grpc.unary_stream_rpc_method_handler
    handlers = {method.name: stream_stream(queries.refuse) for method in service.methods}
    handlers["Work"] = stream_stream(relay.work)
    for name in queries.FORWARDED:
        method = f"/{service.full_name}/{name}"
        handlers[name] = unary_stream(functools.partial(queries.forward, dialer, method))
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _registry(relay: Relay) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    workers = Gauge("meshkeeper_sidecar_workers", "Workers on the socket.", registry=registry)
    workers.set_function(lambda: relay.workers)
    return registry
