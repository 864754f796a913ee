"""Nodes without workers, which say to a real coordinator what a test sets."""

import itertools
import time

from meshkeeper._agent.attendance import Attendance
from meshkeeper_proto.transport.dialing import Credentials, Dialer
from meshkeeper_proto.v1 import nodes_pb2 as pb
from tests.support.waiting import wait_until

_IDS = itertools.count(1)


def node_state(job="job-42", host="node-0", nodes=1, **fields):
    terms = pb.LaunchTerms(min_nodes=nodes, max_nodes=nodes)
    usual = {"node": next(_IDS), "serial": 1, "workers": 2, "phase": pb.NODE_PHASE_READY}
    return pb.NodeState(job=job, host=host, **{"terms": terms, **usual, **fields})


class RawNode(Attendance):
    """A context manager. It takes the arguments of `node_state`."""

    def __init__(self, server, token="", **fields):
        dialer = Dialer((server.address,), Credentials(token=token))
        super().__init__(dialer, node_state(**fields), time.monotonic())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def hear(self, duty, round_number=1):
        def heard():
            orders = self.orders
            return orders if (orders.duty, orders.round.number) == (duty, round_number) else None

        orders = wait_until(heard, 20, f"{pb.Duty.Name(duty)} in round {round_number}")
        self.update(round=orders.round, seat=orders.seat if orders.seat.node else None)
        return orders

    def start(self, round_number=1):
        orders = self.hear(pb.DUTY_RUN, round_number)
        self.update(phase=pb.NODE_PHASE_RUNNING, started=round_number, failures=[])
        self.flush(20)
        return orders

    def stop(self):
        self.hear(pb.DUTY_WAIT, self.state.started)
        self.update(phase=pb.NODE_PHASE_READY, stopped=self.state.started)

    def leave(self, farewell="got SIGTERM"):
        self.update(phase=pb.NODE_PHASE_LEFT, farewell=farewell, stopped=self.state.started)
        self.flush(20)
        self.close()
