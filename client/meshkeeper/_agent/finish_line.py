"""A job must be able to finish without its coordinator, so its nodes also tell each other.

A node whose workers have succeeded arrives at a barrier in the round's store, as under torchrun.
An idle spare looks on at that barrier while it, or a seated node, can't reach the coordinator.
"""

from __future__ import annotations

import time
from concurrent import futures
from concurrent.futures import Future

from meshkeeper_proto.v1 import nodes_pb2 as pb

from . import round_store
from .node import LocalNode

_ALONE_SECONDS = 3.0
"""How long a node that knows its launch to be over tries to tell the coordinator."""
_LINGER_SECONDS = 2.0


class FinishLine:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._barrier: Future[None] | None = None
        self._round = 0
        """The number of the round whose barrier that is."""

    def arrive(self, orders: pb.Orders) -> None:
        self._node.attendance.update(succeeded=True)
        if not orders.elastic:
            self._wait_at(self._node.state.store_address, orders.round, arrives=True)

    def is_crossed_unheard(self, orders: pb.Orders) -> bool:
        """Whether the launch has finished, and the coordinator can't be told."""
        attendance = self._node.attendance
        is_idle_spare = orders.store_address and not (orders.seat.node or orders.elastic)
        if is_idle_spare and (attendance.seconds_unreachable or orders.suspects):
            self._wait_at(orders.store_address, orders.round, arrives=False)
        barrier = self._barrier if self._round == orders.round.number else None
        if barrier and barrier.done() and not barrier.exception():
            attendance.update(launch_succeeded=True)
        state = attendance.state
        is_over = state.launch_succeeded or (orders.elastic and state.succeeded)
        return is_over and attendance.seconds_unreachable >= _ALONE_SECONDS

    def wait_for_the_others(self) -> None:
        """If the store closed under a node that is at its barrier, that node would miss the end."""
        deadline = time.monotonic() + _LINGER_SECONDS
        if self._barrier and self._round == self._node.state.round.number:
            futures.wait([self._barrier], _LINGER_SECONDS)
        while self._node.store.has_guests() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _wait_at(self, address: str, round_: pb.Round, arrives: bool) -> None:
        if self._round != round_.number:
            self._round = round_.number
            self._barrier = round_store.meet(address, "finish", round_.nodes, arrives)
