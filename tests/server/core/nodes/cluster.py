"""Model nodes and their watched workers around the real core, in simulated time."""

import itertools
import math
import signal

from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_server.core.nodes.summaries import status_with_nodes
from meshkeeper_server.core.state import Stream
from tests.server.core.nodes.agent import Agent
from tests.server.core.story import Actor, Story
from tests.server.core.watching.programs import Call, Run

LINE = "data.py:31 in read_shard"
_KEEPALIVE_SECONDS = 6.0
_PACE_SECONDS = 2.0


def terms(nodes=2, most=None, **fields):
    fields = {"command": "train.py", "last_call": 3, **fields}
    return pb.LaunchTerms(min_nodes=nodes, max_nodes=most or nodes, **fields)


class Cluster(Story):
    def __init__(self, step_seconds=0.1):
        self.agents, self.wakeups = [], 0
        self.step_seconds = step_seconds
        self.trainings = {}
        """By the id of their round."""
        self.has_training = True
        """Otherwise workers do nothing by themselves."""
        self.group_timeout = 600.0
        self.pids = itertools.count(100)
        self._by_id = {}
        super().__init__()
        self.now = 1000.0  # On a real clock, a time that was never set is long ago.
        self.restart()

    # ---- The coordinator

    def crash(self):
        self.core = None
        for agent in self.agents:
            agent.hang_up()
            for worker in agent.workers:
                worker.is_connected = False

    def restart(self):
        self.crash()
        super().restart()
        take_effects = self.core.take_effects

        def take_and_wake():
            effects = take_effects()
            self.wakeups += any(each.has_orders for each in effects.values())
            return effects

        self.core.take_effects = take_and_wake

    def lag(self):
        """How long an answer takes to reach its node."""
        return 0.0

    def drain(self, host):
        staying = self.core.drain("job-42", host, self.now)
        self.settle()
        return staying

    def status(self):
        return status_with_nodes(self.job(), with_waits=True)

    @property
    def decisions(self):
        """Each one's sentence, as the timeline has got it."""
        return [event.decision.text for event in self.events if event.decision]

    # ---- Time

    def step(self):
        self.now += self.step_seconds
        if self.core:
            self.core.on_tick(self.now)
            self.settle()
        for agent in self.agents:
            agent.step()
        for training in self.trainings.values():
            training.step()

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.step()

    def until(self, condition, seconds=30):
        """Returns how long that took."""
        began = self.now
        while not condition():
            assert self.now - began < seconds, f"not within {seconds} s, after {self.decisions}"
            self.step()
        return self.now - began

    # ---- Nodes and workers

    def add(self, host, terms, workers=1, **fields):
        self.agents.append(agent := Agent(self, host, terms, workers, **fields))
        self._by_id[agent.id] = agent
        return agent

    def launch(self, hosts, terms, **fields):
        """One node for each letter. Returns once they train."""
        agents = [self.add(host, terms, **fields) for host in hosts]
        self.until(lambda: any(agent.workers for agent in agents))
        self.wait(1)
        return agents

    def agent_with(self, node_id):
        return self._by_id[node_id]

    def have_all_succeeded(self, asker, round_):
        states = [agent.state for agent in self.agents if agent.state.round.id == round_.id]
        return sum(s.succeeded and s.started == round_.number for s in states) == round_.nodes

    def start_worker(self, agent, round_, rank):
        worker = Worker(self, agent, round_, rank)
        if self.has_training:
            training = self.trainings.setdefault(round_.id, Training(self, round_))
            training.workers.append(worker)
        return worker

    @property
    def training(self):
        return next(reversed(self.trainings.values()))

    def next_round(self, seconds=30):
        """Wait until the workers of another round train. Returns its hosts, by node rank."""
        before = self.training
        self.until(lambda: self.training is not before and self.training.seconds > 1, seconds)
        return self.training.hosts

    def on_progress(self, training):
        """A simulation saves checkpoints here, and ends the training."""


