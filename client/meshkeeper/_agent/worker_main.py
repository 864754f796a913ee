"""What a worker runs before the user's script: `python -m ... FOLDER COMMAND...`.

It waits at a gate, which is a pipe in FOLDER, for the environment and the log files of its round.
Then it becomes what torchrun would have started, but watched.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from typing import Any

from .._health.watching import crashes
from .._runtime.children import die_with_parent
from ..run import share, watch
from ..run._command.program import run_program
from ..run._watch import note_exit_call

GATE, FAILURE = "gate", "failure.json"


def main() -> int:
    die_with_parent()
    folder, *command = sys.argv[1:]
    start = _wait_at_the_gate(folder)
    os.environ.clear()
    os.environ.update(start["environment"])
    for descriptor, path in enumerate(start["logs"], 1):
        if path:
            opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            os.dup2(opened, descriptor)
            os.close(opened)
    if command[:2] != [sys.executable, "-u"]:
        _become(command)
    is_module = command[2] == "-m"
    try:
        if start["share"]:
            share(rules=start["rules"] or None)
        watch()
        return run_program(command[2 + is_module :], module=is_module)
    except BaseException as error:
        if isinstance(error, SystemExit):
            note_exit_call(error)
        _leave_word(folder, error)
        raise


def _wait_at_the_gate(folder: str) -> Any:
    # Opening would block for ever if the agent were gone already.
    descriptor = os.open(os.path.join(folder, GATE), os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    with open(descriptor, "rb") as gate:
        if not gate.read(1):
            sys.exit(1)
    with open(os.path.join(folder, "start.json")) as file:
        return json.load(file)


def _become(command: list[str]) -> None:
    """Another program, or another interpreter, which may not have Meshkeeper."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"meshkeeper: can't run {command[0]!r}: {error.strerror}")


def _leave_word(folder: str, error: BaseException) -> None:
    """Tell the agent, which only sees an exit status, what ended the script."""
    # A script that calls `sys.exit(1)` has no exception to show, unless it was handling one.
    if crashes.is_failure(error) and (not isinstance(error, SystemExit) or error.__context__):
        crash = crashes.describe(error)
        fields = {"exception": crash.exception, "user_frame": crash.user_frame}
        with open(os.path.join(folder, FAILURE), "w") as file:
            json.dump({**fields, "secondary": crash.secondary, "at": time.time()}, file)


if __name__ == "__main__":
    sys.exit(main())
