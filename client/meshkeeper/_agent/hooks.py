"""The user's own commands: `--check` and `--on-failure`. Both run in the background."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from tempfile import TemporaryFile

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .node import LaunchEnded, LocalNode
from .reaper import Reaper

_CHECK_SECONDS = 600.0
_ON_FAILURE_SECONDS = 60.0


class _Hook:
    def __init__(
        self, command: str, seconds: float, node: LocalNode, reaper: Reaper, text: str = ""
    ) -> None:
        """`text` is the command's standard input."""
        self._seconds, self._reaper = seconds, reaper
        self._deadline = time.monotonic() + seconds
        # The workers' address is the sidecar's, which refuses commands such as `drain`.
        environment = {**os.environ, "MESHKEEPER_ADDRESS": ",".join(node.settings.addresses)}
        # A pipe would block this process if the command didn't read from it.
        with TemporaryFile() as file:
            file.write(text.encode())
            file.seek(0)
            self._process = subprocess.Popen(
                command, shell=True, stdin=file, env=environment, start_new_session=True
            )
        reaper.add(self._process.pid)

    def problem(self) -> str | None:
        """None while it runs, and empty if it has succeeded."""
        status = self._process.poll()
        if status is None and time.monotonic() < self._deadline:
            return None
        self.kill()
        if status is None:
            return f"did not end within {self._seconds:g} s"
        return f"exited with status {status}" if status else ""

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A check that has found a broken GPU may be stuck in its driver, beyond any signal.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._reaper.remove(self._process.pid)


class NodeCheck:
    def __init__(self, command: str, node: LocalNode, reaper: Reaper) -> None:
        self._command, self._node, self._reaper = command, node, reaper
        self._hook: _Hook | None = None

    @property
    def is_running(self) -> bool:
        return self._hook is not None

    def start(self) -> None:
        if self._command:
            if self._node.state.phase == pb.NODE_PHASE_READY:
                self._node.attendance.update(phase=pb.NODE_PHASE_CHECKING)
            self._hook = _Hook(self._command, _CHECK_SECONDS, self._node, self._reaper)

    def has_passed(self, orders: pb.Orders) -> bool:
        """Run the check if the orders ask for it. Raises once it has failed."""
        state, update = self._node.state, self._node.attendance.update
        if not self._hook and orders.check and state.checked < orders.round.number:
            self.start()
        if self._hook and (problem := self._hook.problem()) is not None:
            self._hook = None
            if problem:
                update(farewell="failed its --check")
                raise LaunchEnded(f"keeps the node {state.host} out, because its --check {problem}")
            if self._node.state.phase == pb.NODE_PHASE_CHECKING:
                update(phase=pb.NODE_PHASE_READY)
            if orders.check:
                update(checked=orders.round.number)
        return not self._hook

    def kill(self) -> None:
        if self._hook:
            self._hook.kill()


class FailureReports:
    def __init__(self, command: str, node: LocalNode, reaper: Reaper) -> None:
        self._command, self._node, self._reaper = command, node, reaper
        self._running: list[_Hook] = []

    def report(self, decision: pb.Decision) -> None:
        if not self._command:
            return
        job, cause = self._node.job, decision.cause
        failure = {
            "job": job,
            "at": decision.at,
            "decision": decision.kind,
            "text": f"{job} {decision.text}",
            "cause": cause.kind,
            "host": cause.host or None,
            "rank": cause.rank if cause.HasField("rank") else None,
            "site": cause.site or None,
            "exception": cause.exception or None,
            "exit_code": cause.exit_code if cause.HasField("exit_code") else None,
        }
        text = json.dumps(failure) + "\n"
        hook = _Hook(self._command, _ON_FAILURE_SECONDS, self._node, self._reaper, text)
        self._running.append(hook)

    def poll(self) -> None:
        for hook in list(self._running):
            if (problem := hook.problem()) is not None:
                self._running.remove(hook)
                if problem:
                    self._node.say(f"could not report a failure, because --on-failure {problem}")

    def wait(self) -> None:
        while self._running:
            time.sleep(0.02)
            self.poll()
