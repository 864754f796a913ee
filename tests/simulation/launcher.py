"""Starts the job's workers and replaces those that die. Others come under the same job name."""

import itertools
from dataclasses import dataclass, replace

from meshkeeper_proto.protocol.messages import Claim, TorchrunNode
from meshkeeper_proto.release import RELEASE
from tests.simulation.plans import JOB
from tests.simulation.worker import Worker

_RANKS_PER_NODE = 2


@dataclass(frozen=True)
class Launch:
    name: str
    size: int
    naming: str
    """What tells it from other launches: "run id", "launch id", "nodes" or "nothing"."""
    release: str = RELEASE

    def claim(self, rank, pid):
        node = rank // _RANKS_PER_NODE
        return Claim(
            JOB,
            rank,
            self.size,
            f"node-{rank}",
            pid,
            run_id=self.name if self.naming == "run id" else "",
            launch_id=self.name if self.naming == "launch id" else "",
            node=TorchrunNode(node, f"{self.name}/{node}") if self.naming == "nodes" else None,
            release=self.release,
        )


class Launcher:
    worker_class = Worker

    def __init__(self, world):
        self.world, self.plan, self.clock = world, world.plan, world.clock
        self.workers = {}
        """All that were ever started, by id."""
        self.current = {}
        """The job's own worker for each rank."""
        self.rivals = []
        """The workers of other launches that wait for their turn, and must finish too."""
        self._numbers = itertools.count()
        self._launch = self._new_launch(self.plan.size, self.plan.naming)
        self._restarting = False

    def start(self):
        for rank in range(self.plan.size):
            self.current[rank] = self._start(self._launch, rank)

    @property
    def finished(self):
        workers = itertools.chain(self.current.values(), self.rivals)
        return not self._restarting and all(worker.state == "finished" for worker in workers)

    def is_current(self, worker):
        return self.current.get(worker.rank) is worker

    def is_expected(self, worker):
        """Whether it joins again after a timeout. All others exit."""
        return self.is_current(worker) or worker in self.rivals

    # ---- Other users of the job's name

    def start_stray(self, rank):
        random = self.world.random
        launch = self._new_launch(
            self.plan.size, random.choice(("nothing", "nothing", "launch id"))
        )
        if launch.naming == "nothing" and random.random() < 0.3:
            launch = replace(launch, release="")
        self._start(launch, rank)

    def start_rival(self):
        random, size = self.world.random, self.plan.size
        naming = random.choice((self.plan.naming,) * 3 + ("launch id", "nothing"))
        launch = self._new_launch(random.choice((size, size, size + 1, max(size - 1, 2))), naming)
        # With no id, part of it may end up in the job's own generation, and the rest never forms.
        waits = naming in ("run id", "launch id")
        for rank in range(launch.size):
            worker = self._start(launch, rank, late=random.choice((0, 0.1, 2)))
            self.rivals += [worker] if waits else []

    def on_generation(self, workers, displaced):
        """A process that can't be told from the job's own may get a rank, and then it is one."""
        if any(map(self.is_current, workers)):
            for worker in workers:
                if not self.is_current(worker):
                    self.current[worker.rank] = worker
                    if worker.state != "running":
                        self.on_exit(worker)
        elif any(self.is_current(worker) and worker.state == "running" for worker in displaced):
            self._restart_soon()

    # ---- Deaths

    def kill(self, victim):
        if self._can_replace(victim):
            victim.kill()
            self.on_exit(victim)

    def give_up_on(self, victim):
        """Replace a worker that only seems dead: its peers time out on it, and it wakes later."""
        if (
            self.plan.kind == "recover"
            and victim.session.footing.has_stood
            and self._can_replace(victim)
        ):
            self.world.write_off(victim)
            self.current[victim.rank] = self._start(self._by_hand(), victim.rank, late=5)

    def on_exit(self, worker):
        if not self.is_current(worker):
            return
        self.world.disturbed = True
        if self.plan.kind == "recover":
            self.clock.after(self.world.random.choice((0.01, 1, 5)), self._replace, worker)
        else:
            self._restart_soon()

    def _can_replace(self, victim):
        # A replacement has no launch id, and can only take it from a generation that has formed.
        too_early = victim.session.claim.launch_id and not victim.session.joined
        over = victim.state != "running" or self.world.met
        return not over and not (self.plan.kind == "recover" and too_early)

    def _replace(self, worker):
        if not self.is_current(worker):
            return
        if self.plan.naming == "nodes" and self.world.random.random() < 0.5:
            self._restart_node(worker.rank // _RANKS_PER_NODE)
        else:
            self.current[worker.rank] = self._start(self._by_hand(), worker.rank)

    def _by_hand(self):
        if self.plan.naming == "run id":
            return self._launch
        return replace(self._launch, naming="nothing")

    def _restart_node(self, node):
        launch = self._new_launch(self.plan.size, "nodes")
        for rank, old in list(self.current.items()):
            if rank // _RANKS_PER_NODE == node:
                if old.state == "running":
                    old.kill()
                self.current[rank] = self._start(launch, rank)

    def _restart_soon(self):
        self.world.disturbed = True
        if not self._restarting:
            self._restarting = True
            self.clock.after(self.world.random.choice((0.01, 1, 5)), self._restart)

    def _restart(self):
        """A new launch, which overlaps with the old one's end."""
        self._restarting = self.world.met = False
        self._launch = self._new_launch(self.plan.size, self.plan.naming)
        for rank, old in list(self.current.items()):
            self.clock.after(self.world.random.random() * 3, self._end, old)
            self.current[rank] = self._start(self._launch, rank)

    def _end(self, worker):
        if self.is_current(worker):
            self.kill(worker)
        elif worker.state == "running":
            worker.kill()

    def _new_launch(self, size, naming):
        return Launch(f"launch-{next(self._numbers)}", size, naming)

    def _start(self, launch, rank, late=0):
        worker = self.worker_class(self.world, launch.claim(rank, pid=len(self.workers)), late)
        self.workers[worker.session.worker_id] = worker
        return worker
