"""Has the ranks that a framework starts as new programs run under `meshkeeper run --watch` too.

Lightning's first rank starts the others as `python SCRIPT`, each with its own `LOCAL_RANK`. They
would know nothing of Meshkeeper, and the job would never form. So a command is rewritten if it runs
this Python, and its environment gives it a rank that differs from ours. Any other is left alone.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_FLAGS_OF_PYTHON = ("-u", "-B", "-O", "-OO", "-s")


def install() -> None:
    plain = subprocess.Popen.__init__

    @functools.wraps(plain)
    def start(self: subprocess.Popen[Any], args: Any, *others: Any, **options: Any) -> None:
        if isinstance(args, list | tuple) and _gives_a_rank(options.get("env")):
            args = args if options.get("shell") else watched_command(list(args))
        plain(self, args, *others, **options)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _gives_a_rank(environment: Mapping[str, str] | None) -> bool:
    given = environment or {}
    return any(name in given and given[name] != os.environ.get(name) for name in _RANK_VARIABLES)


def watched_command(command: list[Any]) -> list[Any]:
    """Make `PYTHON SCRIPT ...` or `PYTHON -m MODULE ...` run watched. Any other stays as it is."""
    if command[:1] != [sys.executable]:
        return command
    start = next((at for at, word in enumerate(command) if at and word not in _FLAGS_OF_PYTHON), 0)
    program = command[start:]
    is_module = program[0] == "-m" and program[1:2] not in ([], ["meshkeeper"])
    if not start or (str(program[0]).startswith("-") and not is_module):
        return command
    return [*command[:start], "-m", "meshkeeper", "run", "--watch", *program]
