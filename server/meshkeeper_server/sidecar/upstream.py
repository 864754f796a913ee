"""What a local caller is told when the sidecar's own call to the coordinator fails."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import grpc

from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.transport.dialing import ERROR_METADATA, Dialer

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class CallEnding:
    """The status that ends a local call. It never names the leader: callers stay on the socket."""

    code: grpc.StatusCode
    error: MeshkeeperError

    @staticmethod
    def unavailable(reason: str) -> CallEnding:
        return CallEnding(grpc.StatusCode.UNAVAILABLE, CoordinatorUnavailableError(reason))

    @property
    def is_refusal(self) -> bool:
        return not isinstance(self.error, CoordinatorUnavailableError)

    async def abort(self, context: Context) -> NoReturn:
        kind = ((ERROR_METADATA, type(self.error).__name__),)
        await context.abort(self.code, str(self.error), kind)


def explain_failure(
    dialer: Dialer, error: grpc.aio.AioRpcError, lasted: float = 0.0
) -> tuple[CallEnding, float]:
    """What to pass on for a failed call, and the seconds to pause before the next one."""
    refusal = dialer.refusal(error)
    # Move to the next address even after a refusal: a former leader's may now be another server's.
    pause = dialer.failed(error, lasted)
    if refusal:
        return CallEnding(error.code(), refusal), 0.0
    return CallEnding.unavailable(f"the sidecar has no coordinator: {dialer.last_problem}"), pause
