"""The floor: a `grpc.aio` server with the coordinator's options, which doesn't even parse."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from meshkeeper_server.serve import SERVER_OPTIONS

from .crowd import SERVICE
from .processes import Pipe


def serve(pipe: Pipe) -> None:
    asyncio.run(_serve(pipe))


async def _serve(pipe: Pipe) -> None:
    handler = grpc.method_handlers_generic_handler(
        SERVICE, {"Work": grpc.stream_stream_rpc_method_handler(_work)}
    )
    server = grpc.aio.server(handlers=[handler], options=SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    pipe.send(f"127.0.0.1:{port}")
    await server.wait_for_termination()


async def _work(_: object, context: Any) -> None:
    await context.send_initial_metadata(())
    while isinstance(batch := await context.read(), bytes):
        await context.write(batch)
