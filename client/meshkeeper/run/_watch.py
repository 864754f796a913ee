"""Turns watching on for a script that has no client, and for the ranks that it starts itself."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from meshkeeper_proto import set_grpc_defaults

from .._arguments import launchers
from .._arguments.variables import variable, whole_or_none
from .._torch.patches import spawning
from .._torch.patches.importing import after_import
from . import _child_processes, _switch

if TYPE_CHECKING:
    from .._runtime.watch_only import WatchOnlySession

log = logging.getLogger("meshkeeper")

_job = ""
_session: WatchOnlySession | None = None
_rank_pid = 0
"""The process that had the first default group. Its children are its helpers, and no ranks."""
_has_warned = False


def watch(job: str | None = None) -> None:
    """Let the coordinator watch this process, so that it can say whom the job waits for.

    Every rank must call it. It changes no group and never waits: the process joins `job`, by
    default `MESHKEEPER_JOB`, in the background as soon as its rank is known.
    """
    if _turn_on(job):
        with suppress(Exception):  # The join for the default group warns of whatever is wrong.
            _join_at_start()


def inherit(job: str, rank_pid: int) -> None:
    """Called in a spawned child. The launcher's variables in it are those of its parent."""
    global _rank_pid, _job
    _rank_pid = rank_pid
    if rank_pid:
        _job = job
    else:
        _turn_on(job)


def note_exit_call(error: SystemExit) -> None:
    if _session:
        _session.note_exit_call(error)


def _turn_on(job: str | None) -> bool:
    """Returns whether watching was off until now."""
    global _job
    set_grpc_defaults()  # An audit takes them out of the environment.
    from .._arguments import settings  # It loads gRPC, which an audit does without.

    job = settings.job(job)
    if not settings.watching():
        return False
    if not job:
        _warn("nothing is watched, because the job has no name: set MESHKEEPER_JOB")
        return False
    is_first, _job = not _job, job
    if is_first:
        spawning.pass_on(_source_for_a_child)
        after_import("torch", functools.partial(_listen, _child_processes.launch_size()))
    return is_first


def _join_at_start() -> None:
    from .._arguments import settings

    launcher = launchers.innermost()
    # In a per-node launch, the launcher counts only its own node's ranks.
    if launcher and not settings.per_node_launch() and not _rank_pid and _may_join():
        # Lightning gives the ranks that it starts no RANK. On the first node, that is LOCAL_RANK.
        is_local = not variable(launcher.rank) and variable("NODE_RANK") == "0"
        rank = launcher.read(launcher.local_rank if is_local else launcher.rank)
        size = launcher.read(launcher.world_size)
        if size > 1 and not _child_processes.has_parents_rank(rank):
            _join_early(rank, size, _master_address() or settings.scheduler_id())


def _join_early(rank: int, world_size: int, meeting_point: str) -> None:
    global _session
    from .._arguments import settings
    from .._runtime.watch_only import EarlyJoin, WatchOnlySession

    if meeting_point and 0 <= rank < world_size:
        is_superseded = _child_processes.take_rank(rank)
        early = EarlyJoin(settings.Place(rank, world_size), meeting_point, is_superseded)
        _session = WatchOnlySession(_job, _warn, early, _session)
        if "torch" in sys.modules:
            _session.note_torch()


def _listen(launched: int) -> None:
    with _warning_of_errors():
        from .._runtime import process  # noqa: F401  # It turns the recorder on.
        from .._torch.patches import group_calls, transfer_log

        transfer_log.install()
        group_calls.listen(_DefaultGroups(launched))
        if _session:
            _session.note_torch()


class _DefaultGroups:
    """Keeps this process's session in step with the default groups that its script makes."""

    def __init__(self, launched: int) -> None:
        """`launched` is the launcher's `WORLD_SIZE`, which the script may overwrite."""
        self._launched = launched

    def before_init(self, url: str, rank: int, world_size: int) -> None:
        """A rank that no launcher has numbered, or one in a larger world, joins here."""
        with suppress(Exception):  # `after_init` warns.
            size = world_size if world_size > 0 else whole_or_none("WORLD_SIZE") or 0
            early = _session.early if _session and _session.awaits_default_group else None
            has_joined = early and early.place.world_size == size
            if not _rank_pid and size > 1 and self._is_the_jobs(size) and not has_joined:
                rank = rank if rank >= 0 else launchers.TORCHRUN.read("RANK")
                _join_early(rank, size, _master_address() if url == "env://" else url)

    def after_init(self) -> None:
        import torch.distributed as dist

        from .._runtime.watch_only import WatchOnlySession

        global _session, _rank_pid
        _rank_pid = _rank_pid or os.getpid()
        with _warning_of_errors():
            # The other ranks of a simulated world are no processes.
            is_simulated = dist.get_backend() in ("fake", "threaded")
            if _rank_pid != os.getpid() or is_simulated:
                return
            if not self._is_the_jobs(dist.get_world_size()):
                return
            if _session and _session.awaits_default_group:
                _session.note_default_group()
            else:
                _child_processes.take_rank(dist.get_rank())
                _session = WatchOnlySession(_job, _warn, None, _session)

    def before_destroy(self) -> None:
        if _session and _session.pid == os.getpid():
            with _warning_of_errors():
                _session.note_destruction()

    def _is_the_jobs(self, world_size: int) -> bool:
        if not _may_join() or _child_processes.why_not_the_jobs(_job, world_size, self._launched):
            return False
        if _session and _session.pid != os.getpid():
            _child_processes.supersede_parent()
            raise RuntimeError(
                "gRPC doesn't work in a rank that a watched process has forked: start the ranks "
                "with `spawn`, or call meshkeeper.watch() in each rank and not in their parent"
            )
        return True


def _may_join() -> bool:
    """A client is watched itself, and needs the rank. Sharing has a client."""
    process = sys.modules.get("meshkeeper._runtime.process")
    return not _switch.is_sharing() and not (process and process.current().membership)


def _master_address() -> str:
    host, port = variable("MASTER_ADDR"), variable("MASTER_PORT")
    return f"tcp://{host}:{port}" if host and port else ""


def _source_for_a_child() -> str:
    return f"from {__name__} import inherit; inherit({_job!r}, {_rank_pid})"


@contextmanager
def _warning_of_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn(f"{_job} is not watched: {error}")


def _warn(problem: str) -> None:
    """Warn once for each node, and not for each of its ranks."""
    global _has_warned
    if not _has_warned and not launchers.local_rank_hint():
        _has_warned = True
        log.warning("meshkeeper: warning: %s", problem)
