"""A launch of model nodes through random faults, whose scheduler replaces the nodes that go."""

import heapq
import itertools
import random
from dataclasses import dataclass

from meshkeeper_proto.errors import MeshNotFoundError
from tests.server.core.nodes.cluster import Cluster, terms
from tests.simulation.events import check, run_schedule
from tests.simulation.nodes.referee import Referee

_WORK_SECONDS = {"first": 50, "second": 5}
_CHECKPOINT_SECONDS = 8
_LONGEST_SECONDS = 800
_LONGEST_UNHEARD_SECONDS = 1800
"""Spares wait for a quarter of an hour, if nobody can tell them that the job has finished."""
_HARMLESS = ("cut_off", "cut_off_all", "fail_over", "pause", "second_launch", "stray", "wipe")
_OF_WORKERS = ("kill_worker", "raise_error", "hang", "deadlock")
_OF_NODES = ("kill_node", "freeze", "drain", "preempt")


@dataclass(frozen=True)
class Plan:
    kind: str
    least: int
    most: int
    spares: int
    workers: int
    hang_timeout: float | None
    has_check: bool
    knows_checkpoints: bool
    faults: tuple[str, ...]


def make_plan(rng):
    kind, least = rng.choice(("harmless", "faulty", "faulty", "faulty")), rng.randint(1, 3)
    faults = rng.choices(
        _HARMLESS, k=rng.randint(1, 4) if kind == "harmless" else rng.randint(0, 3)
    )
    if kind == "faulty":
        # A third failure of workers might be a crash loop.
        faults += rng.sample(_OF_WORKERS, rng.randint(0, 2))
        faults += rng.choices(_OF_NODES, k=rng.randint(0, 3))
    if "wipe" in faults:  # An empty store can't say which of two launches had the name.
        faults = [fault for fault in faults if fault not in ("second_launch", "stray")]
    rng.shuffle(faults)
    sizes = least, least + rng.choice((0, 0, 1, 2)), rng.randint(0, 2), rng.randint(1, 2)
    flags = rng.choice((None, 15)), rng.random() < 0.3, rng.random() < 0.5
    return Plan(kind, *sizes, *flags, tuple(faults))


def simulate(seed, verbose=False):
    return run_schedule(World(seed), f"seed {seed}", verbose)


