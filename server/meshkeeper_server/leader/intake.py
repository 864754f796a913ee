"""Takes the workers' batches to the core, so that no job's messages hold up another job."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_SHARED_WORLD_SIZE, MAX_WORLD_SIZE
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.links import LinkState
from meshkeeper_proto.protocol.reader import QUICK_RANKS, CostlyMessage, WorkerReader
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.coordinator import Coordinator
from ..core.garbage import drop_frames
from ..core.groups.members import count_unspelt, spell_out
from ..core.state import Worker
from ..core.wording import errors
from .fairness import FairQueue
from .streams import WorkStream

log = logging.getLogger(__name__)

Reading = Future[Any]

_LONG_BYTES = 32 << 10
"""A message that is longer may take more than a few milliseconds to read."""
_BEHIND_SECONDS = 0.5
_CLOSED_AT_ONCE = 256
_NEED_A_SEAT = ("acquire", "mesh", "report", "progress")

# One thread, since each more would take its share of the GIL from the event loop.
_costly_reads = ThreadPoolExecutor(1, "costly-reads")


class Intake:
    def __init__(
        self, core: Coordinator, clock: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self._core, self._clock, self._on_change = core, clock, on_change
        self._reader = WorkerReader()
        self._queue: FairQueue[Reading] = FairQueue()
        self._finishing: set[str] = set()
        self._oversized_jobs: set[str] = set()

    @property
    def jobs_behind(self) -> set[str]:
        """Their workers may have spoken, and not been heard yet."""
        return self._queue.behind_by(_BEHIND_SECONDS)

    async def receive(self, stream: WorkStream, data: bytes) -> None:
        """Return when the batch is handled. It waits as bytes, which take far less memory."""
        steps = self._handle(stream, data)
        while reading := await self._queue.run(lambda: _job_of(stream, data), steps):
            with suppress(Exception):  # The steps take the outcome from `reading`.
                await asyncio.wrap_future(reading)

    def close(self, stream: WorkStream) -> None:
        """A sidecar's few workers depart at once, but nothing limits how many a stream has."""
        workers = list(stream.workers.values())

        def steps() -> Iterator[None]:
            while stream.workers:
                if not workers:  # A Hello that was still unfinished may have added one.
                    workers.extend(stream.workers.values())
                some = [workers.pop() for _ in workers[-_CLOSED_AT_ONCE:]]
                yield from self._finish(*_jobs_of(some))
                self._core.on_disconnect(stream, some, self._clock())
                self._on_change()
                yield None

        if len(workers) > _CLOSED_AT_ONCE:
            self._queue.add(workers[-1].job.name, steps())
        elif job := next(filter(self._core.is_unfinished, _jobs_of(workers)), None):
            self._queue.add(job, steps())
        else:
            next(steps(), None)

    def finish_soon(self, job: str) -> None:
        """Do the rest of the job's last event, in its turns. Its next message would do that too."""

        def steps() -> Iterator[None]:
            yield from self._finish(job)
            self._finishing.remove(job)

        if job not in self._finishing:
            self._finishing.add(job)
            self._queue.add(job, steps())

    def _finish(self, *jobs: str) -> Iterator[None]:
        """Until none is unfinished: one may begin another event while the next takes its steps."""
        while job := next(filter(self._core.is_unfinished, jobs), None):
            self._core.carry_on(job, self._clock())
            self._on_change()
            yield None

    def _handle(self, stream: WorkStream, data: bytes) -> Iterator[Reading | None]:
        """Yields after each message, and yields each reading that it has to wait for."""
        reader, is_long = self._reader.for_batch(), len(data) > _LONG_BYTES
        for envelope in pb.WorkerBatch.FromString(data).messages:
            if stream.ended.done():
                return
            is_costly = is_long and envelope.ByteSize() > _LONG_BYTES
            yield from self._hear(stream, reader, envelope, is_costly)
            yield None

    def _hear(
        self, stream: WorkStream, reader: WorkerReader, envelope: pb.WorkerMessage, is_costly: bool
    ) -> Iterator[Reading | None]:
        message, members = None, None
        try:
            try:
                if _is_worth_reading(stream, envelope.worker, envelope.WhichOneof("body")):
                    if is_costly:
                        raise CostlyMessage(0)
                    message = reader.read(envelope, quickly=True)
                    # The reader remembers a list for longer than its members are kept.
                    if count_unspelt(each.ranks for each in _identities(message)) > QUICK_RANKS:
                        message = None
                        raise CostlyMessage(0)
            except CostlyMessage as costly:
                most = self._longest_allowed(stream, envelope)
                if costly.longest > most:
                    raise errors.list_too_long(costly.longest, most) from None
                reading = _costly_reads.submit(_read_slowly, reader, envelope, most)
                yield reading
                if not stream.ended.done():
                    message, members = reading.result()
            if message:
                job = yield from self._tell_core(stream, envelope.worker, message)
                if members is not None:  # They are kept until the last step that needs them.
                    yield from self._finish(job)
        except MeshkeeperError as error:
            _refuse(stream, envelope.worker, envelope, error)

    def _tell_core(
        self, stream: WorkStream, worker_id: int, message: m.FromWorker
    ) -> Generator[None, None, str]:
        """Returns the name of the worker's job."""
        if stream.quota:
            yield from (None for _ in self._core.count_usage(stream.quota))
        if worker := stream.workers.get(worker_id):
            job = worker.job.name
        else:
            job = message.claim.job if isinstance(message, m.Hello) else ""
        if isinstance(message, LinkState):
            yield from self._finish(job, *message.definition.jobs)
        elif self._core.is_unfinished(job):
            yield from self._finish(job)
        if worker is None and isinstance(message, m.Hello) and not stream.ended.done():
            self._core.prepare_for(stream, worker_id, message, self._clock())
            yield from self._finish(job)
        if not stream.ended.done():
            self._core.on_message(stream, worker_id, message, self._clock())
            self._on_change()
            if isinstance(message, m.Hello) and message.claim.world_size > MAX_SHARED_WORLD_SIZE:
                self._warn_of_size(message.claim)
        return job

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
        if self._core.may_have_run(hello.job, hello.generation, hello.generation_number):
            return hello.world_size
        hello.report.ClearField("groups")
        return MAX_WORLD_SIZE


def _read_slowly(
    reader: WorkerReader, envelope: pb.WorkerMessage, longest: int
) -> tuple[m.FromWorker | None, list[object]]:
    """The message, and its groups' members, which the core would else spell out on the loop."""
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


def _refuse(
    stream: WorkStream, worker_id: int, envelope: pb.WorkerMessage, error: MeshkeeperError
) -> None:
    drop_frames(error)
    if not envelope.HasField("progress"):  # Watching must never dismiss a worker.
        request = envelope.acquire.request or envelope.mesh.request or m.DISMISSED
        stream.send((stream, worker_id, m.Failure(request, error)))
        stream.flush()


def _is_worth_reading(stream: WorkStream, worker_id: int, kind: str | None) -> bool:
    if kind == "hello":
        return True
    worker = stream.workers.get(worker_id)
    if worker is None and kind in ("acquire", "mesh"):
        raise errors.not_joined()
    return worker is not None and (worker.generation is not None or kind not in _NEED_A_SEAT)


def _jobs_of(workers: Sequence[Worker]) -> set[str]:
    return {worker.job.name for worker in workers}


def _job_of(stream: WorkStream, data: bytes) -> str:
    """A sidecar's stream may carry several jobs, and then its first counts."""
    for worker in stream.workers.values():
        return worker.job.name
    first = pb.WorkerBatch.FromString(data).messages[:1]
    return first[0].hello.job if first else ""
