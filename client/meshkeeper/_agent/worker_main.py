"""What a worker runs before the user's script: `python worker_main.py FOLDER COMMAND...`.

It waits at a gate, which is a pipe in FOLDER, for the environment and the log files of its round.
A standby imports what its record lists meanwhile. Then it runs COMMAND as torchrun would, but
watched. It is run by its path, since with `-m` the user's files could hide the modules it imports.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshkeeper._agent.import_record import ImportRecord
from meshkeeper._agent.import_recorder import ImportRecorder, has_gpu_memory
from meshkeeper._health.watching import crashes
from meshkeeper._runtime import watch_only  # noqa: F401  # A restart needn't wait for gRPC to load.
from meshkeeper._runtime.children import die_with_parent
from meshkeeper.run import share, watch
from meshkeeper.run._command.program import prepare_program, run_program
from meshkeeper.run._watch import note_exit_call
from meshkeeper_proto import set_grpc_defaults, unset_grpc_defaults

GATE, START, FAILURE = "gate", "start.json", "failure.json"
IMPORTS = "imports"
"""A link to a standby's record."""

_SECONDS_BETWEEN_LOOKS = 2.0
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def main() -> int:
    die_with_parent()
    unset_grpc_defaults()
    own_command, inherited, pid = sys.orig_argv, dict(os.environ), os.getpid()
    folder, command = Path(sys.argv[1]), sys.argv[2:]
    is_module = command[2:3] == ["-m"]
    program = command[2 + is_module :]
    if not is_this_python(command):
        _take_over(_wait_at_the_gate(folder), inherited, folder)
        _become(command)
    set_grpc_defaults()
    sys.orig_argv = command
    prepare_program(program, module=is_module)
    try:
        start = _wait_at_the_gate(folder)
    except Exception:  # When in doubt, start cold.
        for name in (IMPORTS, "1", "2"):
            (folder / name).unlink()
        os.execve(sys.executable, own_command, inherited)
    _take_over(start, inherited, folder)
    try:
        if start["share"]:
            share(rules=start["rules"] or None)
        watch()
        if start["record"]:
            own_package = program[0].partition(".")[0] if is_module else ""
            with suppress(Exception):
                ImportRecorder(ImportRecord(Path(start["record"])), own_package).start()
        return run_program(program, module=is_module)
    except BaseException as error:
        if isinstance(error, SystemExit):
            note_exit_call(error)
        if os.getpid() == pid:
            _leave_word(folder, error)
        raise


def is_this_python(command: list[str]) -> bool:
    """Whether this is torchrun's command for a script or a module, in our own interpreter."""
    has_program = len(command) > 2 and (command[2] == "-m" or not command[2].startswith("-"))
    return has_program and command[:2] == [sys.executable, "-u"]


def _wait_at_the_gate(folder: Path) -> Any:
    # Opening it in the usual way would block for ever if the agent were gone already.
    descriptor = os.open(folder / GATE, os.O_RDONLY | os.O_NONBLOCK)
    with open(descriptor, "rb", buffering=0) as gate, _first_to_be_killed_for_memory():
        while True:
            if (folder / IMPORTS).is_symlink():
                with _output_held_back(folder):
                    _import_all(ImportRecord(folder / IMPORTS))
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
    if has_gpu_memory():
        raise RuntimeError("an import has initialized CUDA")


@contextmanager
def _first_to_be_killed_for_memory() -> Iterator[None]:
    """A host that runs out of memory should lose its standbys, and not its workers."""
    score = ""
    with suppress(OSError):
        score = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text("1000")
    try:
        yield
    finally:
        with suppress(OSError):
            _OOM_SCORE.write_text(score)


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
        with suppress(OSError), open(descriptor, "wb", closefd=False) as target:
            target.write((folder / str(descriptor)).read_bytes())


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
        with suppress(OSError):
            (folder / FAILURE).write_text(json.dumps({**word, "secondary": crash.secondary}))


if __name__ == "__main__":
    sys.exit(main())
