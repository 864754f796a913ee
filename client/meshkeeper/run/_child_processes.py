"""Processes that a script starts: its ranks, or helpers with a world of their own."""

from __future__ import annotations

import multiprocessing
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._arguments import launchers
from .._arguments.variables import whole_or_none

_PARENT = "MESHKEEPER_SHARING_PARENT"
"""Set for children: a process's id, its job, and the size of its world or `joined`."""
_WATCHED_PARENT = "MESHKEEPER_WATCHED_PARENT"
"""Set for children: a process's id, the rank that it is watched as, and the path of a marker."""


def announce(job: str, *, joined: bool) -> None:
    """Tell later children that this process is a rank of the job, or is meant to become one."""
    if _parent(job):
        return
    if state := "joined" if joined else launch_size():
        os.environ[_PARENT] = f"{os.getpid()} {job} {state}"
    else:
        os.environ.pop(_PARENT, None)


def is_helper(job: str) -> bool:
    return _parent(job) == "joined"


def why_not_the_jobs(job: str, world_size: int, launched: int) -> str:
    """Why a world that has just formed must not claim the job's ranks. Empty if it may.

    Only one launch of a job runs at a time, so a second world would wait for the first to end.
    All ranks of a world must come to the same answer, without a word to each other.
    """
    if _parent(job) in ("joined", world_size):
        return "a rank of the job started this process, and keeps its place in the job"
    source, launcher = "WORLD_SIZE", launchers.innermost()
    is_task = launcher is not launchers.TORCHRUN and not multiprocessing.parent_process()
    if not launched and launcher and is_task:
        # A task of srun or mpirun often spawns the ranks, so it counts only if it has a world.
        source, launched = launcher.world_size, whole_or_none(launcher.world_size) or 0
    if world_size < launched:
        return f"it has only {world_size} of the launch's {launched} processes ({source})"
    return ""


def _parent(job: str) -> str | int | None:
    words = os.environ.get(_PARENT, "").split()
    if len(words) != 3 or words[0] == str(os.getpid()) or words[1] != job:
        return None
    return int(words[2]) if words[2].isdecimal() else words[2]


def launch_size() -> int:
    """0 unless torchrun's variables give this process a rank."""
    size = os.environ.get("WORLD_SIZE", "").strip()
    return int(size) if size.isdecimal() and "RANK" in os.environ else 0


def take_rank(rank: int) -> Callable[[], bool]:
    """Tell a watched parent and later children that this process is watched as a rank.

    A launcher's task may itself start the ranks, as one task for each node does. It has then joined
    with a rank that it must give up. The function that is returned says whether that has happened.
    """
    supersede_parent()
    marker = Path(os.environ.get("TMPDIR") or "/tmp", f"meshkeeper-{secrets.token_hex(8)}")
    os.environ[_WATCHED_PARENT] = f"{os.getpid()} {rank} {marker.absolute()}"

    def is_superseded() -> bool:
        with suppress(OSError):
            marker.unlink()
            return True
        return False

    return is_superseded


def supersede_parent() -> None:
    if parent := _watched_parent():
        with suppress(OSError):
            Path(parent[1]).touch(exist_ok=False)


def has_parents_rank(rank: int) -> bool:
    """Whether this process has only inherited the launcher's variables."""
    parent = _watched_parent()
    return parent is not None and parent[0] == str(rank)


def _watched_parent() -> list[str] | None:
    pid, *rest = os.environ.get(_WATCHED_PARENT, "").split(" ", 2)
    return rest if len(rest) == 2 and pid != str(os.getpid()) else None
