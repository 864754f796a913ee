"""The user's own commands: `--check` and `--on-failure`. Both run in the background."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile

from meshkeeper_proto.v1 import nodes_pb2 as pb

from .reaper import Reaper

CHECK_SECONDS = 600.0
ON_FAILURE_SECONDS = 60.0


class Hook:
    def __init__(self, command: str, seconds: float, reaper: Reaper, text: str = "") -> None:
        """`text` is the command's standard input."""
        self._seconds, self._reaper = seconds, reaper
        self._deadline = time.monotonic() + seconds
        # A pipe would block this process if the command didn't read from it.
        with TemporaryFile() as file:
            file.write(text.encode())
            file.seek(0)
            self._process = subprocess.Popen(
                command, shell=True, stdin=file, start_new_session=True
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
        self._process.wait()
        self._reaper.remove(self._process.pid)


class FailureReports:
    def __init__(self, command: str, job: str, reaper: Reaper, say: Callable[[str], None]) -> None:
        self._command, self._job, self._reaper, self._say = command, job, reaper, say
        self._running: list[Hook] = []

    def report(self, decision: pb.Decision) -> None:
        if not self._command:
            return
        cause = decision.cause
        failure = {
            "job": self._job,
            "at": decision.at,
            "decision": decision.kind,
            "text": f"{self._job} {decision.text}",
            "cause": cause.kind,
            "host": cause.host or None,
            "rank": cause.rank if cause.HasField("rank") else None,
            "site": cause.site or None,
            "exception": cause.exception or None,
            "exit_code": cause.exit_code if cause.HasField("exit_code") else None,
        }
        text = json.dumps(failure) + "\n"
        self._running.append(Hook(self._command, ON_FAILURE_SECONDS, self._reaper, text))

    def poll(self) -> bool:
        """Returns whether any is still running."""
        for hook in list(self._running):
            if (problem := hook.problem()) is not None:
                self._running.remove(hook)
                if problem:
                    self._say(f"could not report a failure, because --on-failure {problem}")
        return bool(self._running)
