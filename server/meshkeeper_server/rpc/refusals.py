"""How a call ends in an error, and the interceptors that refuse unknown tokens and long queries."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health

from meshkeeper_proto import errors
from meshkeeper_proto.limits import MAX_QUERY_BYTES
from meshkeeper_proto.transport.dialing import ERROR_METADATA, LEADER_METADATA

from ..core.garbage import drop_frames
from ..security.tokens import Tokens

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    errors.InvalidMeshError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.MeshNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AccessDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.QuotaExceededError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.CoordinatorUnavailableError: grpc.StatusCode.UNAVAILABLE,
}
# gRPC replaces a status whose metadata passes 8 KiB, and escapes some bytes as three.
_MAX_DETAILS_BYTES = 2400


@contextmanager
def quiet_if_peer_goes() -> Iterator[None]:
    """gRPC logs a traceback when a send finds the peer gone, but not for a cancelled call."""
    try:
        yield
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


async def abort(context: Context, error: errors.MeshkeeperError, leader: str = "") -> NoReturn:
    metadata = [(ERROR_METADATA, type(error).__name__)]
    if leader and isinstance(error, errors.CoordinatorUnavailableError):
        metadata.append((LEADER_METADATA, leader))
    code = _CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION)
    details = str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    try:
        with quiet_if_peer_goes():
            await context.abort(code, details, tuple(metadata))
    except grpc.aio.AbortError as aborted:
        # The context keeps the error, whose frames keep the context. Break that cycle.
        asyncio.get_running_loop().call_soon(drop_frames, aborted, error)
        raise


class TokenGate(grpc.aio.ServerInterceptor):
    """Refuses a call without a known token, before any of the request is read or parsed.

    The health check is exempt, since a kubelet calls it without a token.
    """

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._tokens.caller(handler_call_details.invocation_metadata)
        except errors.AccessDeniedError as error:
            details, kind = str(error), ((ERROR_METADATA, type(error).__name__),)

            async def refuse(_: object, context: Context) -> None:
                with quiet_if_peer_goes():
                    await context.abort(grpc.StatusCode.UNAUTHENTICATED, details, kind)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class SizeGate(grpc.aio.ServerInterceptor):
    """Refuses a query that is past its limit, before gRPC parses it on the event loop.

    The health check and reflection count as queries. Methods that take bytes are left alone.
    """

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        return _gated(handler) if handler and handler.request_deserializer else handler


def _gated(handler: Any) -> Any:
    def parse(data: bytes) -> object:
        """An error is returned, since gRPC would log it as a bug if it were raised here."""
        if len(data) > MAX_QUERY_BYTES:
            return errors.InvalidMeshError(
                f"a request has {len(data)} bytes; the limit is {MAX_QUERY_BYTES}"
            )
        try:
            return handler.request_deserializer(data)
        except DecodeError:
            return errors.InvalidMeshError("a request is not the message that its method takes")

    async def admitted(request: object, context: Context) -> object:
        if isinstance(request, errors.InvalidMeshError):
            await abort(context, request)
        return request

    async def take_one(request: object, context: Context) -> object:
        method = handler.unary_unary or handler.unary_stream
        return await method(await admitted(request, context), context)

    async def take_many(requests: AsyncIterator[object], context: Context) -> AsyncIterator[object]:
        each = (await admitted(request, context) async for request in requests)
        async for response in handler.stream_stream(each, context):
            yield response

    return handler._replace(
        request_deserializer=parse,
        unary_unary=take_one,
        unary_stream=take_one,
        stream_stream=take_many,
    )
