"""One term of leadership: runs the core over a store, a clock and the workers' streams."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.ranks import format_ascending
from meshkeeper_proto.model.text import printable

from ..core.coordinator import Coordinator
from ..core.durable import JobRecord, Write
from ..core.events import Event, EventKind
from ..core.nodes.summaries import status_with_nodes
from ..core.state import Send, Stream, Timing
from ..core.wording import lines
from ..monitoring.metrics import Metrics, Reading
from ..store.base import LeadershipLostError, Store, StoreError
from . import records
from .gate import CommitGate
from .intake import Intake
from .streams import Pacer, WorkStream

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_LONGEST_LINE = 1000


class Term:
    def __init__(
        self, store: Store, metrics: Metrics, jobs: Iterable[JobRecord], timing: Timing
    ) -> None:
        self._epoch = time.time() - time.monotonic()
        self.core = Coordinator(jobs, self.now(), timing)
        self._store = store
        self._metrics = metrics
        self.intake = Intake(self.core, self.now, self._flush_soon)
        self._streams: set[WorkStream] = set()
        self._pacer = Pacer()
        self._gate = CommitGate(self._deliver)
        self._has_writes = asyncio.Event()
        self._order_waiters = WeakValueDictionary[str, asyncio.Event]()
        self._flush_due = False
        self._end_error: CoordinatorUnavailableError | None = None

    @classmethod
    async def start(
        cls, store: Store, metrics: Metrics, timing: Timing, meshes: Sequence[Mesh] = ()
    ) -> Term:
        """Load the store, and apply `meshes` before any request is handled."""
        jobs = await asyncio.to_thread(records.decode, await store.load())
        term = cls(store, metrics, jobs.values(), timing)
        term.core.apply(meshes, term.now())
        term.flush()
        return term

    def now(self) -> float:
        """Seconds since the Unix epoch, on a clock that never jumps."""
        return self._epoch + time.monotonic()

    async def run(self) -> None:
        """Serve until cancelled or deposed. Raises `StoreError` if the store can't be read."""
        loops = (self._tick(), self._write(), self._pacer.run(), self._store.deposed())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._end_error = CoordinatorUnavailableError("this coordinator has stopped leading")
            for task in tasks:
                task.cancel()
            self._gate.fail(self._end_error)
            for stream in self._streams:
                stream.end(self._end_error)
            for waiter in self._order_waiters.values():
                waiter.set()
            await asyncio.gather(*tasks, return_exceptions=True)

    # ---- Workers' streams

    def open(self, stream: WorkStream) -> None:
        self._streams.add(stream)
        if self._end_error:
            stream.end(self._end_error)

    def close(self, stream: WorkStream) -> None:
        stream.end()
        self._streams.discard(stream)
        if not self._end_error:
            self.intake.close(stream)

    # ---- Nodes' calls

    async def next_orders(self, job: str, seconds: float) -> None:
        """Return once the orders of the job's nodes may have changed, or after so long."""
        if not self._end_error:
            changed = self._order_waiters.setdefault(job, asyncio.Event())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed.wait(), seconds)
        if self._end_error:
            raise CoordinatorUnavailableError(*self._end_error.args)

    # ---- Operators

    async def recent_jobs(self) -> Reading:
        names, now = [*self.core.active, *self.core.idle], self.now()
        statuses = [status_with_nodes(self.core.view(name, now)) for name in names]
        goodput = {name: self.core.goodput(name, now) for name in names}
        hosts = self.core.view_hosts(now).troubled()
        return Reading(statuses, self.core.links_of(names, now), goodput, hosts)

    # ---- Effects

    async def settled(self, jobs: Container[str] | None = None) -> None:
        """Return once all that the core holds of these jobs, or of all, is durable."""
        if self._end_error or not self._store.leading():
            raise CoordinatorUnavailableError("this coordinator has stopped leading")
        self.flush()
        outcome: asyncio.Future[MeshkeeperError | None] = asyncio.get_running_loop().create_future()
        self._gate.when_durable(jobs, outcome.set_result)
        if error := await asyncio.shield(outcome):
            raise error

    def adopt(self, record: JobRecord, writes: Iterable[Write]) -> None:
        """Take in an imported job. `writes` turn what is stored of it into `record`."""
        self.flush()
        _end(self.core.restore(record, self.now()), f"{record.name} was imported")
        self._gate.submit(record.name, writes, [])
        self._has_writes.set()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Conclude the core's events so far, and queue their writes and answers."""
        self._flush_due = False
        if self._end_error:
            return
        for job, effects in self.core.take_effects().items():
            if effects.bug:
                log.error("the state of %s is rebuilt after a bug", job, exc_info=effects.bug)
                _end(effects.to_reconnect, "an internal error; see the server's log")
            for request, seconds in effects.latencies.items():
                self._metrics.observe_requests(request, seconds)
            for event in effects.events:
                _log(job, event)
            self._gate.submit(job, effects.writes, effects.sends)
            if effects.has_orders and (waiter := self._order_waiters.pop(job, None)):
                waiter.set()
        if self._gate.has_writes:
            self._has_writes.set()

    def _deliver(self, sends: list[Send]) -> None:
        if self._store.leading():
            streams: dict[WorkStream, None] = {}
            for send in sends:
                stream = send[0]
                assert isinstance(stream, WorkStream)
                stream.send(send)
                streams[stream] = None
            if sends and _is_behind(sends[0]):
                self._pacer.hold_back(streams, self.now())
            else:
                self._pacer.flush(streams)
        else:
            _end((stream for stream, _, _ in sends), "this coordinator's lease has run out")

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            behind = self.intake.jobs_behind
            self.core.on_tick(self.now(), behind)
            self._pacer.on_tick(self.now(), bool(behind))
            self.flush()

    async def _write(self) -> None:
        while await self._has_writes.wait():
            self._has_writes.clear()
            if self._gate.has_writes:
                await self._commit(self._gate.begin_commit())

    async def _commit(self, writes: dict[str, list[Write]]) -> None:
        batch = records.encode(writes)
        try:
            with self._metrics.store_seconds.time():
                await self._store.commit(batch)
        except StoreError as error:
            self._metrics.store_errors.inc()
            if isinstance(error, LeadershipLostError):
                raise
            await self._roll_back(error)
        else:
            self._gate.end_commit()

    async def _roll_back(self, cause: StoreError) -> None:
        """Forget what couldn't be stored, and all that followed from it, as a restart would."""
        log.error("a write failed, and its requests were refused: %s", cause)
        stored: dict[str, JobRecord] = {}
        while jobs := self._gate.jobs - stored.keys():
            for job in jobs:
                found = records.decode(await self._store.load(f"{job}/"))
                stored[job] = found.get(job) or JobRecord(job)
            self.flush()
        reason = f"the coordinator can't write to its store: {cause}"
        streams = self._gate.fail(CoordinatorUnavailableError(reason))
        for record in stored.values():
            streams |= self.core.restore(record, self.now())
        _end(streams, reason)


