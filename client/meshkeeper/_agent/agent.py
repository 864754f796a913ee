"""The loop of `meshkeeper launch`: it makes this node's workers match the coordinator's orders."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import settings
from .._torch.patches.elastic_agent import TorchAgent
from .fence import Fence
from .finish_line import FinishLine
from .hooks import FailureReports, NodeCheck
from .memory.launch_memory import LaunchMemory
from .node import LaunchEnded, LocalNode
from .options import LaunchOptions
from .reaper import Reaper
from .standbys import Standbys
from .workers import Workers

_LONGEST_PAUSE = 0.1
"""A longer `--monitor-interval` would only delay signals and restarts."""
_VERDICT_SECONDS = 15.0
"""The time left to the coordinator, whose account of a hang is the better one."""
_FAILURES_REPORTED = 16
_FINISHED = "has finished"
_NO_STORE = "localhost:0"


class Agent:
    def __init__(
        self,
        options: LaunchOptions,
        node: LocalNode,
        folder: Path,
        reaper: Reaper,
        upkeep: Callable[[], None] | None,
    ) -> None:
        self.failures: dict[int, ProcessFailure] = {}
        """Of this node's workers in the last round, by rank, as torchrun reports them."""
        self.was_drained = False
        self._options, self._node, self._upkeep = options, node, upkeep
        self._update = node.attendance.update
        self._standbys = Standbys(folder, reaper, options.is_warm)
        self._check = NodeCheck(options.check, node, reaper)
        self._reports = FailureReports(options.on_failure, node, reaper)
        self._finish_line, self._fence = FinishLine(node), Fence(node)
        self._memory = LaunchMemory(node, folder, options.checkpoint_memory)
        self._workers: Workers | None = None
        self._signal: signal.Signals | None = None
        node.on_decision = self._on_decision

    def run(self, torch_agent: TorchAgent) -> None:
        """Returns once the job has finished or this node is drained, and raises otherwise."""
        self._torch = torch_agent
        self._catch_signals()
        self._check.start()
        farewell = ""
        try:
            while not (farewell := self._follow(self._next_orders())):
                self._reports.poll()
                self._memory.report()
        finally:
            self._stop_workers(self._signal or signal.SIGTERM, gently=False)
            self._standbys.close()
            self._check.kill()
            with self._memory.leaving(farewell == _FINISHED, is_content=bool(farewell)):
                self._node.leave(farewell or self._node.state.farewell or "has exited")
                self._reports.wait()

    def _next_orders(self) -> pb.Orders:
        if self._upkeep:
            self._upkeep()
        return self._node.next_orders(min(self._options.config.monitor_interval, _LONGEST_PAUSE))

    def _follow(self, orders: pb.Orders) -> str:
        """Take one step toward the orders. Returns the reason, if the node is to exit with 0."""
        if orders.duty == pb.DUTY_FINISHED or self._finish_line.is_crossed_unheard(orders):
            self._finish_line.wait_for_the_others()
            return _FINISHED
        if orders.duty == pb.DUTY_FAILED:
            raise LaunchEnded(orders.decisions[-1].text)
        if self._signal or orders.drain:
            return self._give_notice()
        started, number = self._node.state.started, orders.round.number
        should_run = orders.duty in (pb.DUTY_RUN, pb.DUTY_RUN_SPARES)
        if not (should_run and number == started):
            self._stop_workers(signal.SIGTERM, orders.gently)
            self._node.store.close()
        if orders.duty == pb.DUTY_WAIT and not orders.store_address:  # No round is running.
            self._update(stopped=number)
        if self._check.has_passed(orders) and should_run and number > started:
            self._start_workers(orders)
        if self._workers:
            self._monitor(self._workers, orders)
        self._start_standbys(orders)
        return ""

    # ---- Workers

    def _start_workers(self, orders: pb.Orders) -> None:
        address, is_spare = orders.store_address, orders.duty == pb.DUTY_RUN_SPARES
        if not is_spare and orders.seat.node_rank == 0:
            address = self._node.store.open()
        if not (address or is_spare):
            return
        self._update(
            phase=pb.NODE_PHASE_RUNNING,
            started=orders.round.number,
            stopped=orders.round.number - 1,
            store_address=address,
            failures=[],
            succeeded=False,
        )
        os.environ[settings.ROUND] = orders.round.id
        if not is_spare:
            self._memory.begin_round(orders, address)
        plan = self._torch.plan(orders.round, orders.seat, address or _NO_STORE)
        self._workers = Workers(plan, self._options, self._standbys, is_spare, self._catch_signals)
        self.failures = self._workers.failures_by_rank

    def _start_standbys(self, orders: pb.Orders) -> None:
        standbys, workers = self._standbys, self._workers
        # Under attempts(), a replacement starts as a spare, and so without a rank.
        for_any_seat = orders.elastic or not workers
        if workers and not self._node.state.succeeded and standbys.have_workers_settled():
            self._update(may_preload_torch=standbys.may_preload_torch)
            if not for_any_seat or standbys.may_preload_torch:
                standbys.start(workers.plan, for_any_seat)
        elif not (workers or standbys.are_started) and orders.preload_torch:
            standbys.start(self._torch.plan(orders.round, pb.Seat(), _NO_STORE), for_any_seat)
            self._torch.end_round()

    def _monitor(self, workers: Workers, orders: pb.Orders) -> None:
        workers.kill(orders.kill)
        must_pause = self._fence.must_pause(orders)
        workers.set_paused(must_pause)
        if not must_pause:
            self._kill_if_frozen(workers, orders)
        failures = workers.failures()
        have_succeeded = workers.have_succeeded(but=orders.forgiven)
        if self._signal:  # The workers may have got it too, and then an exit with 0 is no success.
            return
        self._update(failures=failures[:_FAILURES_REPORTED])
        if failures and not orders.elastic:
            self._stop_workers(signal.SIGTERM, gently=False)
        elif have_succeeded:
            self._finish_line.arrive(orders)
        elif not self._check.is_running and workers.replace(orders.replace):
            self._check.start()

    def _kill_if_frozen(self, workers: Workers, orders: pb.Orders) -> None:
        """The coordinator learns of a hang from the ranks that wait, and here none may be left."""
        limit = self._options.terms.hang_timeout
        if limit and workers.seconds_frozen() >= limit + _VERDICT_SECONDS * (
            orders.round.nodes > 1
        ):
            host = self._node.state.host
            self._node.say_once(f"kills the workers on {host}, because a signal has stopped them")
            workers.kill([process.pid for process in workers.processes.values()])

    def _stop_workers(self, number: signal.Signals, gently: bool) -> None:
        state = self._node.state
        if workers := self._workers:
            self._workers = None
            # The job has gone on without these, and they might save an old state over a new one.
            if self._node.attendance.orders.round.number > state.started:
                number = signal.SIGKILL
            is_patient = gently or self._options.has_shutdown_timeout
            workers.stop(number, self._torch.shutdown_seconds, only_while_writing=not is_patient)
            self._torch.end_round()
            self._memory.end_round()
        phase = pb.NODE_PHASE_READY if state.phase == pb.NODE_PHASE_RUNNING else state.phase
        self._update(phase=phase, stopped=max(state.started, state.stopped))

    # ---- Signals and decisions

    def _give_notice(self) -> str:
        farewell = f"got {self._signal.name}" if self._signal else "was drained"
        self._update(phase=pb.NODE_PHASE_LEAVING, farewell=farewell)
        self._node.say(f"loses the node {self._node.state.host}, which {farewell}")
        self._stop_workers(self._signal or signal.SIGTERM, gently=True)
        if self._signal:
            raise LaunchEnded(f"has stopped on this node, which {farewell}")
        self.was_drained = True
        return farewell

    def _catch_signals(self) -> None:
        """torch's own handler raises wherever the main thread happens to be."""

        def note(number: int, _: object) -> None:
            if self._signal == number == signal.SIGINT:  # A second Ctrl-C doesn't wait for saves.
                raise KeyboardInterrupt
            self._signal = self._signal or signal.Signals(number)

        for number in self._torch.signals:
            signal.signal(number, note)

    def _on_decision(self, decision: pb.Decision) -> None:
        if decision.kind != "ended":  # That is printed last, after torchrun's account of workers.
            self._node.say(decision.text)
        if decision.reporter == self._node.state.node:
            self._reports.report(decision)
