"""The loop of `meshkeeper launch`: it makes this node's workers match the coordinator's orders."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import (
    ChildFailedError,
    ProcessFailure,
    record,
)

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import settings
from .._torch.patches import elastic_agent
from .._torch.patches.elastic_agent import TorchAgent
from . import hooks, round_store
from .node import LocalNode, NodeSettings
from .options import LaunchOptions
from .reaper import Reaper
from .standbys import Standbys
from .workers import Workers

_ALONE_SECONDS = 3.0
"""How long a node that knows its launch to be over tries to tell the coordinator."""
_LONGEST_BACKOFF = 60.0
_FAILURES_REPORTED = 16
_NO_STORE = "localhost:0"


class LaunchEnded(MeshkeeperError):
    """This node exits with an error. The message follows the job's name."""


def run_agent(
    options: LaunchOptions,
    addresses: tuple[str, ...],
    started_at: float,
    folder: Path,
    reaper: Reaper,
    upkeep: Callable[[], None] | None,
    is_private: bool,
) -> int:
    """Returns the exit status. `upkeep` is called now and then, on the main thread."""
    own_address = options.own_address or ("localhost" if is_private else "")
    meeting = addresses, options.join_seconds, started_at, own_address, options.store_port
    state = pb.NodeState(
        workers=options.config.nproc_per_node,
        role=options.config.role,
        wanted_rank=options.node_rank,
        has_check=bool(options.check),
        phase=pb.NODE_PHASE_CHECKING if options.check else pb.NODE_PHASE_READY,
    )
    node = LocalNode(NodeSettings(options.job, options.terms, *meeting), state)
    if options.notice:
        node.say(options.notice)
    os.environ["MESHKEEPER_JOB"] = options.job
    options.config.rdzv_configs["node"] = node
    agent = Agent(options, node, folder, reaper, upkeep)

    @record  # As torchrun does, for a scheduler that reads TORCHELASTIC_ERROR_FILE.
    def run() -> None:
        try:
            elastic_agent.run_agent(options.config, options.program, options.arguments, agent.run)
        except LaunchEnded as ending:
            if agent.failures:
                raise ChildFailedError(options.script, agent.failures) from ending
            raise

    try:
        run()
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        node.say(str(error.__cause__))
    except LaunchEnded as ending:
        node.say(str(ending))
    else:
        return 0
    return 1


