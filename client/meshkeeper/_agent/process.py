"""One worker's process, from the agent's side."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from meshkeeper_proto.limits import MAX_EXCEPTION_LENGTH
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._torch.patches.elastic_agent import WorkerPlan, start_process
from . import worker_main
from .import_record import ImportRecord
from .reaper import Reaper


class WorkerProcess:
    """An interpreter that waits at its gate until it is let go."""

    def __init__(
        self,
        plan: WorkerPlan,
        local_rank: int,
        folder: Path,
        reaper: Reaper,
        record: ImportRecord | None = None,
    ) -> None:
        """`record` lists the modules to import while it waits."""
        self.rank: int | None = None
        """None for a spare."""
        self._reaper, self._folder = reaper, Path(tempfile.mkdtemp(dir=folder))
        os.mkfifo(self._folder / worker_main.GATE)
        self._gate = os.open(self._folder / worker_main.GATE, os.O_RDWR)
        if record:
            (self._folder / worker_main.IMPORTS).symlink_to(record.path)
        command = [sys.executable, "-u", worker_main.__file__, str(self._folder)]
        command += (plan.program, *plan.arguments[local_rank])
        self.handler = start_process(plan, local_rank, command)
        self.pid: int = self.handler.proc.pid
        reaper.add(self.pid)

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.handler.proc.poll()
        return code

    def let_go(self, environment: Mapping[str, str], **settings: object) -> None:
        self.rank = None if environment["RANK"] == "-1" else int(environment["RANK"])
        text = json.dumps({"environment": environment, **settings})
        (self._folder / worker_main.START).write_text(text)
        os.write(self._gate, b"!")

    def failure(self) -> pb.WorkerFailure:
        failure = pb.WorkerFailure(
            rank=self.rank, pid=self.pid, exit_code=self.exit_code or 0, at=time.time()
        )
        with suppress(OSError, ValueError):
            word = json.loads((self._folder / worker_main.FAILURE).read_text())
            for name in ("exception", "user_frame"):  # A file's name may not be valid UTF-8.
                word[name] = word[name][:MAX_EXCEPTION_LENGTH].encode(errors="replace").decode()
            failure.MergeFrom(pb.WorkerFailure(**word))
        return failure

    def signal(self, number: int) -> None:
        """Like torchrun, to all that the worker has started too."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def has_started(self, pid: int) -> bool:
        with suppress(OSError):
            return os.getsid(pid) == self.pid
        return False

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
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
