"""One Work stream: its queue of answers, and how it ends."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Container

from meshkeeper_proto import wire
from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.messages import MeshReply, ToWorker
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from .core.state import Link

_BATCH_MESSAGES = 512
_BATCH_BYTES = 1 << 20
_QUEUED_PER_STREAM = 4096
_QUEUED_PER_WORKER = 64


class Stream(Link):
    __slots__ = ("_queue", "_write", "_writer", "ended")

    def __init__(
        self, scope: Container[str] | None, write: Callable[[pb.CoordinatorBatch], Awaitable[None]]
    ) -> None:
        super().__init__(scope)
        self.ended: asyncio.Future[MeshkeeperError | None]
        self.ended = asyncio.get_running_loop().create_future()
        self._write = write
        self._queue: deque[tuple[int, ToWorker]] = deque()
        self._writer: asyncio.Task[None] | None = None

    def send(self, worker: int, message: ToWorker) -> None:
        """Never blocks: a client that stops reading loses its stream instead."""
        if self.ended.done():
            return
        self._queue.append((worker, message))
        if len(self._queue) > _QUEUED_PER_STREAM + _QUEUED_PER_WORKER * len(self.workers):
            self.end(CoordinatorUnavailableError("the client stopped reading its answers"))
        elif self._writer is None:
            self._writer = asyncio.create_task(self._drain())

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
        for _ in range(min(len(self._queue), _BATCH_MESSAGES)):
            worker, message = self._queue.popleft()
            wire.write_to_worker(worker, message, batch.messages.add())
            # Only a mesh with listed ranks can be large.
            listed = isinstance(message, MeshReply) and message.mesh.mesh.ranks
            if listed and batch.ByteSize() > _BATCH_BYTES:
                break
        return batch
