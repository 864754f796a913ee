"""The core's one entry point: routes each event to its job, and collects the effects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import chain

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.mesh import Mesh, MeshVersion, Template
from meshkeeper_proto.model.text import job_of
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.links import LinkState
from meshkeeper_proto.v1.goodput_pb2 import Goodput
from meshkeeper_proto.v1.nodes_pb2 import NodeState, NodeSummary, Orders

from . import review
from .catalog import definitions, names
from .catalog.quotas import Ledger
from .catalog.templates import Templates
from .durable import CLUSTER, TEMPLATES, DropJob, DropMesh, JobRecord, Write
from .facts.diagnosis import Diagnosis
from .facts.link_status import LinkStatus
from .garbage import drop_frames
from .goodput import account
from .goodput.bookkeepers import Bookkeepers
from .goodput.host_summaries import HostView
from .groups import deadlock, grants, waits
from .hosts import Hosts
from .links.board import LinkBoard, forget_links_of
from .links.state import Directory
from .membership import eviction, joining, lobby_waits, presence, suspects
from .node_state import Node
from .nodes import attendance, orders, rounds, summaries
from .state import Effects, Job, Quota, Stream, Timing, Worker
from .status import timeline
from .watching.across_links import follow
from .watching.steps import Steps
from .watching.watches import Watches
from .wording import errors, lines

IDLE_JOBS_KEPT = 128
"""How many finished jobs keep their last errors and their counters."""

_STALL_SECONDS = 1.0
_BYTES_PER_JOB = 60


class Coordinator:
    def __init__(self, records: Iterable[JobRecord], now: float, timing: Timing) -> None:
        self.records: dict[str, JobRecord] = {}
        """Every job that has something stored."""
        self.active: dict[str, Job] = {}
        self.idle: dict[str, Job] = {}
        """Jobs without workers that keep their history. The one that ended last comes last."""
        self._touched: dict[str, Job] = {}
        """The jobs that events have changed since `take_effects` was last called."""
        self.links = LinkBoard()
        self._watches = Watches(self.links, self.directory)
        self.templates = Templates()
        self.hosts = Hosts()
        self._bookkeepers = Bookkeepers(self._watches, self.hosts)
        self._ledger = Ledger(self.records, self.active)
        self._suggestions: dict[object, list[str]] = {}
        self._timing = timing
        self._last_tick, self._patient_until = now, 0.0
        for record in records:
            self.restore(record, now)
        for name, record in self.records.items():
            if record.account and record.account.is_open:
                self._bookkeepers.take_over(self._job(name, now))

    # ---- Workers

    def on_message(self, stream: Stream, worker_id: int, message: m.FromWorker, now: float) -> None:
        """Raises a `MeshkeeperError` for a Hello or Report that the stream had no right to send."""
        worker = stream.workers.get(worker_id)
        if isinstance(message, m.Hello):
            if worker and not _is_same_claim(worker, message):
                raise errors.changed_claim(worker.claim)
            if not _allows(stream.scope, message.claim.job):
                raise errors.no_access(message.claim.job)
            self._on_hello(self._job(message.claim.job, now), stream, worker_id, message)
        elif worker:
            job = self._job(worker.job.name, now)
            try:
                self._dispatch(job, worker, message)
            except MeshkeeperError as error:
                if not isinstance(message, m.Acquire | m.MeshRequest):
                    raise
                drop_frames(error)
                job.refuse(worker, message.request, error)

    def on_disconnect(self, stream: Stream, workers: Iterable[Worker], now: float) -> None:
        for worker in workers:
            job = self._job(worker.job.name, now)
            # The worker may have moved to another stream, or a bug may have reset its job.
            if worker.id in stream.workers:
                worker.changed_at = now
                self._run_rule(job, presence.on_disconnect, worker)
            stream.workers.pop(worker.id, None)

    def on_tick(self, now: float, behind: Container[str] = ()) -> None:
        """Call this several times a second. Jobs that are `behind` have unread messages."""
        if now - self._last_tick > _STALL_SECONDS:  # Nobody could have reconnected meanwhile.
            self._patient_until = now + self._timing.reconnect_grace
        if now - self._last_tick > self._timing.reconnect_grace:
            for name in self.active:
                self._bookkeepers.of(self._job(name, now)).note_unseen(self._last_tick)
        self._last_tick = now
        self._bookkeepers.on_tick(now)
        for job in list(self.active.values()):
            self._tick(job, now, job.name in behind)
        self._suggestions = {}
        self._watches.drop_ended(self.active)
        self.templates.on_tick()
        self.links.on_tick(self.directory(now))

    def _tick(self, job: Job, now: float, is_behind: bool) -> None:
        job.is_behind = is_behind
        if (generation := job.generation) and generation.disconnected:
            grace = self._timing.reconnect_grace
            generation.be_patient(now + grace if is_behind else self._patient_until)
            self._run_rule(self._job(job.name, now), presence.expire, generation)
        if job.unreviewed or job.journal or job.nodes.by_id:
            self._job(job.name, now)
        job = self.find(job.name) or job  # After a bug, the job is a new object.
        if not is_behind and (watch := self._watches.with_work(job, now)):
            self._run_rule(self._job(job.name, now), lambda _: watch.on_tick())

    def take_effects(self) -> dict[str, Effects]:
        """Conclude the events so far. Returns what must be stored and sent, by job."""
        effects: dict[str, Effects] = {}
        if writes := self.templates.take_writes():
            effects[TEMPLATES] = Effects(writes)
        if writes := self.hosts.take_writes():
            effects[CLUSTER] = Effects(writes)
        for job in list(self._touched.values()):
            if rounds.is_due(job):  # First, so that it sees a generation that is about to end.
                self._run_rule(job, rounds.review, self._watches.last_operation_at(job))
        for job in list(self._touched.values()):
            if review.is_due(job):
                self._run_rule(job, review.review)
        for job in list(self._touched.values()):
            if job.journal:
                job.effects.events = job.journal.take(job.now, held_too=not job.in_use)
            self._run_rule(job, self._bookkeepers.update)
        for name, job in self._touched.items():
            if job.effects.events:
                timeline.enter(job, job.effects.events)
            due = job.effects
            if due.writes or due.sends or due.events or due.has_orders or due.bug:
                effects[name] = job.take_effects()
            self._update_indexes(job)
        self._touched = {}
        return effects

    def restore(self, record: JobRecord, now: float) -> set[Stream]:
        """Go back to what is stored of a job. Returns the streams whose workers must reconnect."""
        streams: set[Stream] = set()
        if record.name == TEMPLATES:
            self.templates.record = record
            return streams
        if record.name == CLUSTER:
            self.hosts.record = record
            return streams
        job = self._new_job(record, now)
        if old := self.find(record.name):
            job.history, job.scope = old.history, old.scope
            job.nodes.by_id, job.nodes.since = old.nodes.by_id, now  # Their calls are still open.
            streams.update(stream for stream, _, _ in old.effects.sends)
            for worker in [
                *old.newcomers.values(),
                *old.spares.values(),
                *(old.generation.seats if old.generation else ()),
            ]:
                if worker.stream:
                    streams.add(worker.stream)
                    worker.stream.workers.pop(worker.id, None)
        self._touched.pop(record.name, None)
        if record.roster and record.is_running:
            presence.reopen(job, record.roster)
        if old or job.generation:
            self._update_indexes(job)
        elif record.activity:
            self.records[record.name] = record
            self._ledger.note(job)
            self.hosts.note(record)
        return streams

    def add_to(self, name: str, writes: Iterable[Write], now: float) -> None:
        """Give a stored job what it lacks. Its workers notice nothing."""
        job = self._job(name, now)
        for write in writes:
            job.write(write)

    def _run_rule(self, job: Job, rule: Callable[..., None], *arguments: object) -> None:
        """A bug in one job must not stop the others, so it resets the job to what is stored."""
        try:
            rule(job, *arguments)
        except Exception as bug:
            streams = self.restore(job.record, job.now) | job.effects.to_reconnect
            fresh = self._job(job.name, job.now)
            fresh.effects = Effects(job.effects.writes, bug=bug, to_reconnect=streams)

    def may_have_run(self, name: str, generation: str, number: int) -> bool:
        """Whether a worker that names this generation may get a seat in it."""
        record = self.records.get(name)
        roster = record.roster if record else None
        is_newer = record is not None and number > (roster.number if roster else 0)
        return is_newer or (roster is not None and roster.id == generation)

    @property
    def worker_count(self) -> int:
        """How many workers the core keeps state for."""
        return sum(job.worker_count for job in self.active.values())

    @property
    def stored_bytes(self) -> int:
        """About how much the records in memory stand for, their jobs' own keys included."""
        return sum(record.size + _BYTES_PER_JOB for record in self.records.values())

    # ---- Nodes

    def on_node_call(
        self, state: NodeState, quota: Quota | None, now: float, scope: Container[str] | None = None
    ) -> Node:
        job = self._job(state.job, now)
        job.scope = scope
        launch = job.record.launch
        if quota and not (launch and launch.round.launch == state.round.launch):
            self._ledger.admit_ranks(quota, job, state.terms.max_nodes * state.workers)
        return attendance.on_call(job, state)

    def on_node_call_end(self, node: Node, now: float) -> None:
        attendance.on_call_end(node, now)

    def orders_for(self, name: str, node: Node, now: float) -> Orders:
        return orders.orders_for(self._job(name, now), node)

    def awaited_by(self, name: str, node: Node, now: float) -> str:
        return orders.awaited(self._job(name, now), node)

    def drain(
        self, name: str, host: str, now: float, scope: Container[str] | None = None
    ) -> list[NodeSummary]:
        self.view(name, now, scope)
        job = self._job(name, now)
        return [summaries.summary_of(job, node) for node in attendance.drain(job, host)]

    # ---- Operators

    def find(self, name: str) -> Job | None:
        """A job's soft state, if it has any."""
        return self.active.get(name) or self.idle.get(name) or self._touched.get(name)

    def knows(self, name: str) -> bool:
        return name in self.records or self.find(name) is not None

    def with_links(self, names: Iterable[str]) -> list[str]:
        live, records = self.links.jobs, self.records
        return [name for name in names if name in live or (name in records and records[name].links)]

    def view(self, name: str, now: float, scope: Container[str] | None = None) -> Job:
        """Find a job for reading only. A job that is merely stored gets no soft state from this."""
        job = self.find(name)
        if job is None and name not in self.records:
            raise errors.no_such_job(name, self._nearest("job", name, scope, self._visible(scope)))
        job = job or self._new_job(self.records[name], now)
        job.now = now
        return job

    def directory(self, now: float) -> Directory:
        def find(name: str) -> Job | None:
            job = self.find(name)
            return job or (self.view(name, now) if name in self.records else None)

        return Directory(now, find, lambda name: self._job(name, now))

    def links_of(
        self, jobs: Iterable[str], now: float, scope: Container[str] | None = None
    ) -> list[LinkStatus]:
        records = [self.records.get(name) or self.view(name, now, scope).record for name in jobs]
        return self.links.statuses(self.directory(now), records, scope)

    def follow_links(
        self, job: Job, now: Callable[[], float], scope: Container[str] | None
    ) -> Steps[Diagnosis | None]:
        """The caller lets time pass between the steps, so that workers can answer."""
        return follow(job, scope, lambda: self.directory(now()), self.links, self._watches)

    def mesh(self, name: str, scope: Container[str] | None = None) -> MeshVersion:
        """Find the latest version of a mesh."""
        # A job's first write reaches `records` only with its effects.
        job = self.find(job_of(name))
        record = job.record if job else self.records.get(job_of(name))
        if record and name in record.meshes:
            return record.meshes[name]
        own = record.meshes if record else ()
        others = (mesh for job in self._visible(scope) for mesh in self.records[job].meshes)
        raise errors.no_such_mesh(name, self._nearest("mesh", name, scope, chain(own, others)))

    def _visible(self, scope: Container[str] | None) -> Iterable[str]:
        return (job for job in self.records if _allows(scope, job))

    def _nearest(
        self, kind: str, name: str, scope: Container[str] | None, known: Iterable[str]
    ) -> list[str]:
        """Every rank of a job misspells a name alike, so an answer is kept until the next tick."""
        key = kind, name, scope if isinstance(scope, Hashable) else id(scope)
        if key not in self._suggestions:
            self._suggestions[key] = names.nearest(name, known)
        return self._suggestions[key]

    def apply(
        self, meshes: Sequence[Mesh], now: float, quota: Quota | None = None
    ) -> list[tuple[MeshVersion, bool]]:
        """Returns the version of each mesh or template, and whether that is a new one."""
        for (_, name), count in Counter((mesh.kind, mesh.name) for mesh in meshes).items():
            if count > 1:
                raise errors.defined_twice(name)
        if quota:
            self._ledger.admit_apply(quota, meshes)
        return [
            self.templates.apply(mesh)
            if isinstance(mesh, Template)
            else definitions.apply(self._job(mesh.job, now), mesh)
            for mesh in meshes
        ]

    def delete_mesh(self, name: str, now: float, scope: Container[str] | None = None) -> None:
        self.mesh(name, scope)
        job = self._job(job_of(name), now)
        if job.generation and name in job.record.pins:
            raise errors.mesh_in_use(name, job.name)
        job.write(DropMesh(name))

    def delete_job(self, name: str, now: float, scope: Container[str] | None = None) -> None:
        job = self.view(name, now, scope)
        if job.in_use:
            raise errors.job_in_use(name)
        job = self._job(name, now)
        forget_links_of(self.directory(now), job.record)
        job.write(DropJob())
        job.deleted = True

    def evict(
        self, name: str, rank: int, generation: int, now: float, scope: Container[str] | None = None
    ) -> Worker:
        self.view(name, now, scope)
        return eviction.evict(self._job(name, now), rank, generation)

    def goodput(self, name: str, now: float, scope: Container[str] | None = None) -> Goodput:
        return account.as_of(self.view(name, now, scope).record.account, now).report()

    def view_hosts(self, now: float, scope: Container[str] | None = None) -> HostView:
        return HostView(self.hosts, self.records, self.active, scope, now)

    def cordon(self, host: str, is_cordoned: bool, now: float) -> None:
        self.hosts.set_cordon(host, is_cordoned, now)
        for job in self.active.values():  # One of them may have been waiting for the host.
            job.unreviewed = job.nodes.has_news = True

    # ---- Routing

    def _on_hello(self, job: Job, stream: Stream, worker_id: int, hello: m.Hello) -> None:
        job.scope = stream.scope
        worker = presence.on_hello(job, stream, worker_id, hello)
        if (attached := stream.workers.get(worker_id)) and attached.epoch == hello.epoch:
            attached.watched, attached.changed_at = hello.watched, job.now
        if worker and hello.join:
            try:
                if hello.join.mesh:
                    self._check_before_join(job, worker, hello.join.mesh)
                self._ledger.admit_launch(job, worker)
            except MeshkeeperError as error:
                drop_frames(error)
                job.refuse(worker, hello.join.request, error)
            else:
                joining.enter(job, worker, hello.join)

    def _check_before_join(self, job: Job, worker: Worker, name: str) -> None:
        stored = self._mesh_for(job, worker, name)
        # A replacement may inherit a pin, and only its generation can tell.
        if not (job.generation and name in job.record.pins):
            stored.mesh.fit(worker.claim.world_size)

    def _mesh_for(self, job: Job, worker: Worker, name: str) -> MeshVersion:
        if job_of(name) != job.name:
            nearest = self._nearest(job.name + "/", name, None, job.record.meshes)
            raise errors.no_such_mesh(name, nearest, own_job=job.name)
        return self.mesh(name, worker.stream.scope if worker.stream else ())

    def _dispatch(self, job: Job, worker: Worker, message: m.FromWorker) -> None:
        generation = worker.generation
        if isinstance(message, m.Goodbye):
            worker.changed_at = job.now
            presence.on_goodbye(job, worker, message.died)
        elif isinstance(message, m.Inquire):
            _on_inquire(job, worker, message)
        elif isinstance(message, LinkState):
            self.links.on_state(self.directory(job.now), job, worker, message)
        elif isinstance(message, m.Progress | m.Crash):
            self._watches.on_message(job, worker, message)
        elif generation is None or worker.stage.is_parked:
            return  # The worker was dismissed, or sent this before it left its generation.
        elif isinstance(message, m.Acquire):
            grants.check_wants(generation, worker, [identity for identity, _ in message.wants])
            self._ledger.admit_groups(job, worker, message)
            grants.on_acquire(job, generation, worker, message)
        elif isinstance(message, m.Confirm):
            suspects.on_confirm(job, generation, message)
        elif isinstance(message, m.Report):
            presence.on_report(job, generation, worker, message)
            if message.restored_age is not None:
                self._bookkeepers.of(job).note_restored(job.now - message.restored_age)
        elif isinstance(message, m.MeshRequest):
            if not (message.definition or message.template) or job_of(message.name) != job.name:
                self._mesh_for(job, worker, message.name)
            definitions.on_request(job, generation, worker, message, self.templates, self._ledger)

    def _job(self, name: str, now: float) -> Job:
        """Find or make the job that an event changes, and note that it will have effects."""
        job = self._touched.get(name)
        if job is None:
            job = self.find(name) or self._new_job(self.records.get(name) or JobRecord(name), now)
            self._touched[name] = job
        job.now = now
        return job

    def _new_job(self, record: JobRecord, now: float) -> Job:
        return Job(record, self._timing, now, self.hosts)

    def _update_indexes(self, job: Job) -> None:
        """List a changed job as stored, active or idle, and count it in the quotas."""
        name = job.name
        self._ledger.note(job)
        self.hosts.note(job.record)
        if job.record.activity:
            self.records[name] = job.record
        else:
            self.records.pop(name, None)
        self.idle.pop(name, None)
        if job.in_use:
            self.active[name] = job
            job.deleted = False
            return
        self.active.pop(name, None)
        if not job.deleted and (job.record.activity or job.history.errors):
            self.idle[name] = job
            if len(self.idle) > IDLE_JOBS_KEPT:
                del self.idle[next(iter(self.idle))]


def _is_same_claim(worker: Worker, hello: m.Hello) -> bool:
    """A Hello may cross the message that gives an elastic worker another rank, or none."""
    if worker.claim.spare or (worker.generation and worker.generation.elastic):
        return worker.claim.as_spare() == hello.claim.as_spare()
    return worker.claim == hello.claim


def _on_inquire(job: Job, worker: Worker, inquire: m.Inquire) -> None:
    if worker.offer and worker.offer.request == inquire.request and inquire.withdraw:
        worker.offer, job.unreviewed = None, True
    elif worker.join and worker.join.request == inquire.request:
        if inquire.withdraw:
            joining.withdraw(job, worker)
        else:
            text = lines.progress(job.name, lobby_waits.of_joiner(job, worker))
            job.send(worker, m.Waiting(inquire.request, text))
    elif worker.generation and worker.request and worker.request.id == inquire.request:
        if inquire.withdraw:
            deadlock.withdraw(job, worker.generation, worker)
        else:
            wait = waits.for_group(job, worker.generation, worker.request.head)
            job.send(worker, m.Waiting(inquire.request, lines.progress(job.name, wait)))


def _allows(scope: Container[str] | None, job: str) -> bool:
    return scope is None or job in scope
