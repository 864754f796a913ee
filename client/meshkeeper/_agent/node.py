"""A node's part in its launch, apart from its workers. Both kinds of agent share it."""

from __future__ import annotations

import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from meshkeeper_proto import unset_grpc_defaults
from meshkeeper_proto.errors import MeshkeeperError, MissingRanksError
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.release import RELEASE
from meshkeeper_proto.transport.dialing import Credentials, Dialer
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import settings
from .._health.recovery import beacon
from .._runtime import addresses
from .attendance import Attendance
from .round_store import RoundStore

SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BEFORE_SAYING = 3.0
"""A wait that is shorter than this is not worth a line."""
_GOODBYE_SECONDS = 3.0


class LaunchEnded(MeshkeeperError):
    """This node exits with an error. The message follows the job's name."""


@dataclass(frozen=True, slots=True)
class NodeSettings:
    job: str
    terms: pb.LaunchTerms
    addresses: tuple[str, ...]
    """Of the coordinator."""
    join_seconds: float
    started_at: float
    """By `time.monotonic()`."""
    own_address: str = ""
    store_port: int = 0


class LocalNode:
    def __init__(self, node_settings: NodeSettings, state: pb.NodeState) -> None:
        """`state` has what only the agent knows, such as the number of workers."""
        self.job, self.settings = node_settings.job, node_settings
        self.on_decision: Callable[[pb.Decision], None] = lambda decision: self.say(decision.text)
        host = node_settings.own_address or addresses.of_node(node_settings.addresses)
        # The workers inherit these variables. Behind a sidecar, they could only guess.
        self.own_address = os.environ[addresses.HOST] = host
        addresses.guide_gloo(host)
        self.store = RoundStore(host, node_settings.store_port)
        self._beacon = beacon.Beacon(host)
        state.job, state.node, state.release = self.job, secrets.randbits(63) + 1, RELEASE
        state.host, state.beacon = settings.host_name(), self._beacon.address
        os.environ[settings.AGENT] = str(state.node)
        state.terms.CopyFrom(node_settings.terms)
        dialer = Dialer(node_settings.addresses, Credentials.from_environment())
        self.attendance = Attendance(dialer, state, node_settings.started_at)
        self._orders = pb.Orders()
        self._decided: int | None = None
        """The serial of the last decision that this node has heard of."""
        self._said: set[str] = set()
        self._witnessing: threading.Thread | None = None
        self._joined_at = time.monotonic()
        self._cut_off: tuple[int, float, str] | None = None
        """The round whose store this node can't reach, since when, and the words for that."""

    @property
    def state(self) -> pb.NodeState:
        return self.attendance.state

    def say(self, text: str) -> None:
        """`text` follows the job's name."""
        with suppress(OSError):  # A terminal that is gone, or a full disk, must not end the job.
            sys.stderr.write(f"meshkeeper: {self.job} {printable(text, 2000)}\n")

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def next_orders(self, seconds: float) -> pb.Orders:
        """The latest orders, after waiting for at most so long for new ones."""
        attendance = self.attendance
        attendance.wait_for_news(self._orders, seconds)
        if attendance.refusal:
            raise attendance.refusal
        orders, is_new = attendance.orders, attendance.orders is not self._orders
        self._orders = orders
        if is_new and orders.HasField("round"):
            attendance.update(round=orders.round, seat=orders.seat if orders.seat.node else None)
        if is_new and orders.duty:
            unset_grpc_defaults()  # gRPC has read them by now, and they are not for our children.
            self._hear_decisions(orders)
        if orders.suspects and not (self._witnessing and self._witnessing.is_alive()):
            self._witnessing = threading.Thread(target=self._witness, daemon=True)
            self._witnessing.start()
        self._mind_the_wait(orders)
        self._mind_the_store(orders)
        return orders

    def note_store(self, round_number: int, address: str, error: Exception | None) -> None:
        """Any thread may report how an attempt to reach a round's store has gone."""
        earlier = self._cut_off
        since = earlier[1] if earlier and earlier[0] == round_number else time.monotonic()
        problem = (
            f"{self.state.host} can't reach node 0 at {address} ({error}). If that node runs, give "
            "each node an address on a network that all share, by --local-addr or MESHKEEPER_HOST"
        )
        self._cut_off = (round_number, since, problem) if error else None

    def leave(self, farewell: str, gives_up: bool = False) -> None:
        if self.state.phase == pb.NODE_PHASE_LEFT:
            return
        self.attendance.update(phase=pb.NODE_PHASE_LEFT, farewell=farewell, gives_up=gives_up)
        if self.attendance.has_been_answered:
            self.attendance.flush(_GOODBYE_SECONDS)
        self.attendance.close()
        self.store.close()
        self._beacon.close()

    def _hear_decisions(self, orders: pb.Orders) -> None:
        decisions = list(orders.decisions)
        if self._decided is None:  # What was decided before this node came is none of its news.
            is_over = orders.duty in (pb.DUTY_FINISHED, pb.DUTY_FAILED)
            is_own = is_over or orders.seat.node or (decisions and decisions[-1].kind == "waiting")
            self._decided = decisions[-1].serial - bool(is_own) if decisions else 0
        for decision in decisions:
            if decision.serial > self._decided or not decision.serial:
                self.on_decision(decision)
        self._decided = decisions[-1].serial if decisions else 0

    def _mind_the_wait(self, orders: pb.Orders) -> None:
        """Say what the node waits for, and give up on a launch that doesn't begin."""
        attendance, waited = self.attendance, time.monotonic() - self._joined_at
        unreachable = attendance.seconds_unreachable
        if not attendance.has_been_answered:
            if unreachable >= (settings.timeout(None) or settings.FIRST_CONTACT_SECONDS):
                raise attendance.unavailable()
        elif unreachable >= _SECONDS_BEFORE_SAYING:
            self.say_once("can't reach its coordinator, so a restart would have to wait")
        if self.state.HasField("round"):
            if orders.duty in (pb.DUTY_WAIT, pb.DUTY_RUN_SPARES) and not orders.seat.node:
                self.say_once(f"keeps {self.state.host} as a spare")
            return
        if waited >= self.settings.join_seconds:
            raise MissingRanksError(
                f"{self.job} did not start within {waited:.0f} s: it {orders.waiting}.\n"
                "Run the same command on every node. To wait longer, pass "
                "--rdzv-conf join_timeout=SECONDS."
            )
        if orders.waiting and waited >= _SECONDS_BEFORE_SAYING:
            self.say_once(orders.waiting)

    def _mind_the_store(self, orders: pb.Orders) -> None:
        """The workers would wait for the store until torch's timeout, and name no cure."""
        number, since, problem = self._cut_off or (0, 0.0, "")
        if problem and number == orders.round.number and orders.duty == pb.DUTY_RUN:
            waited = time.monotonic() - since
            if waited >= self.settings.join_seconds and not self.attendance.seconds_unreachable:
                raise LaunchEnded(f"can't start, because {problem}")
            if waited >= _SECONDS_BEFORE_SAYING:
                self.say_once(f"waits, because {problem}")

    def _witness(self) -> None:
        """Try the beacons of the nodes that the coordinator misses, for as long as it does."""
        while suspects := list(self.attendance.orders.suspects):
            signs = beacon.look_at_all([seat.beacon for seat in suspects])
            seen = list(zip(suspects, signs, strict=True))
            self.attendance.update(
                dead=[seat.node for seat, sign in seen if sign is beacon.Sign.DEAD],
                silent=[seat.node for seat, sign in seen if sign is beacon.Sign.SILENT],
            )
            time.sleep(SECONDS_BETWEEN_LOOKS)
        self.attendance.update(dead=[], silent=[])
