"""A node's worker processes in one round."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable

from .._torch.patches.elastic_agent import AdoptedProcesses, WorkerPlan
from .options import LaunchOptions
from .process import WorkerProcess
from .standbys import OF_A_SEAT, Standbys

_IDLE_SECONDS = 1.0
_WRITING_BYTES = 64 << 10
"""A worker that writes this much in `_IDLE_SECONDS` may be saving a checkpoint."""
# A spare of attempts() gets its rank and its store from the coordinator.
_NOT_FOR_A_SPARE = (*OF_A_SEAT, "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")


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
        self.processes = {
            rank: standbys.obtain(plan, rank, as_spares) for rank in plan.environments
        }
        handlers = {rank: process.handler for rank, process in self.processes.items()}
        self.context = AdoptedProcesses(plan, handlers, after_start)
        self.context.start()
        for local_rank in self.processes:
            self._let_go(local_rank, as_spares)

    def replace(self, local_rank: int) -> None:
        """Start a spare of attempts() in the place of a worker that has ended."""
        self.processes[local_rank].discard()
        process = self.processes[local_rank] = self._standbys.obtain(self.plan, local_rank, True)
        self.context.subprocess_handlers[local_rank] = process.handler
        self._let_go(local_rank, as_spare=True)

    def _let_go(self, local_rank: int, as_spare: bool) -> None:
        environment = {**os.environ, **self.plan.environments[local_rank]}
        if as_spare:
            environment = {k: v for k, v in environment.items() if k not in _NOT_FOR_A_SPARE}
            environment["MESHKEEPER_SPARE"] = "1"
        record = self._standbys.record_of(local_rank)
        self.processes[local_rank].let_go(
            environment,
            logs=(self.context.stdouts[local_rank], self.context.stderrs[local_rank]),
            share=self._options.share,
            rules=self._options.rules,
            record=str(record.path) if record else "",
        )

    def stop(self, number: signal.Signals, seconds: float, only_while_writing: bool) -> None:
        """Signal the workers, and kill those that are left after `seconds`.

        After a fault, a worker that handles the signal is mostly blocked for good, and a restart
        shouldn't wait for it. But a kill in the middle of a save would leave half a checkpoint.
        """
        running = list(self._running())
        for process in running:
            process.signal(number)
        deadline = time.monotonic() + seconds
        written, active_at = 0, time.monotonic()
        while running and time.monotonic() < deadline:
            time.sleep(0.01)
            running = list(self._running())
            if only_while_writing and time.monotonic() - active_at >= _IDLE_SECONDS:
                before, written = written, sum(process.bytes_written() for process in running)
                if abs(written - before) < _WRITING_BYTES:
                    break
                active_at = time.monotonic()
        for process in self.processes.values():
            process.signal(signal.SIGKILL)
        self.context.close(signal.SIGKILL)
        for process in self.processes.values():
            process.discard()

    def _running(self) -> Iterable[WorkerProcess]:
        return (process for process in self.processes.values() if process.exit_code is None)
