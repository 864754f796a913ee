"""One schedule of an elastic job: deaths, freezes, evictions, spares and changes of leader."""

import math
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.protocol.messages import Claim
from meshkeeper_server.core.durable import EVICTED_WORKER, UNKNOWN_WORKER
from meshkeeper_server.leader import records
from tests.simulation.elastic import scenarios
from tests.simulation.elastic.referee import Referee
from tests.simulation.elastic.trainer import Trainer
from tests.simulation.events import Clock, check, run_schedule
from tests.simulation.leader import Leader
from tests.simulation.plans import JOB

_TIME_LIMIT = 1500.0
_HARMLESS = ("crash", "crash", "cut")
_HARMFUL = ("kill", "kill", "kill", "kill a spare", "kill a newcomer", "freeze", "evict")


@dataclass(frozen=True)
class Plan:
    mesh: Mesh
    size: int
    shrink_after: float | None
    min_world_size: int
    notices_deaths: bool
    via_wire: bool
    kind: str
    steps = 40
    timeout = 200.0
    group_timeout = 60.0

    @property
    def can_shrink(self):
        return self.shrink_after is not None and self.min_world_size == 1

    @property
    def slice_size(self):
        return -math.prod(self.mesh.shape)

    def place(self, rank, size):
        """A rank's coordinates outside the -1 dim."""
        place = []
        for dim in reversed(self.mesh.shape):
            rank, coordinate = divmod(rank, size // self.slice_size if dim == -1 else dim)
            place += [] if dim == -1 else [coordinate]
        return tuple(place)


class WipeableLeader(Leader):
    def wipe(self):
        self.crash(0.5, 1)
        self.disk = {}

    def write(self, batch):
        """A roster that was taken up on its workers' word has no ids, so this fills them in."""
        roster = next((r.roster for r in records.decode(batch.put).values() if r.roster), None)
        if roster is None or UNKNOWN_WORKER not in roster.workers:
            super().write(batch)
            return
        self.disk = {k: v for k, v in self.disk.items() if not k.startswith(batch.drop)}
        self.disk.update(batch.put)
        pairs = zip(roster.workers, self.formed[roster.id], strict=True)
        self.latest = tuple(id_ if id_ == EVICTED_WORKER else known for id_, known in pairs)


def simulate(seed, verbose=False, scenario=None):
    scenario = scenario or scenarios.ALL[seed % len(scenarios.ALL)]
    return run_schedule(World(seed, scenario), f"elastic seed {seed}, {scenario.__name__}", verbose)


class World:
    def __init__(self, seed, scenario):
        random = self.random = Random(seed)
        shape = random.choice(((-1,), (-1, 2), (-1, 2), (2, -1), (2, -1, 2)))
        size = -math.prod(shape) * random.randint(2, 3)
        self.plan = Plan(
            Mesh(JOB, tuple(Dim(f"dim{at}", count) for at, count in enumerate(shape))),
            size,
            shrink_after=random.choice((None, 0, 2, 2, 15)),
            min_world_size=random.choice((1, 1, size // 2)),
            notices_deaths=random.random() < 0.6,
            via_wire=random.random() < 0.1,
            kind=scenario.__name__,
        )
        self.clock, self.trace = Clock(), None
        self.leader, self.referee = WipeableLeader(self), Referee(self)
        self.launcher = self.referee  # The leader tells it of each stored roster.
        self.workers, self.peers = {}, {}
        self.disturbed = self.is_over = self.is_doomed = self.joins_in_loop = False
        self.run_id = "ours"
        self.newest_step = {}
        """By launch, the last step whose commit has returned."""
        self.ambush = None
        """A worker that dies as soon as a spare is given a rank."""
        self._scenario = scenario
        self._longest_delay = random.choice((0.002, 0.02, 0.2))
        self._troubled_until = 0.0
        self._ambushes = 0

    def run(self):
        self.leader.start()
        self._scenario(self)
        self.start(None, "theirs", run_id="theirs")
        while not self.is_over:
            check(self.clock.now < _TIME_LIMIT, "the job never finished")
            self.clock.step()
        calm = self.clock.now > self._troubled_until + 10
        waiting = [w for w in self.workers.values() if w.state == "running" and w.session.terms]
        deadline = self.clock.now + (60 if self.is_doomed else 10)
        while self.clock.now < deadline:
            self.clock.step()
        for worker in waiting:
            if worker.launch == "earlier" or (worker.launch == "ours" and self.is_doomed):
                check(worker.state != "finished", f"{worker} finished, though training didn't")
                check(worker.state != "running", f"{worker} has outlived its launch")
            elif worker.launch == "ours" and not worker.defect:
                was_replaced = worker.state == "failed" and worker.session.joined
                is_told = worker.state == "finished" or was_replaced
                check(is_told or not calm, f"{worker} waits on, though the job has finished")

    # ---- For the scenarios

    def launch(self, spares=None, absent=None, calm=5):
        """Start our ranks, and return them. Mishaps begin after `calm` seconds, or never."""
        random = self.random
        ranks = [self.start(rank) for rank in range(self.plan.size) if rank != absent]
        for _ in range(random.choice((0, 0, 1, 2)) if spares is None else spares):
            self.start(None)
        self.disturbed |= absent is not None
        kinds = random.choice((_HARMLESS, _HARMFUL, _HARMLESS + _HARMFUL, _HARMLESS + _HARMFUL))
        for mishap in random.choices(kinds, k=random.randint(1, 6) if calm else 0):
            self.clock.after(calm + random.uniform(0, 35), self._suffer, mishap)
        return ranks

    def start(self, rank, launch="ours", run_id=None, defect=None):
        pid, run_id = len(self.workers), self.run_id if run_id is None else run_id
        host = "bad-node" if defect else f"node-{pid}"
        claim = Claim(JOB, rank or 0, self.plan.size, host, pid, run_id, launch_rank=rank)
        worker = Trainer(self, claim.as_spare() if rank is None else claim, launch, defect)
        self.workers[worker.session.worker_id] = worker
        return worker

    def doom(self):
        """From now on the job can't finish, and all of its workers must end with an error."""
        self.disturbed = self.is_doomed = self.is_over = True

    # ---- For the workers and the leader

    def delay(self):
        return self.random.random() * self._longest_delay

    def wake_all(self):
        for worker in self.workers.values():
            if worker.state == "running" and worker.session.joined:
                self.clock.after(self.delay() / 4, worker.wake)

    def workers_of(self, ids):
        return [self.workers.get(id_) for id_ in ids]

    def members(self, generation):
        return self.workers_of(self.leader.formed[generation])

    def on_exit(self, worker):
        """As a Kubernetes Job would, start the same command again."""
        self.wake_all()
        if worker.launch != "ours" or self.is_doomed:
            return
        if worker.state == "failed" and not (self.is_over or worker.defect):
            was_replaced = worker.session.worker_id not in self.leader.latest
            check(was_replaced and worker.session.joined, f"{worker} got {worker.error!r}")
        rank, delay = worker.session.claim.launch_rank, self.random.choice((0.01, 1, 5, 20))
        defect = worker.defect if worker.defect in ("raises", "unreachable") else None
        if self.run_id:  # Without an id, a restart can't be told from a waiting launch.
            self.clock.after(delay, self.start, rank, "ours", None, defect)

    # ---- Mishaps

    def _suffer(self, mishap):
        random = self.random
        seated = [w for w in self.workers_of(self.leader.latest) if w and w.state == "running"]
        sound = [w for w in seated if not w.is_paused and w.session.terms and w.session.online]
        sound = [w for w in sound if not (w.session.on_probation or w.defect)]
        if self.is_over or not any(worker.launch == "ours" for worker in seated):
            return
        victim = random.choice(seated)
        if mishap in _HARMFUL and len(set(sound) - {victim}) < 1:
            return  # A job without a survivor that has its state needs a new launch.
        if self.trace:
            self.trace(f"mishap: {mishap} ({victim})")
        self.disturbed |= mishap in _HARMFUL
        until = self.clock.now + random.uniform(1, 20)
        self._troubled_until = max(self._troubled_until, until)
        if mishap == "crash":
            self.leader.crash(random.choice((0.01, 0.5, 3)), random.choice((0.01, 1, 5)))
        elif mishap == "cut":
            victim.cut_off(until)
        elif mishap == "freeze":
            victim.pause(until)
        elif mishap == "evict":
            with suppress(MeshkeeperError):
                self.leader.evict(self.leader.latest.index(victim.session.worker_id))
        elif mishap == "kill":
            self._kill(victim)
        else:
            self._ambushes += mishap == "kill a newcomer"
            idle = [
                w for w in self.workers.values() if w.state == "running" and w.session.claim.spare
            ]
            if idle and mishap == "kill a spare":
                self._kill(random.choice(idle))

    def spring(self, newcomer):
        """A spare, or else a chosen worker, dies just as that spare is given a rank."""
        if self.ambush:
            self.clock.after(0, self._kill, self.ambush)
        elif self._ambushes:
            self._ambushes -= 1
            self.clock.after(0, self._kill, newcomer)

    def _kill(self, victim):
        if victim.state == "running":
            victim.kill()
            self.on_exit(victim)
