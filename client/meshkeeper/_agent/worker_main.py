"""What a worker runs before the user's script: `python -m ... FOLDER RECORD COMMAND...`.

It waits at a gate, which is a pipe in FOLDER, for the environment and the log files of its round.
Meanwhile it imports what RECORD lists. Then it runs COMMAND as torchrun would, but watched.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._health.watching import crashes
from .._runtime import watch_only  # noqa: F401  # It loads gRPC, which a restart needn't wait for.
from .._runtime.children import die_with_parent
from ..run import share, watch
from ..run._command.program import prepare_program, run_program
from ..run._watch import note_exit_call
from .imports import ImportRecord, ImportRecorder

GATE, START, FAILURE = "gate", "start.json", "failure.json"

_SECONDS_BETWEEN_LOOKS = 2.0


def main() -> int:
    die_with_parent()
    own_command, inherited = list(sys.orig_argv), dict(os.environ)
    folder, record, command = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    is_ours, is_module = command[:2] == [sys.executable, "-u"], command[2:3] == ["-m"]
    program = command[2 + is_module :]
    if is_ours:
        prepare_program(program, module=is_module)
    try:
        start = _wait_at_the_gate(
            folder, ImportRecord(Path(record)) if record and is_ours else None
        )
    except Exception:  # When in doubt, start cold.
        if not record:
            raise
        os.execve(sys.executable, [word * (word != record) for word in own_command], inherited)
    _take_over(start, inherited, folder)
    if not is_ours:
        _become(command)
    try:
        if start["share"]:
            share(rules=start["rules"] or None)
        watch()
        if start["record"]:
            own_record = ImportRecord(Path(start["record"]))
            own_record.add_file(program[0])
            ImportRecorder(own_record).start()
        return run_program(program, module=is_module)
    except BaseException as error:
        if isinstance(error, SystemExit):
            note_exit_call(error)
        _leave_word(folder, error)
        raise


def _wait_at_the_gate(folder: Path, record: ImportRecord | None) -> Any:
    # Opening it in the usual way would block for ever if the agent were gone already.
    with open(os.open(folder / GATE, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as gate:
        while True:
            if record:
                with _output_held_back(folder):
                    _import_all(record)
            if select.select([gate], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                break
        if not gate.read(1):
            sys.exit(1)
    return json.loads((folder / START).read_text())


def _import_all(record: ImportRecord) -> None:
    """The record may still be growing, with what the script imports late."""
    for name in record.modules():
        importlib.import_module(name)
    if "torch" in sys.modules:
        importlib.import_module("meshkeeper._health.watching.sampler")


@contextmanager
def _output_held_back(folder: Path) -> Iterator[None]:
    """What modules print as they load belongs in the logs of a round that hasn't begun."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            _redirect(descriptor, folder / str(descriptor))
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def _redirect(descriptor: int, path: str | Path) -> None:
    with open(path, "ab") as file:
        os.dup2(file.fileno(), descriptor)


def _take_over(start: Any, inherited: dict[str, str], folder: Path) -> None:
    """Variables that the imports have set stay as they are."""
    environment = start["environment"]
    for name in inherited.keys() - environment.keys():
        os.environ.pop(name, None)
    os.environ.update({k: v for k, v in environment.items() if inherited.get(k) != v})
    for descriptor, path in enumerate(start["logs"], 1):
        if path:
            _redirect(descriptor, path)
        if (held := folder / str(descriptor)).exists():
            with held.open("rb") as source, open(descriptor, "wb", closefd=False) as target:
                shutil.copyfileobj(source, target)


def _become(command: list[str]) -> None:
    """Another program, or another interpreter, which may not have Meshkeeper."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"meshkeeper: can't run {command[0]!r}: {error.strerror}")


def _leave_word(folder: Path, error: BaseException) -> None:
    """Tell the agent, which only sees an exit status, what ended the script."""
    # A script that calls `sys.exit(1)` has no exception to show, unless it was handling one.
    if crashes.is_failure(error) and (not isinstance(error, SystemExit) or error.__context__):
        crash = crashes.describe(error)
        word = {"exception": crash.exception, "user_frame": crash.user_frame, "at": time.time()}
        (folder / FAILURE).write_text(json.dumps({**word, "secondary": crash.secondary}))


if __name__ == "__main__":
    sys.exit(main())