class World(Cluster):
    def __init__(self, seed):
        super().__init__(step_seconds=0.25)
        self.random, self.clock, self.trace = random.Random(seed), self, None
        self.plan, self.referee = make_plan(self.random), Referee(self)
        self.group_timeout = 90
        self.saved = dict.fromkeys(_WORK_SECONDS, 0.0)
        """By the launch's id: the seconds of work in its checkpoint."""
        self.finished = set()
        self._resumed_from, self._due, self._order, self._cuts = {}, [], itertools.count(), {}
        self._replaced = set()

    def run(self):
        plan, began, at = self.plan, self.now, 2.0
        for _ in range(plan.most + plan.spares):
            self._after(self.random.random(), self._add_node, "first")
        for fault in plan.faults:
            # Half of the faults come during the restart that the one before has caused.
            at += self.random.uniform(0, self.random.choice((3, 20)))
            self._after(at, self._strike, fault)
        while self._due or not self._is_over():
            while self._due and self._due[0][0] <= self.now:
                _, _, action, arguments = heapq.heappop(self._due)
                action(*arguments)
            self.step()
            self.referee.look()
            self._replace_nodes()
            limit = _LONGEST_UNHEARD_SECONDS if self.referee.was_unheard else _LONGEST_SECONDS
            check(self.now - began < limit, f"it never ends, after {self.decisions}")
        self.referee.judge_the_end()

    def _is_over(self):
        running = (agent for agent in self.agents if agent.status is None)
        launched = {agent.state.terms.id for agent in self.agents}
        return self.finished == launched and all(map(self.referee.may_keep_waiting, running))

    def lag(self):
        return self.random.choice((0, 0, 0, 0, 0, 0.3, 1))

    def start_worker(self, agent, round_, rank):
        worker = super().start_worker(agent, round_, rank)
        self.referee.on_start(self.trainings[round_.id])
        return worker

    def on_progress(self, training):
        first = min(training.workers, key=lambda worker: worker.rank).agent
        name = first.state.terms.id
        done = self._resumed_from.setdefault(training, self.saved[name]) + training.seconds
        if done >= self.saved[name] + _CHECKPOINT_SECONDS:
            self.saved[name] = done
            first.state.checkpoints += self.plan.knows_checkpoints
        if done >= _WORK_SECONDS[name]:
            self.referee.on_finish(training)
            self.finished.add(name)
            training.finish()

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def _add_node(self, name, **differences):
        plan = self.plan
        if name not in self.finished:
            own = terms(
                plan.least, plan.most, id=name, hang_timeout=plan.hang_timeout, **differences
            )
            agent = self.add(f"n{len(self.agents)}", own, plan.workers, has_check=plan.has_check)
            agent.stop_seconds = self.random.choice((0, 0, 1, 4))
            return agent
        return None

    def _replace_nodes(self):
        for agent in self.agents:
            if agent.status is not None and agent not in self._replaced:
                self._replaced.add(agent)
                if not agent.refusal and agent.state.terms.id not in self.finished:
                    self._after(
                        self.random.choice((1, 10, 25)), self._add_node, agent.state.terms.id
                    )

    # ---- Faults

    def _strike(self, fault):
        nodes = [a for a in self.agents if a.status is None and not a.is_frozen]
        nodes = [agent for agent in nodes if agent.state.terms == self.agents[0].state.terms]
        if fault in _OF_WORKERS:
            nodes = [agent for agent in nodes if agent.workers]
        if nodes and not self.finished:
            victim = self.random.choice(nodes)
            if self.trace:
                self.trace(f"fault: {fault}, {victim}")
            self.referee.on_fault(fault, victim)
            getattr(self, f"_{fault}")(victim)

    def _kill_worker(self, node):
        self.random.choice(node.workers).kill()

    def _raise_error(self, node):
        self.random.choice(node.workers).fail("ValueError: bad shard\nIt is the third.")

    def _hang(self, node, **how):
        training = self.trainings[node.starts[-1][0].id]
        if training.round.world_size > 1 or "seconds" in how:  # Alone, it would meet no timeout.
            training.hang(node.workers[0].rank, **how)

    def _deadlock(self, node):
        self._hang(node, calls="broadcast")

    def _pause(self, node):
        """As for a save, which is shorter than the timeout if there is one."""
        if node.workers and self.now - self.training.moved_at < 1:
            self._hang(node, seconds=7 if self.plan.hang_timeout else 45)

    def _kill_node(self, node):
        node.kill()

    def _freeze(self, node):
        node.is_frozen = True
        self._after(self.random.choice((2, 12, 40)), setattr, node, "is_frozen", False)

    def _drain(self, node):
        """The command asks until the node has left."""
        if node.status is None:
            self._after(1, self._drain, node)
            if self.core:
                try:
                    self.drain(node.host)
                except MeshNotFoundError:
                    return

    def _preempt(self, node):
        node.is_signalled = True

    def _cut_off(self, *nodes):
        seconds = self.random.choice((2, 12, 40, 80))
        for node in nodes:
            node.is_cut_off, self._cuts[node] = True, self.now
            self._after(seconds, self._reconnect, node, self.now)

    def _reconnect(self, node, cut_at):
        node.is_cut_off &= self._cuts[node] != cut_at

    def _cut_off_all(self, _):
        self._cut_off(*(agent for agent in self.agents if agent.workers))

    def _fail_over(self, _):
        self.crash()
        self._after(self.random.choice((0, 2, 20)), self.restart)

    def _wipe(self, node):
        self._fail_over(node)
        self.disk.clear()

    def _second_launch(self, _):
        if all(agent.state.terms.id == "first" for agent in self.agents):
            for _ in range(self.plan.most):
                self._after(self.random.uniform(0, 3), self._add_node, "second")

    def _stray(self, _):
        """A node with the same id and another command. Its user gives up if it isn't refused."""
        if self.plan.least > 1 and not any(a.state.terms.command == "eval.py" for a in self.agents):
            stray = self._add_node("first", command="eval.py")
            self._replaced.add(stray)
            self._after(20, setattr, stray, "is_signalled", True)
