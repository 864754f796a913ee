"""The real core, commit gate and record layout, on a slow simulated disk that outlives crashes."""

from meshkeeper_server.core.coordinator import Coordinator
from meshkeeper_server.core.state import Timing
from meshkeeper_server.leader import records
from meshkeeper_server.leader.gate import CommitGate
from tests.simulation.plans import JOB
from tests.support.accounts import check_writes

_TICK_SECONDS = 0.5


class Leader:
    def __init__(self, world):
        self.world = world
        self.disk = {}
        self.rosters = {}
        """The workers' ids of every generation that was ever stored."""
        self.formed = {}
        """The same, before any eviction."""
        self.latest = ()
        self.core = None
        self.started_at = 0.0
        self._streams = []
        self._gate = None
        self._committing = False

    def start(self):
        if self.core is None:
            self.core = Coordinator(self.stored().values(), self.world.clock.now, Timing())
            self._gate, self._committing = CommitGate(self._send), False
            self.started_at = self.world.clock.now
            generation = next(reversed(self.rosters), None)
            self.world.referee.on_new_leader(generation, self.world.workers_of(self.latest))
            self._tick(self.core)

    def crash(self, downtime, noticed_within):
        if self.core:
            self.core = None
            for stream in self._streams:
                stream.cut(noticed_within)
            self._streams = []
            self.world.clock.after(downtime, self.start)

    def stored(self):
        return records.decode(self.disk)

    def write(self, batch):
        self.disk = {k: v for k, v in self.disk.items() if not k.startswith(batch.drop)}
        self.disk.update(batch.put)
        for record in records.decode(batch.put).values():
            if roster := record.roster:
                before, self.latest = self.latest, roster.workers
                self.rosters[roster.id] = roster.workers
                self.formed.setdefault(roster.id, roster.workers)
                self.world.launcher.on_generation(
                    *map(self.world.workers_of, (self.latest, before))
                )

    def accept(self, stream):
        self._streams.append(stream)

    def receive(self, stream, message):
        if stream.core is self.core:
            now = self.world.clock.now
            self.world.referee.on_message(stream, message)
            self.core.on_message(stream, stream.worker.session.worker_id, message, now)
            self._flush()
            self.world.referee.after_message(stream, message)

    def lose(self, stream):
        if stream.core is self.core:
            self.world.referee.on_disconnect(stream)
            workers = list(reversed(stream.workers.values()))
            self.core.on_disconnect(stream, workers, self.world.clock.now)
            self._flush()

    def apply(self, mesh, acknowledge):
        if self.core:
            ((version, _),) = self.core.apply([mesh], self.world.clock.now)
            self._flush()
            self._gate.when_durable({mesh.job}, lambda _: acknowledge(version))

    def evict(self, rank):
        if self.core:
            self.core.evict(JOB, rank, 0, self.world.clock.now)
            self._flush()

    def _tick(self, core):
        if core is self.core:
            core.on_tick(self.world.clock.now)
            self._flush()
            self.world.clock.after(_TICK_SECONDS, self._tick, core)

    def _flush(self):
        for job, effects in self.core.take_effects().items():
            self.world.referee.on_effects(effects)
            check_writes(effects.writes, self.world.clock.now)
            self._gate.submit(job, effects.writes, effects.sends)
        if self._gate.has_writes and not self._committing:
            self._committing = True
            # A crash can come before the write, or between it and its answers.
            landed = self.world.delay()
            self._later(landed, self.write, records.encode(self._gate.begin_commit()))
            self._later(landed + self.world.delay(), self._end_commit)

    def _end_commit(self):
        self._committing = False
        self._gate.end_commit()
        self._flush()

    def _later(self, delay, action, *arguments):
        core = self.core
        self.world.clock.after(delay, lambda: core is self.core and action(*arguments))

    def _send(self, sends):
        for stream, _, message in sends:
            stream.down(message)
