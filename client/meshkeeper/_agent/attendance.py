"""A node's open call to the coordinator, which carries its state there and its orders back."""

from __future__ import annotations

import threading
import time
from typing import Any

import grpc

from meshkeeper_proto.errors import CoordinatorUnavailableError, MeshkeeperError
from meshkeeper_proto.limits import ATTEND_SECONDS
from meshkeeper_proto.transport.dialing import Dialer
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub


class Attendance:
    """Any thread may use it. The state and the orders are replaced, and never changed in place."""

    def __init__(self, dialer: Dialer, state: pb.NodeState, started_at: float) -> None:
        """`started_at` is by `time.monotonic()`, like all times here."""
        self.state, self.orders = state, pb.Orders()
        self.refusal: MeshkeeperError | None = None
        """Why the coordinator won't have this node."""
        self.has_been_answered = False
        self._failing_since: float | None = None
        self._dialer, self._started_at = dialer, started_at
        self._changed = threading.Condition()
        self._answered: pb.NodeState | None = None
        """The state for which `orders` were given."""
        self._call: Any = None
        self._serial = 0
        self._is_closed = False
        threading.Thread(target=self._run, name="meshkeeper-attendance", daemon=True).start()

    @property
    def seconds_unreachable(self) -> float:
        since = self._failing_since
        return 0.0 if since is None else time.monotonic() - since

    def unavailable(self) -> CoordinatorUnavailableError:
        return self._dialer.unavailable(round(self.seconds_unreachable))

    def update(self, **fields: Any) -> None:
        """Tell the coordinator of a change, in the background. None clears a field."""
        with self._changed:
            kept = {field.name: value for field, value in self.state.ListFields()}
            state = pb.NodeState(**{**kept, **fields})
            if state != self.state:
                self.state = state
                if self._call:
                    self._call.cancel()

    def wait_for_news(self, seen: pb.Orders, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.orders is not seen or self.refusal, seconds)

    def flush(self, seconds: float) -> None:
        """Wait until the coordinator has answered the present state, if it does so in time."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered is self.state or self.refusal, seconds)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            if self._call:
                self._call.cancel()

    def _run(self) -> None:
        while not (self._is_closed or self.refusal):
            began = time.monotonic()
            try:
                with self._dialer.channel() as channel:
                    while not self._is_closed:
                        self._ask(CoordinatorStub(channel))
            except grpc.RpcError as error:
                self._failing_since, self._answered = self._failing_since or time.monotonic(), None
                self._judge(error)
                time.sleep(self._dialer.failed(error, time.monotonic() - began))

    def _ask(self, stub: CoordinatorStub) -> None:
        with self._changed:
            state, request = self.state, pb.NodeState()
            self._serial += 1
            request.CopyFrom(state)
            request.serial, request.age = self._serial, time.monotonic() - self._started_at
            # Without a digest the answer comes at once, which shows that the state has arrived.
            request.digest = self.orders.digest if state is self._answered else b""
            metadata = self._dialer.metadata()
            self._call = stub.Attend.future(request, timeout=2 * ATTEND_SECONDS, metadata=metadata)
        try:
            orders = self._call.result()
        except grpc.FutureCancelledError:
            return
        with self._changed:
            self.orders, self._answered = orders, state
            self.has_been_answered, self._failing_since = True, None
            self._changed.notify_all()

    def _judge(self, error: Any) -> None:
        refusal = self._dialer.refusal(error)
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            refusal = CoordinatorUnavailableError(
                f"{self._dialer.target} is no coordinator, or one of an older release: upgrade it"
            )
        # Training must outlast a token that is being rotated, so a running node only tries again.
        if refusal and self.state.phase != pb.NODE_PHASE_RUNNING:
            with self._changed:
                self.refusal = refusal
                self._changed.notify_all()
