"""A model of `meshkeeper launch`. It follows orders as client/meshkeeper/_agent does."""

import signal

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import ATTEND_SECONDS
from meshkeeper_proto.v1 import nodes_pb2 as pb

_KEEPALIVE_SECONDS = 6.0
_GATHERING_SECONDS = 3.0
_ALONE_SECONDS = 3.0
_CHECK_SECONDS = 1.0


class Agent:
    def __init__(self, cluster, host, terms, workers, age=0.0, **fields):
        self.cluster, self.host, self.id = cluster, host, next(cluster.ids)
        self.state = pb.NodeState(job="job-42", node=self.id, host=host, terms=terms, **fields)
        self.state.workers, self.state.beacon = workers, f"{host}:1"
        self.orders = pb.Orders()
        self.workers = []
        self.heard = []
        """Each decision that it has printed."""
        self.starts = []
        """The round and the seat of each time that it has started workers."""
        self.status = self.refusal = None
        """Its exit status, and the error that the coordinator refused it with."""
        self.is_frozen = self.is_cut_off = self.is_signalled = False
        """A node that is cut off can't reach the coordinator, but its peers can reach it."""
        self.checks, self.passes_check = 0, True
        self.stop_seconds = 0.0
        self._started_at = self._reached_at = cluster.now - age
        self._call = self._sent = self._answer = self._answered = None
        self._serial = self._next_talk = self._deadline = self._wakeups = 0
        self._check_ends = self._stop_ends = None
        self.state.phase = pb.NODE_PHASE_READY
        if self.state.has_check:
            self._begin_check()

    def __repr__(self):
        return self.host

    @property
    def node_rank(self):
        return self.orders.seat.node_rank if self.orders.seat.node else None

    @property
    def is_in_touch(self):
        return self.cluster.core is not None and not (self.is_cut_off or self.is_frozen)

    def kill(self):
        """As `kill -9`, which ends its workers too."""
        self._exit(-signal.SIGKILL)

    def step(self):
        if self.is_in_touch and self.status is None:
            self._reached_at = self.cluster.now
            self._talk()
        elif self.cluster.now - self._reached_at >= _KEEPALIVE_SECONDS:
            self.hang_up()
        if self.status is None and not self.is_frozen:
            self._follow(self.orders)

    # ---- Its calls, and in place of rpc/attending.py

    def hang_up(self):
        if self._call and self.cluster.core:
            self.cluster.core.on_node_call_end(self._call, self.cluster.now)
        self._call = self._answer = self._answered = None

    def _talk(self):
        cluster = self.cluster
        if cluster.now < self._next_talk:
            return
        if self._answer:
            self._take(self._answer)
        is_new = self._call is None or self._sent != self.state
        if is_new:
            self._begin_call()
        is_over = cluster.now >= self._deadline or self._answered != self._sent
        if self._call and (is_new or is_over or self._wakeups != cluster.wakeups):
            self._wakeups = cluster.wakeups
            try:
                orders = cluster.core.orders_for("job-42", self._call, cluster.now)
            except MeshkeeperError as error:
                self.refusal = error
                self._leave(1)
                return
            if is_over or orders.digest != self.orders.digest:
                orders.waiting = cluster.core.awaited_by("job-42", self._call, cluster.now)
                self.hang_up()
                self._answer, self._next_talk = orders, cluster.now + cluster.lag()

    def _begin_call(self):
        cluster, answered = self.cluster, self._answered
        self.hang_up()
        self._answered, self._sent, self._serial = answered, _copy(self.state), self._serial + 1
        request = _copy(self.state)
        request.serial, request.age = self._serial, cluster.now - self._started_at
        seconds = ATTEND_SECONDS if request.HasField("round") else _GATHERING_SECONDS
        self._deadline = cluster.now + seconds
        try:
            self._call = cluster.core.on_node_call(request, cluster.quota, cluster.now)
        except MeshkeeperError as error:
            self.refusal = error
            self._exit(1)
        cluster.settle()

    def _take(self, orders):
        self.orders, self._answer, self._answered = orders, None, self._sent
        if orders.HasField("round"):
            self.state.round.CopyFrom(orders.round)
            self.state.ClearField("seat")
            if orders.seat.node:
                self.state.seat.CopyFrom(orders.seat)
        self.heard += (decision for decision in orders.decisions if decision not in self.heard)

    # ---- Its loop

    def _follow(self, orders):
        state, number = self.state, orders.round.number
        self._witness(orders)
        if orders.duty == pb.DUTY_FINISHED or self._has_finished_unheard(orders):
            return self._leave(0, "has finished")
        if orders.duty == pb.DUTY_FAILED:
            return self._leave(1)
        if self.is_signalled or orders.drain:
            state.phase = pb.NODE_PHASE_LEAVING
            state.farewell = "got SIGTERM" if self.is_signalled else "was drained"
            return self._stop_workers() and self._leave(int(self.is_signalled))
        should_run = orders.duty in (pb.DUTY_RUN, pb.DUTY_RUN_SPARES)
        is_current = should_run and number == state.started and self._stop_ends is None
        if self.workers and not is_current and not self._stop_workers():
            return None
        if orders.duty == pb.DUTY_WAIT and not orders.store_address:
            state.stopped = number
        if self._check_ends or (orders.check and state.checked < number):
            self._go_on_with_check(number)
        elif should_run and number > state.started:
            self._start_workers(orders)
        return self.workers and self._monitor(orders)

    def _start_workers(self, orders):
        state, is_spare = self.state, orders.duty == pb.DUTY_RUN_SPARES
        # The same in every round, as with a fixed port.
        is_first = not is_spare and orders.seat.node_rank == 0
        address = f"{self.host}:29500" if is_first else orders.store_address
        if address or is_spare:
            state.phase, state.started = pb.NODE_PHASE_RUNNING, orders.round.number
            state.store_address, state.succeeded, state.stopped = address, False, state.started - 1
            del state.failures[:]
            self.starts.append((orders.round, orders.seat))
            ranks = (None if is_spare else orders.seat.first_rank + n for n in range(state.workers))
            self.workers = [self.cluster.start_worker(self, orders.round, rank) for rank in ranks]

    def _monitor(self, orders):
        for worker in self.workers:
            if worker.pid in orders.kill:
                worker.end(-signal.SIGKILL)
        failed = [worker for worker in self.workers if worker.exit_code]
        del self.state.failures[:]
        self.state.failures.extend(worker.failure for worker in failed)
        if failed and not orders.elastic:
            self._stop_workers()
        elif all(w.exit_code == 0 or w.pid in orders.forgiven for w in self.workers):
            self.state.succeeded = True
        for worker in failed if self.workers else ():
            if worker.pid in orders.replace:
                spare = self.cluster.start_worker(self, orders.round, None)
                self.workers[self.workers.index(worker)] = spare

    def _stop_workers(self):
        """Returns whether they have ended."""
        if self._stop_ends is None:
            self._stop_ends = self.cluster.now + self.stop_seconds
        if self.workers and self.cluster.now < self._stop_ends:
            return False
        self._end_workers()
        self._stop_ends, self.state.stopped = None, max(self.state.started, self.state.stopped)
        if self.state.phase == pb.NODE_PHASE_RUNNING:
            self.state.phase = pb.NODE_PHASE_READY
        return True

    def _end_workers(self):
        for worker in self.workers:
            worker.end(-signal.SIGTERM)
        self.workers = []

    def _has_finished_unheard(self, orders):
        """Nodes tell each other through the round's store, and a spare looks there if it must."""
        state, unreachable = self.state, self.cluster.now - self._reached_at
        is_unsure = unreachable or orders.suspects
        is_idle_spare = is_unsure and orders.store_address and not orders.seat.node
        if not orders.elastic and (state.succeeded or is_idle_spare):
            state.launch_succeeded |= self.cluster.have_all_succeeded(self, orders.round)
        return state.launch_succeeded and unreachable >= _ALONE_SECONDS

    def _witness(self, orders):
        others = [self.cluster.agent_with(seat.node) for seat in orders.suspects]
        self.state.dead[:] = [other.id for other in others if other.status is not None]
        self.state.silent[:] = [other.id for other in others if other.is_frozen]

    def _begin_check(self):
        self.state.phase, self.checks = pb.NODE_PHASE_CHECKING, self.checks + 1
        self._check_ends = self.cluster.now + _CHECK_SECONDS

    def _go_on_with_check(self, number):
        if self._check_ends is None:
            self._begin_check()
        elif self.cluster.now >= self._check_ends:
            self._check_ends, self.state.phase, self.state.checked = (
                None,
                pb.NODE_PHASE_READY,
                number,
            )
            if not self.passes_check:
                self._leave(1, "failed its --check")

    def _leave(self, status, farewell=""):
        self._end_workers()
        state = self.state
        state.stopped = max(state.started, state.stopped)
        state.phase, state.farewell = pb.NODE_PHASE_LEFT, farewell or state.farewell or "has exited"
        if self.is_in_touch:
            self._begin_call()
        self._exit(status)

    def _exit(self, status):
        self._end_workers()
        self.status, self.is_frozen = status, False
        if not self.is_cut_off:
            self.hang_up()


def _copy(state):
    return pb.NodeState.FromString(state.SerializeToString())
