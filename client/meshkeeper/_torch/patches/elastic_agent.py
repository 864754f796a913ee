"""torchrun's agent, as `meshkeeper launch` uses it.

torchrun works out a round's variables and starts its processes in one step, and its loop restarts
them by rules of its own. Here the step is taken apart, so that processes which are running already
can take over, and the loop is the caller's.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import local_elastic_agent
from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerState
from torch.distributed.elastic.multiprocessing.api import SubprocessContext
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.multiprocessing.subprocess_handler import (
    SubprocessHandler,
    get_subprocess_handler,
)
from torch.distributed.launcher import api as launcher

from meshkeeper_proto.v1 import nodes_pb2 as pb


@dataclass(frozen=True, slots=True)
class WorkerPlan:
    """What torchrun would start. The dictionaries are by local rank."""

    program: str
    arguments: dict[int, tuple[str, ...]]
    environments: dict[int, dict[str, str]]
    """Only the variables that it adds to its own."""
    context_options: dict[str, Any]

    def pids(self) -> dict[int, int]:
        return {}


class TorchAgent(local_elastic_agent.LocalElasticAgent):
    loop: Callable[[TorchAgent], None]

    @property
    def signals(self) -> list[signal.Signals]:
        """Those that are passed on to the workers."""
        names = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
        known = signal.Signals.__members__
        return [known[name] for name in map(str.strip, names.split(",")) if name in known]

    @property
    def shutdown_seconds(self) -> float:
        return getattr(self, "_shutdown_timeout", 30)

    def plan(self, round_: pb.Round, seat: pb.Seat, store_address: str) -> WorkerPlan:
        group = self._worker_group
        group.workers = [
            Worker(
                local_rank,
                seat.first_rank + local_rank,
                seat.first_role_rank + local_rank,
                round_.world_size,
                seat.role_size,
            )
            for local_rank in range(group.spec.local_world_size)
        ]
        host, _, port = store_address.rpartition(":")
        placing = {"group_rank": seat.node_rank, "group_world_size": round_.nodes}
        for name, value in {**placing, "master_addr": host, "master_port": int(port)}.items():
            setattr(group, name, value)
        group.store = HashStore()  # type: ignore[assignment]
        self._remaining_restarts = group.spec.max_restarts - round_.restarts
        with mock.patch.object(local_elastic_agent, "start_processes", _as_plan):
            self._start_workers(group)
        plan, self._pcontext = self._pcontext, None
        assert isinstance(plan, WorkerPlan)
        return plan

    def end_round(self) -> None:
        """Stop torchrun's own servers for a round, such as that of its file timer."""
        self._shutdown()

    def _invoke_run(self, role: str = "") -> RunResult:
        self.loop(self)
        ranks = (worker.global_rank for worker in self._worker_group.workers)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(ranks))


def _as_plan(entrypoint: str, args: Any, envs: Any, start_method: str, **others: Any) -> WorkerPlan:
    return WorkerPlan(entrypoint, args, envs, others)


def run_agent(
    config: launcher.LaunchConfig,
    program: str,
    arguments: Sequence[str],
    loop: Callable[[TorchAgent], None],
) -> None:
    def create(**options: Any) -> TorchAgent:
        agent = TorchAgent(**options)
        agent.loop = loop
        return agent

    with mock.patch.object(launcher, "LocalElasticAgent", create):
        launcher.elastic_launch(config, program)(*arguments)


def start_process(plan: WorkerPlan, local_rank: int, command: Sequence[str]) -> SubprocessHandler:
    """In a session of its own, on the CPUs that `--numa-binding` gives its local rank."""
    environment, binding = plan.environments[local_rank], plan.context_options["numa_options"]
    return get_subprocess_handler(
        command[0], tuple(command[1:]), environment, "", "", local_rank, binding
    )


class AdoptedProcesses(SubprocessContext):
    """torchrun's logs, and its way of closing, for processes that were started earlier."""

    def __init__(
        self,
        plan: WorkerPlan,
        handlers: dict[int, SubprocessHandler],
        after_start: Callable[[], None],
    ) -> None:
        """`after_start` is called as soon as torch has installed its signal handlers."""
        options = plan.context_options
        super().__init__(
            entrypoint=plan.program, args=plan.arguments, envs=plan.environments, **options
        )
        self.subprocess_handlers, self._after_start = handlers, after_start

    def _start(self) -> None:
        self._after_start()
        for path in filter(None, (*self.stdouts.values(), *self.stderrs.values())):
            with open(path, "w"):  # `--tee` follows these files.
                pass

    def failure_of(self, local_rank: int) -> ProcessFailure:
        process = self.subprocess_handlers[local_rank].proc
        ending = local_rank, process.pid, process.returncode
        try:
            return ProcessFailure(*ending, self.error_files[local_rank])
        except (ValueError, KeyError):  # The worker was killed as it wrote that file.
            return ProcessFailure(*ending, "")
