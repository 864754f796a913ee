"""Runs a script or a module in this process, the way `python` itself would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from meshkeeper_proto.errors import MeshkeeperError


def prepare_program(command: Sequence[str], *, module: bool) -> None:
    """Set `sys.argv` and `sys.path` for the program, which modules may read as they load."""
    target = command[0]
    sys.argv[:] = ["-m" if module else target, *command[1:]]
    if module:
        _search_first(os.getcwd())
    elif _is_folder_or_archive(target):
        _search_first(os.path.abspath(target))
    else:
        _search_first(os.path.dirname(os.path.realpath(target)))


def run_program(command: Sequence[str], *, module: bool) -> int:
    """Run a prepared program. Return 0, or let its exception or exit go on to the interpreter."""
    # `runpy.run_path` would put our `__main__` back when the script returns, and the script's
    # remaining threads and exit handlers could then no longer pickle its classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    target = command[0]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # What `python -m` calls.
    try:
        if module:
            run_module(target)
        elif _is_folder_or_archive(target):
            run_module("__main__", alter_argv=False)
        else:
            path = os.path.join(os.getcwd(), target)
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt):
        _hide_our_frames()
        raise
    return 0


def _is_folder_or_archive(target: str) -> bool:
    return pkgutil.get_importer(target) is not None


def _search_first(folder: str) -> None:
    """Replace the entry that Python put on `sys.path` for our own entry point."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _hide_our_frames() -> None:
    # The hook is taken only now, because the script and torch both install their own.
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code is not run_program.__code__:
            trace = trace.tb_next
        trace = trace.tb_next if trace else None
        if isinstance(error, MeshkeeperError):  # Its message names the call sites.
            error.__suppress_context__, trace = True, None
        show(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
