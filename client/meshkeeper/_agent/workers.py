"""A node's worker processes in one round."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._torch.patches.elastic_agent import AdoptedProcesses, WorkerPlan
from .options import LaunchOptions
from .process import WorkerProcess
from .standbys import Standbys

_LONGEST_BACKOFF = 60.0
_IDLE_SECONDS = 1.0
_WRITING_BYTES = 64 << 10
"""A worker that writes this much in `_IDLE_SECONDS` may be saving a checkpoint."""
# A spare of attempts() gets its rank and its store from the coordinator. Scripts read RANK before
# their loop too, so it has torch's -1 until then.
_FOR_A_SPARE = {"MESHKEEPER_SPARE": "1", "RANK": "-1", "GROUP_RANK": "-1", "ROLE_RANK": "-1"}
_NOT_FOR_A_SPARE = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")


class Workers:
    def __init__(
        self,
        plan: WorkerPlan,
        options: LaunchOptions,
        standbys: Standbys,
        as_spares: bool,
        after_start: Callable[[], None],
    ) -> None:
        self.plan, self._options, self._standbys = plan, options, standbys
        self.failures_by_rank: dict[int, ProcessFailure] = {}
        """As torchrun reports them."""
        self._failures: dict[int, pb.WorkerFailure] = {}
        """By local rank, until the worker is replaced."""
        self._replace_at: dict[int, tuple[float, float]] = {}
        """By local rank: when its next spare may start, and the pause before the one after."""
        self._frozen_seconds, self._looked_at = 0.0, time.monotonic()
        self._are_paused = False
        self.processes = {
            rank: standbys.obtain(plan, rank, as_spares) for rank in plan.environments
        }
        handlers = {rank: process.handler for rank, process in self.processes.items()}
        self.context = AdoptedProcesses(plan, handlers, after_start)
        self.context.start()
        for local_rank in self.processes:
            self._let_go(local_rank, as_spares)

    def failures(self) -> list[pb.WorkerFailure]:
        """Of the workers that have ended badly, with the likeliest cause first."""
        for local_rank, process in self.processes.items():
            if process.exit_code and local_rank not in self._failures:
                self._failures[local_rank] = process.failure()
                if process.rank is not None:
                    self.failures_by_rank[process.rank] = self.context.failure_of(local_rank)
        return sorted(self._failures.values(), key=lambda failure: (failure.secondary, failure.at))

    def have_succeeded(self, but: Collection[int]) -> bool:
        return all(p.exit_code == 0 or p.pid in but for p in self.processes.values())

    def seconds_frozen(self) -> float:
        """For how long all have been stopped by a signal. It must be asked often."""
        before, self._looked_at = self._looked_at, time.monotonic()
        # A scheduler that suspends a job stops the agent too, and that time doesn't count.
        self._frozen_seconds += min(self._looked_at - before, 1.0)
        if not any(self._running()) or not all(process.is_frozen() for process in self._running()):
            self._frozen_seconds = 0.0
        return self._frozen_seconds

    def set_paused(self, paused: bool) -> None:
        if paused != self._are_paused:
            self._are_paused = paused
            for process in self._running():
                process.signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self, pids: Collection[int]) -> None:
        """Kill each worker that is one of these processes, or has started one of them."""
        for process in self.processes.values():
            if any(map(process.has_started, pids)):
                process.signal(signal.SIGKILL)

    def replace(self, pids: Collection[int]) -> bool:
        """Start spares of attempts() in the place of these failed workers. Returns if any began."""
        failed = [rank for rank, failure in self._failures.items() if failure.pid in pids]
        due = list(filter(self._take_turn, failed))
        for local_rank in due:
            del self._failures[local_rank]
            self.processes[local_rank].discard()
            process = self._standbys.obtain(self.plan, local_rank, as_spare=True)
            self.processes[local_rank] = process
            self.context.subprocess_handlers[local_rank] = process.handler
            self._let_go(local_rank, as_spare=True)
        return bool(due)

    def _take_turn(self, local_rank: int) -> bool:
        """A spare that fails as it starts is tried again less and less often."""
        now = time.monotonic()
        due, pause = self._replace_at.get(local_rank, (0.0, 0.0))
        if now >= due:
            pause = min(2 * pause, _LONGEST_BACKOFF) if now - due < _LONGEST_BACKOFF else 0
            self._replace_at[local_rank] = now + pause, pause or 1.0
        return now >= due

    def _let_go(self, local_rank: int, as_spare: bool) -> None:
        environment = {**os.environ, **self.plan.environments[local_rank]}
        if as_spare:
            environment = {k: v for k, v in environment.items() if k not in _NOT_FOR_A_SPARE}
            environment |= _FOR_A_SPARE
        self.processes[local_rank].let_go(
            environment,
            logs=(self.context.stdouts[local_rank], self.context.stderrs[local_rank]),
            share=self._options.share,
            rules=self._options.rules,
            record=str(self._standbys.record_of(local_rank).path) if self._options.is_warm else "",
        )

    def stop(self, number: signal.Signals, seconds: float, only_while_writing: bool) -> None:
        """Signal the workers, and kill those that are left after `seconds`.

        After a fault, a worker that handles the signal is mostly blocked for good, and a restart
        shouldn't wait for it. But a kill in the middle of a save would leave half a checkpoint.
        """
        written, deadline = self._bytes_written(), time.monotonic() + seconds
        for process in self._running():
            process.signal(signal.SIGKILL if self._are_paused else number)
        try:
            while not self._wait(min(deadline - time.monotonic(), _IDLE_SECONDS)):
                before, written = written, self._bytes_written()
                is_idle = abs(written - before) < _WRITING_BYTES
                if time.monotonic() >= deadline or (only_while_writing and is_idle):
                    break
        finally:
            for process in self.processes.values():
                process.signal(signal.SIGKILL)
            self._wait(1)  # torch would warn of each process that it still finds.
            self.context.close(signal.SIGKILL)
            for process in self.processes.values():
                process.discard()

    def _wait(self, seconds: float) -> bool:
        """Returns whether all have ended."""
        deadline = time.monotonic() + seconds
        while any(self._running()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return not any(self._running())

    def _bytes_written(self) -> int:
        return sum(process.bytes_written() for process in self._running())

    def _running(self) -> Iterable[WorkerProcess]:
        return (process for process in self.processes.values() if process.exit_code is None)
