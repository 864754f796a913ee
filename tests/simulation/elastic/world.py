"""One schedule of an elastic job: deaths, freezes, evictions, spares and changes of leader."""

import math
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.protocol.messages import Claim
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
    kind = "elastic"
    steps = 40
    timeout = 200.0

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


def simulate(seed, verbose=False):
    return run_schedule(World(seed), f"elastic seed {seed}", verbose)


class World:
    def __init__(self, seed):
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
        )
        self.clock, self.trace = Clock(), None
        self.leader, self.referee = Leader(self), Referee(self)
        self.launcher = self.referee  # The leader tells it of each stored roster.
        self.workers, self.peers = {}, {}
        self.disturbed = self.is_over = False
        self._longest_delay = random.choice((0.002, 0.02, 0.2))
        self._troubled_until = 0.0
        self._ambushes = 0

    def run(self):
        random = self.random
        self.leader.start()
        for rank in range(self.plan.size):
            self._start(rank)
        for _ in range(random.choice((0, 0, 1, 2))):
            self._start(None)
        foreign = self._start(None, run_id="theirs")
        kinds = random.choice((_HARMLESS, _HARMFUL, _HARMLESS + _HARMFUL, _HARMLESS + _HARMFUL))
        for mishap in random.choices(kinds, k=random.randint(1, 6)):
            self.clock.at(random.uniform(5, 40), self._suffer, mishap)
        while not self.is_over:
            check(self.clock.now < _TIME_LIMIT, "the job never finished")
            self.clock.step()
        calm = self.clock.now > self._troubled_until + 10
        waiting = [w for w in self.workers.values() if w.state == "running" and w.session.terms]
        deadline = self.clock.now + 10
        while self.clock.now < deadline:
            self.clock.step()
        for worker in waiting:
            was_replaced = worker.state == "failed" and worker.session.joined
            is_told = worker.state == "finished" or worker is foreign or was_replaced
            check(is_told or not calm, f"{worker} waits on, though the job has finished")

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
        claim = worker.session.claim
        if claim.run_id == "theirs":
            return
        if worker.state == "failed" and not self.is_over:
            was_replaced = worker.session.worker_id not in self.leader.latest
            check(was_replaced and worker.session.joined, f"{worker} got {worker.error!r}")
        self.wake_all()
        self.clock.after(self.random.choice((0.01, 1, 5, 20)), self._start, claim.launch_rank)

    # ---- Mishaps

    def _start(self, rank, run_id="ours"):
        pid = len(self.workers)
        claim = Claim(JOB, rank or 0, self.plan.size, f"node-{pid}", pid, run_id, launch_rank=rank)
        worker = Trainer(self, claim.as_spare() if rank is None else claim, late=1)
        self.workers[worker.session.worker_id] = worker
        return worker

    def _suffer(self, mishap):
        random = self.random
        seated = [w for w in self.workers_of(self.leader.latest) if w and w.state == "running"]
        sound = [w for w in seated if not w.is_paused and w.session.terms and w.session.online]
        victim = random.choice(seated)
        if self.is_over or (mishap in _HARMFUL and len(set(sound) - {victim}) < 1):
            return  # A job without a survivor needs a new launch.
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
        """A spare dies just as it is given a rank."""
        if self._ambushes:
            self._ambushes -= 1
            self.clock.after(0, self._kill, newcomer)

    def _kill(self, victim):
        if victim.state == "running":
            victim.kill()
            self.on_exit(victim)
