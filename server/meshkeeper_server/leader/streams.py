"""Work streams: their queues of answers, when those are written, and how a stream ends."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Container

from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.protocol.messages import Grants, MeshReply
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.state import Send, Stream

_BATCH_MESSAGES = 512
_BATCH_BYTES = 1 << 20
_QUEUED_PER_STREAM = 4096
_QUEUED_PER_WORKER = 64
_WAVE_STREAMS = 128
_WAVE_SECONDS = 0.5
_HOLD_SECONDS = 3.0


class WorkStream(Stream):
    __slots__ = ("_queue", "_write", "_writer", "ended")

    def __init__(
        self, scope: Container[str] | None, write: Callable[[pb.CoordinatorBatch], Awaitable[None]]
    ) -> None:
        super().__init__(scope)
        self.ended: asyncio.Future[MeshkeeperError | None]
        self.ended = asyncio.get_running_loop().create_future()
        self._write = write
        self._queue: list[Send] = []
        self._writer: asyncio.Task[None] | None = None

    def send(self, send: Send) -> None:
        """Queue an answer for `flush`, without blocking. A client that stops reading is cut off."""
        if self.ended.done():
            return
        self._queue.append(send)
        if len(self._queue) > _QUEUED_PER_STREAM + _QUEUED_PER_WORKER * len(self.workers):
            self.end(CoordinatorUnavailableError("the client stopped reading its answers"))

    @property
    def has_grants_to_come(self) -> bool:
        """Whether only grants are queued, and more will follow once their job's backlog is read."""
        awaits = any(worker.request and worker.job.is_behind for worker in self.workers.values())
        return awaits and all(isinstance(message, Grants) for _, _, message in self._queue)

    def flush(self) -> asyncio.Task[None]:
        self._writer = self._writer or asyncio.create_task(self._drain())
        return self._writer

    def end(self, error: MeshkeeperError | None = None) -> None:
        self._queue.clear()
        if not self.ended.done():
            self.ended.set_result(error)

    async def _drain(self) -> None:
        try:
            while self._queue:
                await self._write(self._next_batch())
        except Exception:  # gRPC has several unrelated errors for a peer that has gone.
            self.end()
        finally:
            self._writer = None

    def _next_batch(self) -> pb.CoordinatorBatch:
        batch = pb.CoordinatorBatch()
        for _, worker, message in self._queue[:_BATCH_MESSAGES]:
            wire.write_to_worker(worker, message, batch.messages.add())
            # Only a mesh with listed ranks can be large.
            listed = isinstance(message, MeshReply) and message.mesh.mesh.ranks
            if listed and batch.ByteSize() > _BATCH_BYTES:
                break
        del self._queue[: len(batch.messages)]
        return batch


class Pacer:
    """Limits how many streams are written to at once, to bound the memory of a huge job.

    gRPC reports every finished read and write in one queue, which a huge job fills for seconds. If
    all its streams were written to together, each would hold an encoded batch for that long.
    """

    def __init__(self) -> None:
        self._due: deque[WorkStream] = deque()
        self._has_due = asyncio.Event()
        self._held_back: dict[WorkStream, None] = {}
        self._hold_until = 0.0

    def hold_back(self, streams: dict[WorkStream, None], now: float) -> None:
        """Delay the answers of a job with a backlog, so that many of them share each write."""
        if not self._held_back:
            self._hold_until = now + _HOLD_SECONDS
        self._held_back |= streams

    def on_tick(self, now: float, any_behind: bool) -> None:
        if now >= self._hold_until or not any_behind:
            # A mesh's dims are granted in waves, each of which reaches every stream.
            held, self._hold_until = self._held_back, now + _HOLD_SECONDS
            self._held_back = {stream: None for stream in held if stream.has_grants_to_come}
            self.flush([stream for stream in held if stream not in self._held_back])

    def flush(self, streams: Collection[WorkStream]) -> None:
        if len(streams) > _WAVE_STREAMS:
            self._due += streams
            self._has_due.set()
        else:
            for stream in streams:
                stream.flush()

    async def run(self) -> None:
        while await self._has_due.wait():
            self._has_due.clear()
            while count := min(len(self._due), _WAVE_STREAMS):
                wave = [self._due.popleft().flush() for _ in range(count)]
                # A client that doesn't read must not hold up the rest.
                await asyncio.wait(wave, timeout=_WAVE_SECONDS)
