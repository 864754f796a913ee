"""The operator's calls on a sidecar's socket: `meshkeeper describe` works inside a pod."""

from __future__ import annotations

from collections.abc import AsyncIterator

import grpc

from meshkeeper_proto.errors import AccessDeniedError
from meshkeeper_proto.transport.dialing import Dialer

from .upstream import CallEnding, Context, explain_failure

FORWARDED = (
    "Attend",
    "ListJobs",
    "ListMeshes",
    "ListGroups",
    "ListWorkers",
    "ListLinks",
    "ListTemplates",
    "GetMesh",
    "DescribeJob",
    "Diagnose",
    "GetTimeline",
)


async def forward(dialer: Dialer, method: str, request: bytes, context: Context) -> None:
    """Pass one call on. A single answer is a stream of one, so the same code serves both."""
    async with dialer.aio_channel() as channel:
        call: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(method)
        try:
            async for answer in call(request, metadata=dialer.metadata()):
                await context.write(answer)
        except grpc.aio.AioRpcError as error:
            await explain_failure(dialer, error)[0].abort(context)


async def refuse(requests: AsyncIterator[bytes], context: Context) -> None:
    """Training code doesn't get to change things with the sidecar's token."""
    error = AccessDeniedError(
        "a sidecar carries only workers, nodes, `get`, `describe`, `diagnose` and `events`. "
        "Use the coordinator's own address for anything else."
    )
    await CallEnding(grpc.StatusCode.PERMISSION_DENIED, error).abort(context)
