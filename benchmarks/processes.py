"""Helper processes, and what Linux says that a process has used."""

from __future__ import annotations

import multiprocessing
import re
import resource
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

AnyChild = TypeVar("AnyChild", bound="Child")
Pipe = Connection

_ANSWER_SECONDS = 900


class BenchmarkError(Exception):
    """A measurement that can't be made, or whose answers were wrong."""


class Child:
    """Runs `function(pipe, *arguments)` in a fresh interpreter, which is killed on exit."""

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = function.__module__
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=function, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = int(self._process.pid or 0)

    def __enter__(self: AnyChild) -> AnyChild:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def send(self, value: object = None) -> None:
        self._pipe.send(value)

    def receive(self) -> Any:
        try:
            if self._pipe.poll(_ANSWER_SECONDS):
                return self._pipe.recv()
        except EOFError:
            raise BenchmarkError(f"{self._name} failed; its error is above") from None
        raise BenchmarkError(f"{self._name} gave no answer within {_ANSWER_SECONDS} s")


def cpu_seconds(pid: int) -> float:
    """Of all its threads, kernel time included. /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) returns.


def peak_mebibytes(pid: int) -> float:
    """The most that it ever had resident."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def allow_connections(count: int) -> None:
    """Let this process, and those that it starts, each hold that many."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + 256:
        raise BenchmarkError(
            f"{count} connections need more descriptors than the hard limit of {most}: "
            "raise `ulimit -Hn`, or pass smaller --sizes"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
