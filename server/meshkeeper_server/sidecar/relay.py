"""Merges the local workers' streams into one upstream stream, and routes the answers back.

The relay keeps no protocol state. When the upstream stream breaks it ends the local ones, and each
worker reconnects and sends its whole state again, as it would after a failover.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import grpc
from google.protobuf.message import DecodeError

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.limits import MAX_ANSWER_BYTES
from meshkeeper_proto.transport.dialing import Dialer
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub

from .upstream import CallEnding, Context, explain_failure

log = logging.getLogger(__name__)

BATCH_BYTES = 1 << 20
# A local stream that ends usually means a dead worker. But a worker also ends it to reconnect, if
# the sidecar has stalled. So a death is reported only if the worker isn't back within this time.
RETURN_SECONDS = 0.2
ACCEPT_SECONDS = 0.5
FLUSH_SECONDS = 2.0
# A message waits this long for its neighbours'. The coordinator takes far longer for each rank.
LINGER_SECONDS_PER_RANK = 5e-6
SHORTEST_LINGER_SECONDS, LONGEST_LINGER_SECONDS = 0.001, 0.05

Message = TypeVar("Message", pb.WorkerMessage, pb.CoordinatorMessage)


class _Queue(Generic[Message]):
    """Messages in order, for one reader that takes them in batches."""

    def __init__(self) -> None:
        self.size = 0
        self._messages: deque[tuple[Message, int]] = deque()
        self._closed = False
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()

    def put(self, message: Message) -> None:
        size = message.ByteSize()
        self._messages.append((message, size))
        self.size += size
        self._filled.set()

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def wait_for_room(self) -> None:
        while self.size > BATCH_BYTES:
            self._drained.clear()
            await self._drained.wait()

    async def wait(self) -> None:
        """Wait until the queue has a message, or is closed."""
        while not self._messages and not self._closed:
            self._filled.clear()
            await self._filled.wait()

    async def take(self) -> list[Message]:
        """Take up to one batch. The batch is empty once the queue is closed and drained."""
        await self.wait()
        batch: list[Message] = []
        taken = 0
        while self._messages and (not batch or taken + self._messages[0][1] <= BATCH_BYTES):
            message, size = self._messages.popleft()
            batch.append(message)
            taken += size
        self.size -= taken
        self._drained.set()
        return batch


_Inbox = _Queue[pb.CoordinatorMessage]


class _Route(NamedTuple):
    inbox: _Inbox
    epoch: int
    """The epoch of the Hello that set the route. A late Hello must not change the route back."""


class _Upstream:
    """One upstream stream, and the local streams that live and end with it."""

    def __init__(self) -> None:
        self.outbox: _Queue[pb.WorkerMessage] = _Queue()
        self.routes: dict[int, _Route] = {}
        self.wanted = asyncio.Event()
        self.ended: asyncio.Future[CallEnding] = asyncio.get_running_loop().create_future()
        self._vanished: dict[_Inbox, asyncio.TimerHandle] = {}
        self._world_size = 0
        """The world size in the latest Hello."""

    def end(self, ending: CallEnding) -> None:
        if not self.ended.done():
            self.ended.set_result(ending)

    async def wait(self, task: asyncio.Future[Any]) -> None:
        """Wait until `task` is done or the upstream has ended."""
        await asyncio.wait([task, self.ended], return_when=asyncio.FIRST_COMPLETED)

    def send(self, messages: Iterable[pb.WorkerMessage], inbox: _Inbox) -> None:
        for message in messages:
            if message.HasField("progress") and self.outbox.size >= BATCH_BYTES // 2:
                continue  # The coordinator is slow, and progress must never delay a request.
            if message.HasField("hello"):
                self._world_size = message.hello.world_size
                route = _Route(inbox, message.hello.epoch)
                if route.epoch >= self.routes.get(message.worker, route).epoch:
                    self.routes[message.worker] = route
            elif message.HasField("goodbye"):
                self.routes.pop(message.worker, None)
            self.outbox.put(message)

    async def next_batch(self) -> list[pb.WorkerMessage]:
        """Wait for the next batch.

        A batch costs the coordinator more than a message does, and a node's workers speak a few
        milliseconds apart. So in a large job, the first one's message waits for the others'.
        """
        await self.outbox.wait()
        linger = min(self._world_size * LINGER_SECONDS_PER_RANK, LONGEST_LINGER_SECONDS)
        if linger >= SHORTEST_LINGER_SECONDS and self.outbox.size < BATCH_BYTES // 2:
            await asyncio.sleep(linger)
        return await self.outbox.take()

    def deliver(self, messages: Iterable[pb.CoordinatorMessage]) -> None:
        for message in messages:
            if (route := self.routes.get(message.worker)) is None:
                continue
            if route.inbox.size > MAX_ANSWER_BYTES:
                # If we ended only this worker's stream, the coordinator would never hear of that.
                self.end(
                    CallEnding.unavailable("a worker stopped reading, so the sidecar reconnects")
                )
                return
            route.inbox.put(message)

    def detach(self, inbox: _Inbox) -> None:
        """A local stream is over. Unless the sidecar ended it, its remaining workers have died."""
        if not self.ended.done():
            loop = asyncio.get_running_loop()
            self._vanished[inbox] = loop.call_later(RETURN_SECONDS, self._report_dead, inbox)

    def finish(self) -> None:
        """Close the outbox, after the deaths that are still to be reported."""
        for inbox in list(self._vanished):
            self._report_dead(inbox)
        self.outbox.close()

    def _report_dead(self, inbox: _Inbox) -> None:
        self._vanished.pop(inbox).cancel()
        dead = [worker for worker, route in self.routes.items() if route.inbox is inbox]
        goodbye = pb.Goodbye(died=True)
        self.send([pb.WorkerMessage(worker=worker, goodbye=goodbye) for worker in dead], inbox)


class Relay:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._upstream = _Upstream()
        self._stopping = False

    @property
    def workers(self) -> int:
        return len(self._upstream.routes)

    async def work(self, requests: AsyncIterator[bytes], context: Context) -> None:
        """Serve one local `Work` stream."""
        upstream = self._upstream
        upstream.wanted.set()
        inbox: _Inbox = _Queue()
        reading = asyncio.create_task(_read_local(requests, upstream, inbox))
        writing = asyncio.create_task(_write_local(context, inbox))
        try:
            await upstream.wait(reading)
            ending = upstream.ended.result() if upstream.ended.done() else reading.result()
            reading.cancel()
            inbox.close()
            # An answer that came before the end, such as a dismissal, is still worth having.
            await asyncio.wait([writing], timeout=FLUSH_SECONDS)
        finally:
            reading.cancel()
            writing.cancel()
            upstream.detach(inbox)
        if ending is not None:
            await ending.abort(context)

    async def run(self) -> None:
        """Keep a stream to the leader open, even while no worker needs it, until `stop`."""
        reported = 0.0
        while not self._stopping:
            upstream, began = self._upstream, time.monotonic()
            pause = await self._run_upstream(upstream)
            if self._stopping:
                return
            self._upstream = _Upstream()
            ending, now = upstream.ended.result(), time.monotonic()
            # An outage is a quick run of failures: one line now and then says enough.
            if now - began > 2 or now - reported > 30:
                log.warning("%s", ending.error)
                reported = now
            if ending.is_refusal:
                await self._upstream.wanted.wait()
            await asyncio.sleep(pause)

    def stop(self) -> None:
        """End the local streams. `run` returns once what they sent has gone upstream."""
        self._stopping = True
        self._upstream.end(CallEnding.unavailable("the sidecar is stopping"))
        self._upstream.finish()
        self._upstream.wanted.set()

    async def _run_upstream(self, upstream: _Upstream) -> float:
        """Run `upstream` to its end. Returns the seconds to pause before the next one."""
        began = time.monotonic()
        async with self._dialer.aio_channel() as channel:
            stub: Any = CoordinatorStub(channel)  # The stub's type hints lack call.write().
            call: _Call = stub.Work(metadata=self._dialer.metadata())
            writing = asyncio.create_task(_write_upstream(call, upstream))
            reading = asyncio.create_task(_read_upstream(call, upstream))
            await upstream.wait(reading)
            if self._stopping:
                await asyncio.wait([reading], timeout=FLUSH_SECONDS)
            writing.cancel()
            reading.cancel()
            if upstream.ended.done():
                return 0.0
            ending, pause = explain_failure(
                self._dialer, reading.result(), time.monotonic() - began
            )
            upstream.end(ending)
            return pause


_Call = grpc.aio.StreamStreamCall[pb.WorkerBatch, pb.CoordinatorBatch]


async def _read_local(
    requests: AsyncIterator[bytes], upstream: _Upstream, inbox: _Inbox
) -> CallEnding | None:
    async for data in requests:
        try:
            upstream.send(pb.WorkerBatch.FromString(data).messages, inbox)
        except DecodeError:
            error = InvalidConfigError("the sidecar got a message that is no WorkerBatch")
            return CallEnding(grpc.StatusCode.INVALID_ARGUMENT, error)
        await upstream.outbox.wait_for_room()
    return None


async def _write_local(context: Context, inbox: _Inbox) -> None:
    # A write fails when the worker is gone, which the reading side sees too.
    with contextlib.suppress(grpc.aio.BaseError, grpc.aio.InternalError):
        while messages := await inbox.take():
            await context.write(pb.CoordinatorBatch(messages=messages).SerializeToString())


async def _write_upstream(call: _Call, upstream: _Upstream) -> None:
    # A write that races with a refusal or a redirect makes grpc.aio report "Internal error"
    # instead, so first let the coordinator answer: with those, or with its headers.
    headers = asyncio.create_task(call.initial_metadata())
    await asyncio.wait([headers], timeout=ACCEPT_SECONDS)
    # A write fails when the call has, and the reading side gets its status.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while messages := await upstream.next_batch():
            await call.write(pb.WorkerBatch(messages=messages))
        await call.done_writing()


async def _read_upstream(call: _Call, upstream: _Upstream) -> grpc.aio.AioRpcError:
    try:
        async for batch in call:
            upstream.deliver(batch.messages)
    except grpc.aio.AioRpcError as error:
        return error
    nothing = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(
        grpc.StatusCode.UNAVAILABLE, nothing, nothing, "it ended the stream"
    )