class Agent:
    def __init__(
        self,
        options: LaunchOptions,
        node: LocalNode,
        folder: Path,
        reaper: Reaper,
        upkeep: Callable[[], None] | None,
    ) -> None:
        self._upkeep = upkeep
        self.failures: dict[int, ProcessFailure] = {}
        """Of this node's workers in the last round, by rank, as torchrun reports them."""
        self._options, self._node, self._reaper = options, node, reaper
        self._standbys = Standbys(folder, reaper, options.is_warm)
        self._update = node.attendance.update
        self._reports = hooks.FailureReports(options.on_failure, node.job, reaper, node.say)
        self._workers: Workers | None = None
        self._check: hooks.Hook | None = None
        self._all_succeeded: Future[Any] | None = None
        self._replace_at: dict[int, tuple[float, float]] = {}
        """By local rank: when its next spare may start, and the pause before the one after."""
        self._signal: signal.Signals | None = None
        node.on_decision = self._on_decision

    def run(self, torch_agent: TorchAgent) -> None:
        """Returns once the job has finished or this node is drained, and raises otherwise."""
        self._torch = torch_agent
        self._catch_signals()
        if self._options.check:
            self._begin_check()
        farewell = ""
        try:
            while not (farewell := self._follow(self._next_orders())):
                self._reports.poll()
        finally:
            self._stop_workers(self._signal or signal.SIGTERM, gently=False)
            self._standbys.close()
            if self._check:
                self._check.kill()
            self._node.leave(farewell or self._node.state.farewell or "has exited")
            while self._reports.poll():
                time.sleep(0.05)

    def _next_orders(self) -> pb.Orders:
        if self._upkeep:
            self._upkeep()
        return self._node.next_orders(self._options.config.monitor_interval)

    def _follow(self, orders: pb.Orders) -> str:
        """Take one step toward the orders. Returns why the node leaves, if it does so content."""
        if orders.duty == pb.DUTY_FINISHED or self._has_finished_unheard(orders):
            return "has finished"
        if orders.duty == pb.DUTY_FAILED:
            raise LaunchEnded(orders.decisions[-1].text)
        if self._signal or orders.drain:
            return self._give_notice()
        state, number = self._node.state, orders.round.number
        should_run = orders.duty in (pb.DUTY_RUN, pb.DUTY_RUN_SPARES)
        if self._workers and not (should_run and number == state.started):
            self._stop_workers(signal.SIGTERM, orders.gently)
        if orders.duty == pb.DUTY_WAIT and not orders.store_address:  # No round is running.
            self._node.store.close()
            self._all_succeeded = None
            self._update(stopped=number)
        if self._check or (orders.check and state.checked < number):
            self._go_on_with_check(number)
        elif should_run and number > state.started:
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
            store_address=address,
            failures=[],
            succeeded=False,
        )
        self.failures, self._replace_at, self._all_succeeded = {}, {}, None
        os.environ[settings.ROUND] = orders.round.id
        plan = self._torch.plan(orders.round, orders.seat, address or _NO_STORE)
        self._workers = Workers(plan, self._options, self._standbys, is_spare, self._catch_signals)

    def _start_standbys(self, orders: pb.Orders) -> None:
        standbys, workers = self._standbys, self._workers
        if self._node.state.succeeded or not standbys.is_due(self._options.config.nproc_per_node):
            return
        if workers:
            self._update(may_preload_torch=standbys.may_preload_torch)
            if not orders.elastic or standbys.may_preload_torch:
                standbys.start(workers.plan, for_any_seat=orders.elastic)
        elif orders.preload_torch and not orders.seat.node:
            standbys.start(self._torch.plan(orders.round, pb.Seat(), _NO_STORE), for_any_seat=True)
            self._torch.end_round()

    def _monitor(self, workers: Workers, orders: pb.Orders) -> None:
        state, processes = self._node.state, workers.processes
        for process in processes.values():
            if any(map(process.has_started, orders.kill)):
                process.signal(signal.SIGKILL)
        known = {failure.pid: failure for failure in state.failures}
        failed = {rank: process for rank, process in processes.items() if process.exit_code}
        failures = [known.get(process.pid) or process.failure() for process in failed.values()]
        if self._signal:  # They may have got it too, and then an exit with 0 is no success.
            return
        self._update(
            failures=sorted(failures, key=lambda f: (f.secondary, f.at))[:_FAILURES_REPORTED]
        )
        for local_rank, process in failed.items():
            if process.rank is not None and process.pid not in known:
                self.failures[process.rank] = workers.context.failure_of(local_rank)
        if failures and not orders.elastic:
            self._stop_workers(signal.SIGTERM, gently=False)
        elif all(p.exit_code == 0 or p.pid in orders.forgiven for p in processes.values()):
            self._succeed(orders)
        for local_rank, process in failed.items() if self._workers else ():
            if process.pid in orders.replace:
                self._replace(workers, local_rank)

    def _replace(self, workers: Workers, local_rank: int) -> None:
        """A spare that fails as it starts is tried again less and less often."""
        now = time.monotonic()
        due, pause = self._replace_at.get(local_rank, (0.0, 0.0))
        if now >= due and not self._check:
            pause = min(2 * pause, _LONGEST_BACKOFF) if now - due < _LONGEST_BACKOFF else 0
            self._replace_at[local_rank] = now + pause, pause or 1.0
            workers.replace(local_rank)
            if self._options.check:
                self._check = hooks.Hook(self._options.check, hooks.CHECK_SECONDS, self._reaper)

    def _stop_workers(self, number: signal.Signals, gently: bool) -> None:
        if workers := self._workers:
            self._workers, chosen = None, self._options.stop_seconds
            seconds = self._torch.shutdown_seconds
            workers.stop(number, seconds, only_while_writing=not gently and chosen is None)
            self._torch.end_round()
        state = self._node.state
        phase = pb.NODE_PHASE_READY if state.phase == pb.NODE_PHASE_RUNNING else state.phase
        self._update(phase=phase, stopped=max(state.started, state.stopped))

    # ---- Endings

    def _succeed(self, orders: pb.Orders) -> None:
        self._update(succeeded=True)
        if self._all_succeeded is None and not orders.elastic:
            address = self._node.state.store_address
            self._all_succeeded = round_store.meet(address, "finish", orders.round.nodes)

    def _has_finished_unheard(self, orders: pb.Orders) -> bool:
        """A job must be able to finish without its coordinator, so nodes also tell each other."""
        state, unreachable = self._node.state, self._node.attendance.seconds_unreachable
        is_idle_spare = orders.store_address and not (orders.seat.node or orders.elastic)
        if unreachable and is_idle_spare and self._all_succeeded is None:
            self._all_succeeded = round_store.meet(orders.store_address, "finish", 0, arrives=False)
        meeting = self._all_succeeded
        if meeting and meeting.done() and not meeting.exception():
            self._update(launch_succeeded=True)
        is_over = state.launch_succeeded or (orders.elastic and state.succeeded)
        return is_over and unreachable >= _ALONE_SECONDS

    def _give_notice(self) -> str:
        number = self._signal or signal.SIGTERM
        farewell = f"got {number.name}" if self._signal else "was drained"
        self._update(phase=pb.NODE_PHASE_LEAVING, farewell=farewell)
        self._node.say(f"loses the node {self._node.state.host}, which {farewell}")
        self._stop_workers(number, gently=True)
        if self._signal:
            raise LaunchEnded(f"has stopped on this node, which {farewell}")
        return farewell

    def _catch_signals(self) -> None:
        """torch's own handler raises wherever the main thread happens to be."""

        def note(number: int, _: object) -> None:
            self._signal = self._signal or signal.Signals(number)

        for number in self._torch.signals:
            signal.signal(number, note)

    def _on_decision(self, decision: pb.Decision) -> None:
        if decision.kind != "ended":  # That is printed last, after torchrun's account of workers.
            self._node.say(decision.text)
        if decision.reporter == self._node.state.node:
            self._reports.report(decision)

    # ---- The user's check

    def _begin_check(self) -> None:
        self._update(phase=pb.NODE_PHASE_CHECKING)
        self._check = hooks.Hook(self._options.check, hooks.CHECK_SECONDS, self._reaper)

    def _go_on_with_check(self, round_number: int) -> None:
        if self._check is None:
            self._begin_check()
        elif (problem := self._check.problem()) is not None:
            self._check = None
            if problem:
                self._update(farewell="failed its --check")
                host = self._node.state.host
                raise LaunchEnded(f"keeps the node {host} out, because its --check {problem}")
            phase = pb.NODE_PHASE_RUNNING if self._workers else pb.NODE_PHASE_READY
            self._update(phase=phase, checked=round_number)
