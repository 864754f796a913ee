"""An operator's calls: each finds the leader, and is tried again until its deadline."""

from __future__ import annotations

import argparse
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import grpc

from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.transport.dialing import (
    ERROR_METADATA,
    LEADER_METADATA,
    Credentials,
    Dialer,
    addresses_from_environment,
    parse_addresses,
)
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub

from .._runtime.background import Task

DEFAULT_TIMEOUT = 15.0
"""Long enough to sit out a change of leader."""
_NOBODY_THERE = 1.0
"""Without `--timeout`, how long to try when no address has a coordinator, not even a standby."""
_SIGNAL_SECONDS = 0.1
"""A signal that another thread receives ends no wait, so the caller wakes this often."""
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)

Reply = TypeVar("Reply")


class RemoteCoordinator:
    def __init__(self, dialer: Dialer, timeout: float | None) -> None:
        self._dialer = dialer
        self._timeout = timeout

    @staticmethod
    def named_by(args: argparse.Namespace) -> RemoteCoordinator:
        if args.address is not None:
            addresses = parse_addresses(args.address, "--address")
        else:
            addresses = addresses_from_environment()
        return RemoteCoordinator(Dialer(addresses, Credentials.from_environment()), args.timeout)

    @property
    def address(self) -> str:
        return ",".join(self._dialer.addresses)

    def call(self, method: str, request: Any) -> Any:
        return self.retrying(method, lambda rpc: rpc(request))

    def stream(self, method: str, request: Any, usual: float = DEFAULT_TIMEOUT) -> list[Any]:
        """All of a stream's messages, from one attempt: half a list is never shown."""
        return self.retrying(method, lambda rpc: list(rpc(request)), usual)

    def listed(self, kind: str, request: pb.ListRequest) -> list[Any]:
        """`kind` is as in `meshkeeper get`."""
        pages = self.stream(f"List{kind.title()}", request)
        return [entry for page in pages for entry in getattr(page, kind)]

    def retrying(
        self,
        method: str,
        attempt: Callable[[Callable[[Any], Any]], Reply],
        usual: float = DEFAULT_TIMEOUT,
    ) -> Reply:
        """Give `attempt` the method to call, once for each try. `usual` is the default timeout."""
        # If a signal's exception comes just as gRPC starts a call, nobody reads that call to its
        # end, and closing the channel waits for ever. Other threads get no such exception.
        ended = threading.Event()
        task = Task(lambda: self._retry(method, attempt, self._timeout or usual), ended.set)
        while not ended.wait(_SIGNAL_SECONDS):
            pass
        if task.error:
            raise task.error
        return cast(Reply, task.result)

    def _retry(
        self, method: str, attempt: Callable[[Callable[[Any], Any]], Reply], timeout: float
    ) -> Reply:
        dialer = self._dialer
        started = time.monotonic()
        keep_trying = self._timeout is not None
        for tries in itertools.count(1):
            try:
                with dialer.channel() as channel:
                    rpc = getattr(CoordinatorStub(channel), method)
                    left = started + timeout - time.monotonic()
                    return attempt(partial(rpc, timeout=left, metadata=dialer.metadata()))
            except grpc.RpcError as error:
                self._raise_if_final(error)
                keep_trying = keep_trying or _is_from_a_coordinator(error)
                pause = dialer.failed(error)
            waited = time.monotonic() - started
            if not keep_trying and tries >= len(dialer.addresses) and waited >= _NOBODY_THERE:
                raise dialer.unavailable(round(waited))
            if waited + pause >= timeout:
                break
            time.sleep(pause)
        raise dialer.unavailable(timeout)

    def _raise_if_final(self, error: Any) -> None:
        if refusal := self._dialer.refusal(error):
            raise refusal from None
        if error.code() not in _PASSING and not _is_from_a_coordinator(error):
            unknown = error.code() == grpc.StatusCode.UNIMPLEMENTED
            raise (CoordinatorUnavailableError if unknown else MeshkeeperError)(
                f"{self._dialer.target} answered {error.code().name}: "
                f"{printable(error.details() or '')}"
                + ("\nIt is no coordinator, or one older than this command." if unknown else "")
            ) from None


def _is_from_a_coordinator(error: Any) -> bool:
    return any(
        key in (ERROR_METADATA, LEADER_METADATA) for key, _ in error.trailing_metadata() or ()
    )
