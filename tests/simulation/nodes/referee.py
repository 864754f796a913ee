"""Holds what a launch does against what has really happened to its nodes."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from meshkeeper_server.core.wording.nodes import SUPERSEDED
from tests.simulation.events import check

_START_SECONDS = 8
_WITHOUT_A_REASON = ("has finished", "seats ", "grows ", "has lost touch")


class Referee:
    def __init__(self, world):
        self.world = world
        self.faults = Counter()
        self.suffered = defaultdict(set)
        """The kinds of fault, by node."""
        self.seen = set()
        """The kind of each decision, and of its cause."""
        self._events_seen, self._ordered_at, self.was_unheard = 0, {}, False

    def on_fault(self, fault, node):
        self.faults[fault] += 1
        self.suffered[node].add(fault)

    def on_start(self, training):
        kinds = {worker.agent.state.terms.SerializeToString() for worker in training.workers}
        check(len(kinds) == 1, f"a round mixes launches: {training.hosts}")
        ranks = [worker.rank for worker in training.workers]
        check(len(set(ranks)) == len(ranks), f"two workers have one rank: {training.hosts}")

    def on_finish(self, training):
        self.was_unheard |= not all(worker.agent.is_in_touch for worker in training.workers)

    def look(self):
        world = self.world
        for event in world.events[self._events_seen :]:
            if event.decision:
                self._judge(event.decision)
        self._events_seen = len(world.events)
        self.was_unheard |= bool(world.finished) and world.core is None
        for agent in world.agents:
            self._check_start(agent)

    def _judge(self, decision):
        world, text, cause = self.world, decision.text, decision.cause
        if world.trace:
            world.trace(f"decision: {text}")
        self.seen.add((decision.kind, cause.kind))
        check(not re.search(r"\n|\. [A-Z]|\.$", text), f"a decision is not one sentence: {text!r}")
        has_reason = re.search("because|since|although", text)
        check(has_reason or text.startswith(_WITHOUT_A_REASON), f"it gives no reason: {text}")
        if cause.kind == "node_lost" and cause.node:
            node = world.agent_with(cause.node)
            is_true = node.status is not None or "freeze" in self.suffered[node]
            check(is_true, f"a node that its peers can reach is given up: {text}")
        if cause.kind == "hang" and decision.kind != "advised":
            is_true = self.faults["hang"] or self.faults["deadlock"] or self._has_nodes_that_went()
            check(is_true, f"a wait that would have ended is taken for a hang: {text}")
        if decision.kind == "ended" and not (self.was_unheard or self._is_hidden()):
            check("no node left" in text, f"a job that could finish is ended: {text}")

    def _has_nodes_that_went(self):
        return any(self.faults[kind] for kind in ("freeze", "kill_node", "drain", "preempt"))

    def _is_hidden(self):
        """Whether the coordinator may have seen a node's end only by its peers' failures."""
        is_blind = any(self.faults[kind] for kind in ("wipe", "cut_off", "cut_off_all"))
        return is_blind and self._has_nodes_that_went()

    def _check_start(self, agent):
        """A node starts its workers soon after node rank 0 has."""
        world, round_ = self.world, agent.orders.round
        first = next(
            (a for a in world.agents if a.node_rank == 0 and a.orders.round == round_), None
        )
        is_due = first and first.workers and first.state.started == round_.number
        is_due = is_due and first.is_in_touch and agent.is_in_touch and agent.status is None
        if is_due and agent.node_rank and agent.state.started < round_.number:
            waited = world.now - self._ordered_at.setdefault(agent, world.now)
            check(waited < _START_SECONDS or self.faults["wipe"], f"{agent} is slow to start")
        else:
            self._ordered_at.pop(agent, None)

    def may_keep_waiting(self, agent):
        """A node can't learn of an end that the coordinator has not seen, or has forgotten."""
        is_unknown = self.was_unheard or self.faults["wipe"] or not agent.state.round.launch
        return is_unknown and not agent.workers

    def judge_the_end(self):
        world = self.world
        for agent in world.agents:
            for (before, old), (after, new) in pairwise(agent.starts):
                may_stay = after.number == before.number + 1 and old.node_rank < after.nodes
                check(old.node_rank == new.node_rank or not may_stay, f"{agent} changed its rank")
            if agent.status is not None:
                check(agent.status in self._statuses(agent), f"{agent} exited with {agent.status}")
        if world.plan.kind == "harmless" and not self.was_unheard:
            causes = {cause for kind, cause in self.seen if kind == "restarted"} - {"growth"}
            check(causes <= {"store_lost"}, f"it restarted for nothing: {world.decisions}")

    def _statuses(self, agent):
        last_words = agent.heard[-1] if agent.heard else None
        if "kill_node" in self.suffered[agent]:
            return (-9,)
        if agent.refusal or agent.state.farewell == "got SIGTERM":
            return (1,)
        # An end was judged when it was decided. A node that missed it is told of the next launch.
        if last_words and (last_words.text == SUPERSEDED or last_words.kind == "ended"):
            return (0, 1)
        is_content = agent.state.terms.id in self.world.finished or "drain" in self.suffered[agent]
        return (0,) if is_content else ()
