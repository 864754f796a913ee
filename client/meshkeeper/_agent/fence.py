"""Keeps a job from running twice when the network parts all of its seated nodes from the rest.

To the coordinator and the spares, that looks like the death of those nodes. If the spares are
enough for a round, they start one, and two sets of workers would write the same checkpoints.

So a seated node that can't reach the coordinator tries the beacons of such spares. If none answers,
it pauses its workers, sooner than the coordinator gives it up. Only new orders end the pause.
"""

from __future__ import annotations

import threading
import time

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._health.recovery import beacon
from .node import SECONDS_BETWEEN_LOOKS, LocalNode


class Fence:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._looking: threading.Thread | None = None
        self._outdated: pb.Orders | None = None
        """The orders that the node had when it found itself cut off."""

    def must_pause(self, orders: pb.Orders) -> bool:
        if orders is self._outdated:
            return True
        is_looking = self._looking and self._looking.is_alive()
        if orders.successors and self._node.attendance.seconds_unreachable and not is_looking:
            self._looking = threading.Thread(target=self._look, args=[orders], daemon=True)
            self._looking.start()
        return False

    def _look(self, orders: pb.Orders) -> None:
        signs, attendance = beacon.look_at_all(orders.successors), self._node.attendance
        is_cut_off = beacon.Sign.SILENT in signs and beacon.Sign.ALIVE not in signs
        if is_cut_off and attendance.seconds_unreachable and attendance.orders is orders:
            self._outdated = orders
            self._node.say(
                f"pauses the workers on {self._node.state.host} until it reaches the coordinator, "
                "because it can't reach the spares either, which may be taking over"
            )
        time.sleep(SECONDS_BETWEEN_LOOKS)
