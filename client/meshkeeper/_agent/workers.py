"""A node's worker processes in one round."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from meshkeeper_proto.limits import MAX_EXCEPTION_LENGTH
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._torch.elastic_agent import AdoptedProcesses, WorkerPlan, start_process
from . import worker_main
from .options import Options
from .reaper import Reaper

_IDLE_SECONDS = 1.0
_WRITING_BYTES = 64 << 10
"""A worker that writes this much in `_IDLE_SECONDS` may be saving a checkpoint."""
# A spare of attempts() gets its rank from the coordinator.
_OF_A_RANK = (
    *("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
)


class Process:
    """An interpreter that waits at its gate until it is let go."""

    def __init__(self, plan: WorkerPlan, local_rank: int, folder: Path, reaper: Reaper) -> None:
        self.rank: int | None = None
        """None for a spare."""
        self._reaper, self._folder = reaper, Path(tempfile.mkdtemp(dir=folder))
        os.mkfifo(self._folder / worker_main.GATE)
        self._gate = os.open(self._folder / worker_main.GATE, os.O_RDWR)
        command = [sys.executable, "-u", "-m", worker_main.__name__, str(self._folder)]
        command += (plan.program, *plan.arguments[local_rank])
        self.handler = start_process(plan, local_rank, command)
        self.pid: int = self.handler.proc.pid
        reaper.add(self.pid)

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.handler.proc.poll()
        return code

    def let_go(
        self, environment: Mapping[str, str], logs: tuple[str, str], options: Options
    ) -> None:
        self.rank = int(environment["RANK"]) if "RANK" in environment else None
        start = {"environment": environment, "logs": logs}
        text = json.dumps({**start, "share": options.share, "rules": options.rules})
        (self._folder / "start.json").write_text(text)
        os.write(self._gate, b"!")

    def failure(self) -> pb.WorkerFailure:
        failure = pb.WorkerFailure(
            rank=self.rank, pid=self.pid, exit_code=self.exit_code or 0, at=time.time()
        )
        with suppress(OSError, ValueError):
            word = json.loads((self._folder / worker_main.FAILURE).read_text())
            word["exception"] = word["exception"][:MAX_EXCEPTION_LENGTH]
            failure.MergeFrom(pb.WorkerFailure(**word))
        return failure

    def signal(self, number: int) -> None:
        """Like torchrun, to all that the worker has started too."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def has_started(self, pid: int) -> bool:
        with suppress(OSError):
            return os.getsid(pid) == self.pid
        return False

    def bytes_written(self) -> int:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return sum(p.io_counters().write_chars for p in (process, *process.children(True)))
        return 0

    def discard(self) -> None:
        """A dead worker's children, such as its loader's workers, would keep its sockets open."""
        self.signal(signal.SIGKILL)
        self._reaper.remove(self.pid)
        os.close(self._gate)
        shutil.rmtree(self._folder, ignore_errors=True)


class Workers:
    def __init__(
        self,
        plan: WorkerPlan,
        options: Options,
        obtain: Callable[[WorkerPlan, int], Process],
        after_start: Callable[[], None],
    ) -> None:
        self._plan, self._options, self._obtain = plan, options, obtain
        self.processes = {rank: obtain(plan, rank) for rank in plan.environments}
        handlers = {rank: process.handler for rank, process in self.processes.items()}
        self.context = AdoptedProcesses(plan, handlers, after_start)

    def let_go(self, as_spares: bool) -> None:
        self.context.start()
        for local_rank in self.processes:
            self._let_go(local_rank, as_spares)

    def replace(self, local_rank: int) -> None:
        """Start a spare of attempts() in the place of a worker that has ended."""
        self.processes[local_rank].discard()
        process = self.processes[local_rank] = self._obtain(self._plan, local_rank)
        self.context.subprocess_handlers[local_rank] = process.handler
        self._let_go(local_rank, as_spare=True)

    def _let_go(self, local_rank: int, as_spare: bool) -> None:
        environment = {**os.environ, **self._plan.environments[local_rank]}
        if as_spare:
            environment = {k: v for k, v in environment.items() if k not in _OF_A_RANK}
            environment["MESHKEEPER_SPARE"] = "1"
        logs = self.context.stdouts[local_rank], self.context.stderrs[local_rank]
        self.processes[local_rank].let_go(environment, logs, self._options)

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

    def _running(self) -> Iterable[Process]:
        return (process for process in self.processes.values() if process.exit_code is None)
