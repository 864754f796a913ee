"""A launch and its restart cost each node the same, however many there are. This counts lines."""

import sys
from contextlib import contextmanager

from meshkeeper_proto.v1 import nodes_pb2 as pb
from tests.server.core.nodes.cluster import Cluster, terms

_SECONDS_PER_CALL = 2e-4


class Crowd(Cluster):
    """Calls come one by one, and any of them may wake all the nodes whose calls are open."""

    def __init__(self, size):
        super().__init__()
        self.states = [
            pb.NodeState(job="job-42", node=n, host=f"n{n}", workers=8, terms=terms(size))
            for n in range(1, size + size // 4 + 1)
        ]
        self.calls, self.orders, self._woken = {}, {}, 0

    def call(self, state, **changes):
        self.now += _SECONDS_PER_CALL
        state.MergeFrom(pb.NodeState(serial=state.serial + 1, **changes))
        if old := self.calls.get(state.node):
            self.core.on_node_call_end(old, self.now)
        sent = pb.NodeState.FromString(state.SerializeToString())
        node = self.calls[state.node] = self.core.on_node_call(sent, None, self.now)
        self.settle()
        self.core.awaited_by("job-42", node, self.now)
        self._answer([node])

    def step(self):
        super().step()
        self._answer([])

    def _answer(self, nodes):
        if self._woken != self.wakeups:
            self._woken, nodes = self.wakeups, self.calls.values()
        for node in nodes:
            self.orders[node.id] = self.core.orders_for("job-42", node, self.now)

    def start(self, number):
        self.until(lambda: self.orders[1].round.number == number)
        for state in self.states:
            orders = self.orders[state.node]
            running = {"seat": orders.seat, "phase": pb.NODE_PHASE_RUNNING, "started": number}
            running["store_address"] = f"n1:{number}"
            self.call(state, round=orders.round, **(running if orders.seat.node else {}))

    def live_through_a_restart_and_a_lost_store(self):
        for state in self.states:
            self.call(state, phase=pb.NODE_PHASE_READY)
        self.start(1)
        for state in self.states:
            failures = [pb.WorkerFailure(exit_code=1)] * state.HasField("seat")
            self.call(state, phase=pb.NODE_PHASE_READY, stopped=1, failures=failures)
        self.start(2)
        self.disk.clear()
        self.calls.clear()
        self.restart()
        for state in self.states:
            state.ClearField("failures")
            self.call(state)
        self.until(lambda: all(seat.node for seat in self.job().record.launch.seats))


@contextmanager
def counting_lines():
    lines = [0]

    def count(frame, event, _):
        lines[0] += 1
        return count if "meshkeeper_server" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield lines
    finally:
        sys.settrace(before)


def lines_per_node(size):
    crowd = Crowd(size)
    with counting_lines() as lines:
        crowd.live_through_a_restart_and_a_lost_store()
    return lines[0] / size


def test_the_work_for_each_node_does_not_grow_with_the_launch():
    assert lines_per_node(512) < 1.3 * lines_per_node(64)


def test_a_call_that_says_nothing_new_causes_no_review(cluster):
    (a,) = cluster.launch("a", terms(1))
    state = pb.NodeState.FromString(a.state.SerializeToString())
    state.serial, state.age, state.digest = 1000, 30, b"another"
    cluster.core.on_node_call(state, None, cluster.now)
    assert not cluster.job().nodes.has_news
