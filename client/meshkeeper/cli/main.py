"""The entry point: it picks the command, and turns each way of ending into an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        # The user's script owns this process: its signals, its streams and its tracebacks.
        from ..run._command.main import main as run

        return run(words[1:])
    if words[:1] == ["launch"]:  # It has torchrun's flags, and torchrun's ways with signals.
        from .commands.launch import launch

        return launch(words[1:])
    _prepare_process()
    try:
        return _operate(words)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python flushes again as it exits, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print(f"meshkeeper: {error}", file=sys.stderr)
        return 1


def _operate(words: list[str]) -> int:
    from meshkeeper_proto.errors import MeshkeeperError

    from .arguments import parse
    from .output.tables import safe_lines

    try:
        args = parse(words)
        return args.command(args) or 0
    except MeshkeeperError as error:
        print(f"{type(error).__name__}: {safe_lines(str(error))}", file=sys.stderr)
        return 1
    finally:
        sys.stdout.flush()


def _prepare_process() -> None:
    if sys.stdout is None:
        sys.stdout = io.TextIOWrapper(io.FileIO(os.devnull, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind as for Ctrl-C, so that temporary files and child processes go too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
