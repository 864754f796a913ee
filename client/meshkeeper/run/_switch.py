"""Turns auditing or sharing on, for the rest of the process and for its children."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshkeeper_proto import unset_grpc_defaults
from meshkeeper_proto.errors import InvalidConfigError

from .._torch.patches import spawning
from .._torch.patches.importing import after_import
from . import _child_processes
from ._audit.report import AuditReport
from ._rules import load_rules


class _Choice(NamedTuple):
    job: str | None
    """None in an audit."""
    report: str | None
    rules: str | None
    write_rules: str | None


_chosen_in: int | None = None
"""The process that last called `audit` or `share`. A child may overrule its parent."""
_choice: _Choice | None = None
_report: AuditReport | None = None
_has_had_a_world = False
_childs_mark = Path(
    os.environ.get("TMPDIR") or "/tmp", f"meshkeeper-{secrets.token_hex(8)}"
).absolute()
"""A child that forms a world creates this file. Its parent reads and removes it at exit."""
_parents_files: set[str | None] = set()
"""A helper has the same rank as its parent, and would overwrite these."""


def audit(
    *,
    report: str | os.PathLike[str] | None = None,
    rules: str | os.PathLike[str] | None = None,
    write_rules: str | os.PathLike[str] | None = None,
) -> None:
    """Watch which process groups this process creates, and print the duplicates at exit.

    `report` is a JSON file to write, in which `{rank}` stands for the rank. `rules` is a file of
    lane rules, which come before the built-in ones. `write_rules` is a file to write, with the
    rules that make sharing safe for what the audit saw.
    """
    _choose(None, report, rules, write_rules)


def share(
    job: str | None = None,
    *,
    report: str | os.PathLike[str] | None = None,
    rules: str | os.PathLike[str] | None = None,
) -> None:
    """As `audit`, and from now on build each group once, through the coordinator.

    Every rank must call it at the same point. `job` defaults to `MESHKEEPER_JOB`.
    """
    from .._arguments import settings  # It loads gRPC, which an audit does without.

    job = settings.job(job)
    if not job:
        raise InvalidConfigError("sharing needs a name for the job: set MESHKEEPER_JOB")
    _choose(job, report, rules, None)


def is_sharing() -> bool:
    return bool(_choice and _choice.job)


def inherit(choice: tuple[str | None, ...], is_helper: bool, mark: str) -> None:
    """Called in a spawned child. One whose parent is no rank may be about to become one."""
    global _childs_mark
    parents, _childs_mark = _Choice(*choice), Path(mark)
    if is_helper:
        _parents_files.update([parents.report, parents.write_rules])
    else:
        _turn_on(parents)


def _source_for_a_child() -> str:
    assert _choice
    dist = sys.modules.get("torch.distributed")
    is_rank = bool(dist and dist.is_initialized())
    return (
        f"from {__name__} import inherit; inherit{(tuple(_choice), is_rank, str(_childs_mark))!r}"
    )


def _choose(job: str | None, *paths: str | os.PathLike[str] | None) -> None:
    global _chosen_in
    if _chosen_in == os.getpid():
        raise InvalidConfigError(
            "this process is already audited or shared: use one of `meshkeeper run`, "
            "`meshkeeper.audit()` and `meshkeeper.share()`, once"
        )
    _turn_on(_Choice(job, *(None if path is None else os.fspath(path) for path in paths)))
    _chosen_in = os.getpid()


def _turn_on(choice: _Choice) -> None:
    global _choice, _report
    job, rules = choice.job, load_rules(choice.rules)
    is_helper = job is not None and _child_processes.is_helper(job)
    path, write_rules = (
        None if is_helper or (path and os.path.abspath(path) in _parents_files) else path
        for path in (choice.report, choice.write_rules)
    )
    report = AuditReport(path, shared=job is not None, write_rules=write_rules)

    launched = _child_processes.launch_size()

    def intercept() -> None:
        from .._torch.patches.interception import install
        from ._audit.auditor import Auditor
        from ._sharing.sharer import Sharer

        if report is _report:
            install(
                Sharer(job, rules, report, launched) if job else Auditor(rules, report), _on_world
            )

    # The script may change directory before it starts a child.
    _choice = _Choice(job, *(path and os.path.abspath(path) for path in choice[1:]))
    _report = report
    if job:
        _child_processes.announce(job, joined=False)
    elif "grpc" not in sys.modules:
        unset_grpc_defaults()
    _install_hooks()
    after_import("torch", intercept)


@functools.cache
def _install_hooks() -> None:
    spawning.pass_on(_source_for_a_child)
    # Exit handlers run last to first, so the report includes what the script's own handlers do.
    atexit.register(_finish)


def _on_world() -> None:
    global _has_had_a_world
    _has_had_a_world = True
    if multiprocessing.parent_process():
        with suppress(OSError):
            _childs_mark.touch(exist_ok=False)


def _finish() -> None:
    assert _choice
    assert _report
    is_child = multiprocessing.parent_process() is not None
    children_had_one = not is_child and _childs_mark.exists()
    if children_had_one:
        _childs_mark.unlink(missing_ok=True)
    if _has_had_a_world:
        _report.finish()
    # Without a world, a loader's worker or the parent of the ranks would only wipe their report.
    elif not is_child and not children_had_one:
        _report.finish()
        if _choice.job and not hasattr(sys, "last_value"):
            print(
                "meshkeeper: warning: nothing was shared, because this process never called "
                "init_process_group. If it starts its ranks as new programs, start each of them "
                "with `meshkeeper run --share`.",
                file=sys.stderr,
            )