class Training:
    """The workers of one round, which all-reduce for as long as all of them are well."""

    def __init__(self, cluster, round_):
        self.cluster, self.round, self.workers = cluster, round_, []
        self.seconds = 0.0
        """For how long it has made progress."""
        self.moved_at = cluster.now
        self._odd, self._odd_until = {}, 0.0

    @property
    def hosts(self):
        by_rank = sorted(self.workers, key=lambda worker: worker.claim.rank)
        return "".join(dict.fromkeys(worker.agent.host for worker in by_rank))

    def hang(self, *ranks, seconds=math.inf, calls=None):
        """These ranks are in no operation, or in `calls` of another kind."""
        self._odd, self._odd_until = dict.fromkeys(ranks, calls), self.cluster.now + seconds

    def finish(self):
        for worker in self.workers:
            worker.end(0)

    def step(self):
        cluster, live = self.cluster, [w for w in self.workers if w.exit_code is None]
        if not live:
            return
        if cluster.now >= self._odd_until:
            self._odd = {}
        awake = [worker for worker in live if not worker.agent.is_frozen]
        if len(awake) == self.round.world_size and not self._odd:
            self.seconds, self.moved_at = self.seconds + cluster.step_seconds, cluster.now
            cluster.on_progress(self)
        is_broken = self.seconds and any(worker.exit_code for worker in self.workers)
        is_timed_out = cluster.now - self.moved_at >= cluster.group_timeout
        for worker in awake if is_broken or is_timed_out else ():
            if self._odd.get(worker.claim.rank, "all_reduce"):
                worker.fail("RuntimeError: Connection closed by peer", secondary=True)
        for worker in live:
            if worker.exit_code is None:
                worker.talk(self)

    def positions(self, rank):
        world = tuple(range(self.round.world_size))
        odd = {**self._odd, **{w.claim.rank: None for w in self.workers if w.agent.is_frozen}}
        kinds = {each: odd.get(each, "all_reduce") for each in world}
        programs = {r: [Call(world), *[Call(world, k)] * bool(k)] for r, k in kinds.items()}
        return Run(programs).positions(rank, self.cluster.now - self.moved_at)


class Worker(Actor):
    def __init__(self, cluster, agent, round_, rank):
        self.pid = next(cluster.pids)
        head = "job-42", rank or 0, round_.world_size, agent.host, self.pid
        super().__init__(cluster, m.Claim(*head, round_.id, agent=agent.id))
        self.agent, self.rank = agent, rank
        self.exit_code = self.failure = None
        self.is_connected = self._is_dismissed = self._has_told_of_wait = False
        self._reached_at = self._paced_at = cluster.now

    def kill(self):
        self.end(-signal.SIGKILL)

    def fail(self, exception, line=LINE, secondary=False):
        if self.is_connected and self.agent.is_in_touch:
            self.send(m.Crash(exception, (line,), line, secondary))
        self.end(1, exception=exception, user_frame=line, secondary=secondary)

    def end(self, code, **failure):
        if self.exit_code is None:
            self.exit_code, at = code, self.story.now
            self.failure = pb.WorkerFailure(
                rank=self.rank, pid=self.pid, exit_code=code, at=at, **failure
            )
            if self.is_connected and self.agent.is_in_touch:
                self.send(m.Goodbye(died=code < 0))
            self._hang_up()

    def _hang_up(self):
        if self.is_connected:
            self.is_connected = False
            self.disconnect()

    def talk(self, training):
        now = self.story.now
        if not self.agent.is_in_touch or self._is_dismissed:
            if now - self._reached_at >= _KEEPALIVE_SECONDS:
                self._hang_up()
            return
        self._reached_at = now
        if not self.is_connected:
            self.stream, self.is_connected, self._has_told_of_wait = Stream(), True, False
            (self.hello if self.generation else self.join)(watched=True)
        for message in self.heard():
            if isinstance(message, m.Joined):
                self.generation, self.number = message.generation, message.number
                self.hello(watched=True)
            elif isinstance(message, m.Probe):
                stack = {"stack": (LINE,), "user_frame": LINE} if message.stack else {}
                self._report(training, positions=True, probe=message.id, **stack)
            self._is_dismissed |= isinstance(message, m.Failure)
        if not self.generation or not training.seconds:
            return
        is_waiting = now - training.moved_at >= 1
        if is_waiting != self._has_told_of_wait:
            self._has_told_of_wait = is_waiting
            self._report(training, positions=is_waiting)
        if (seconds := now - self._paced_at) >= _PACE_SECONDS:
            self._paced_at = now
            self._report(training, pace=m.Pace(seconds, seconds / 2, 20 * (not is_waiting), 1))

    def _report(self, training, positions=False, **fields):
        fields["positions"] = training.positions(self.claim.rank) if positions else ()
        still = self.story.now - training.moved_at
        self.send(m.Progress(self.generation, still_seconds=still, has_operated=True, **fields))