def _is_behind(send: Send) -> bool:
    stream, worker_id, _ = send
    worker = stream.workers.get(worker_id)
    return worker is not None and worker.job.is_behind


def _end(streams: Iterable[Stream], reason: str) -> None:
    """End the streams. Each of their workers reconnects, and sends its whole state again."""
    for stream in streams:
        assert isinstance(stream, WorkStream)
        stream.end(CoordinatorUnavailableError(reason))


def _log(job: str, event: Event) -> None:
    is_trouble = event.kind in (
        EventKind.LOST,
        EventKind.REFUSED,
        EventKind.BUILD_FAILED,
        EventKind.FAILED,
        EventKind.SLOW,
        EventKind.STALLED,
        EventKind.MISMATCH,
        EventKind.BLOCKED_BY_LOSS,
        EventKind.UNLINKED,
        EventKind.RESTARTED,
        EventKind.WAITING,
        EventKind.REPLACED,
    )
    fields = {
        "job": job,
        "event": event.kind.value,
        "generation": event.generation,
        "ranks": format_ascending(event.ranks),
    }
    text = printable(lines.decision(event), _LONGEST_LINE)
    log.log(
        logging.WARNING if is_trouble else logging.INFO,
        "%s %s",
        job,
        text,
        extra={"fields": fields},
    )
