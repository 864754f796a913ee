"""Times how long something holds a coordinator's event loop.

gRPC's health check is answered on that loop, so its slowest answer bounds the hold. Another
process asks for it, since sending a long message stops all threads of the sender.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from grpc_health.v1 import health_pb2, health_pb2_grpc

from meshkeeper_proto.transport.dialing import Credentials, Dialer

from .neighbour import watch_calls
from .processes import Child, Pipe

GOAL_SECONDS = 0.1


@contextlib.contextmanager
def hold_timer(address: str) -> Iterator[Callable[[Callable[[], object]], float]]:
    """Yields a function that calls its argument, and returns the longest hold meanwhile."""
    with Child(_check_health, address) as checker:

        def longest_hold(action: Callable[[], object]) -> float:
            checker.send()
            checker.receive()
            action()
            checker.send()
            return float(checker.receive())

        yield longest_hold


def _check_health(pipe: Pipe, address: str) -> None:
    with Dialer((address,), Credentials()).channel() as channel:
        check = functools.partial(
            health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        )
        check()  # It connects.

        def until_told() -> None:
            pipe.send(None)
            pipe.recv()

        while True:
            pipe.recv()
            pipe.send(max(watch_calls({"check": check}, until_told)["check"]))
