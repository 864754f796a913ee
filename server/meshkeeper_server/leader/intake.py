"""Takes the workers' batches to the core, so that no job's messages hold up another job.

The jobs take turns, and a turn may end after any message. But a message of a few bytes can name
millions of ranks, which take seconds to check. Such a message is read in a thread, and only if the
sender's job is as large as the message's lists.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_SHARED_WORLD_SIZE, MAX_WORLD_SIZE
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.reader import CostlyMessage, WorkerReader
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.coordinator import Coordinator
from ..core.garbage import drop_frames
from ..core.groups.members import spell_out
from ..core.wording import errors
from .fairness import FairQueue
from .streams import WorkStream

log = logging.getLogger(__name__)

Reading = Future[Any]

_LONG_BYTES = 32 << 10
"""A message that is longer may take more than a few milliseconds to read."""
_BEHIND_SECONDS = 0.5
_KINDS_THAT_NEED_A_SEAT = ("acquire", "mesh", "report", "progress")

# There is one thread, since each further one would take its share of the GIL from the event loop.
_costly_reads = ThreadPoolExecutor(1, "costly-reads")


class Intake:
    def __init__(
        self, core: Coordinator, clock: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self._core, self._clock, self._on_change = core, clock, on_change
        self._reader = WorkerReader()
        self._queue: FairQueue[Reading] = FairQueue()
        self._oversized_jobs: set[str] = set()

    @property
    def jobs_behind(self) -> set[str]:
        """The jobs whose messages have been waiting to be read for a while."""
        return self._queue.behind_by(_BEHIND_SECONDS)

    async def receive(self, stream: WorkStream, data: bytes) -> None:
        """Return when the batch is handled. A batch waits as bytes, which take far less memory."""
        steps = self._handle(stream, data)
        while reading := await self._queue.run(lambda: _job_of(stream, data), steps):
            with suppress(Exception):  # `_handle` takes the outcome from `reading` itself.
                await asyncio.wrap_future(reading)

    def close(self, stream: WorkStream) -> None:
        self._core.on_disconnect(stream, list(stream.workers.values()), self._clock())
        self._on_change()

    def _handle(self, stream: WorkStream, data: bytes) -> Iterator[Reading | None]:
        """Yields after each message, and yields each reading that it has to wait for."""
        reader, is_long = self._reader.for_batch(), len(data) > _LONG_BYTES
        for envelope in pb.WorkerBatch.FromString(data).messages:
            if stream.ended.done():
                return
            try:
                if _is_worth_reading(stream, envelope):
                    try:
                        if is_long and envelope.ByteSize() > _LONG_BYTES:
                            raise CostlyMessage(0)
                        message = reader.read(envelope, quickly=True)
                    except CostlyMessage as costly:
                        yield (reading := self._read_in_thread(stream, reader, envelope, costly))
                        message, _ = reading.result()
                    if message and not stream.ended.done():
                        self._tell_core(stream, envelope.worker, message)
            except MeshkeeperError as error:
                _refuse(stream, envelope, error)
            yield None

    def _read_in_thread(
        self,
        stream: WorkStream,
        reader: WorkerReader,
        envelope: pb.WorkerMessage,
        costly: CostlyMessage,
    ) -> Reading:
        most = self._longest_allowed(stream, envelope)
        if costly.longest > most:
            raise errors.list_too_long(costly.longest, most) from None
        return _costly_reads.submit(_read_slowly, reader, envelope, most)

    def _tell_core(self, stream: WorkStream, worker_id: int, message: m.FromWorker) -> None:
        self._core.on_message(stream, worker_id, message, self._clock())
        self._on_change()
        if isinstance(message, m.Hello) and message.claim.world_size > MAX_SHARED_WORLD_SIZE:
            self._warn_of_size(message.claim)

    def _warn_of_size(self, claim: m.Claim) -> None:
        if claim.job not in self._oversized_jobs:
            self._oversized_jobs.add(claim.job)
            log.warning(
                "%s has %d ranks. A job of more than %d should have a coordinator of its own, "
                "since it delays the requests of other jobs.",
                claim.job,
                claim.world_size,
                MAX_SHARED_WORLD_SIZE,
                extra={"fields": {"job": claim.job, "event": "oversized"}},
            )

    def _longest_allowed(self, stream: WorkStream, envelope: pb.WorkerMessage) -> int:
        """Only a job that is as large as a rank list gets the work of reading that list."""
        if not envelope.HasField("hello"):
            worker = stream.workers.get(envelope.worker)
            return worker.claim.world_size if worker else 0
        hello = envelope.hello
        is_elastic = hello.HasField("terms")  # Its generation is adopted even if none is stored.
        if is_elastic or self._core.may_have_run(
            hello.job, hello.generation, hello.generation_number
        ):
            return hello.world_size
        hello.report.ClearField("groups")  # The worker gets no seat, so its groups don't count.
        return MAX_WORLD_SIZE


def _read_slowly(
    reader: WorkerReader, envelope: pb.WorkerMessage, longest: int
) -> tuple[m.FromWorker | None, list[object]]:
    """Also expands the members of the message's groups, which stay cached while they are kept."""
    try:
        message = reader.read(envelope, longest=longest)
    except CostlyMessage as costly:
        raise errors.list_too_long(costly.longest, longest) from None
    return message, spell_out(identity.ranks for identity in _identities(message))


def _identities(message: m.FromWorker | None) -> list[Identity]:
    if isinstance(message, m.Acquire | m.MeshRequest):
        return [identity for identity, _ in message.wants]
    report = message.report if isinstance(message, m.Hello) else message
    return [state.identity for state in report.groups] if isinstance(report, m.Report) else []


def _refuse(stream: WorkStream, envelope: pb.WorkerMessage, error: MeshkeeperError) -> None:
    drop_frames(error)
    if not envelope.HasField("progress"):  # Watching must never dismiss a worker.
        request = envelope.acquire.request or envelope.mesh.request or m.DISMISSED
        stream.send((stream, envelope.worker, m.Failure(request, error)))
        stream.flush()


def _is_worth_reading(stream: WorkStream, envelope: pb.WorkerMessage) -> bool:
    kind = envelope.WhichOneof("body")
    if kind == "hello":
        return True
    worker = stream.workers.get(envelope.worker)
    if worker is None and kind in ("acquire", "mesh"):
        raise errors.not_joined()
    if worker and kind == "progress" and worker.claim.watch_only:
        return True  # Only so is it known that a script hangs as it starts or exits.
    return worker is not None and bool(worker.generation or kind not in _KINDS_THAT_NEED_A_SEAT)


def _job_of(stream: WorkStream, data: bytes) -> str:
    """A sidecar's stream may carry several jobs, and then waits in the turns of the first."""
    for worker in stream.workers.values():
        return worker.job.name
    first = pb.WorkerBatch.FromString(data).messages[:1]
    return first[0].hello.job if first else ""
