"""Ends the saves of `torch.distributed.checkpoint` that are under way when a generation ends.

Left alone, such a save can leave a folder that looks whole and isn't, in four ways:

- It finishes with the next generation's ranks, and lists tensors that a dead rank never wrote.
- It begins while there is no default group, and torch then saves one rank's part as the whole.
- It goes on writing while the next generation saves the same step to the same folder.
- It overwrites some files of an earlier checkpoint, whose `.metadata` stays.

So a save belongs to one generation. When that ends, the save raises at its next tensor, file or
collective, and the recovery waits for it to do so. An old `.metadata` is removed before the first
file under it is overwritten.

A save of the type `PROCESS` runs in a helper process, which has a world of its own with the other
ranks' helpers. That world has lost a member too, so the helper is killed, and torch makes another.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from meshkeeper_proto.errors import MeshkeeperError

from .. import groups, private_names, severing
from . import lifetimes
from .importing import after_import
from .wrapping import wrap

WAIT_SECONDS = 10.0
"""How long a recovery waits for a save that is stuck in its storage."""
_POLL_SECONDS = 0.005
_PACKAGE = "torch.distributed.checkpoint"
_PLAN_CACHES = (
    "_cached_all_plans",
    "_cached_final_save_plan",
    "_cached_global_plan",
    "_cached_metadata",
    "_cached_save_plan",
)
"""The dictionaries in which `SavePlanner` keeps the last save's plans."""
_FOLDER = "meshkeeper_checkpoint"
"""The attribute that marks an exception as the error of a save."""


@dataclass(frozen=True, slots=True)
class _RunningSave:
    folder: str
    group: ProcessGroup | None


_running: dict[threading.Thread, _RunningSave] = {}
_helpers: weakref.WeakSet[Any] = weakref.WeakSet()
_futures: list[Future[Any]] = []
"""Of this generation's latest asynchronous saves."""
_ended_as_spare = False
begun = 0
"""How many saves this process has begun."""


@functools.cache
def install() -> None:
    after_import(_PACKAGE, _patch)


def refuse_lone_saves() -> None:
    """A spare has no default group, so torch would let it overwrite the job's save by itself."""
    global _ended_as_spare
    _ended_as_spare = True
    install()


def under_way() -> list[Future[Any]]:
    return [future for future in _futures if not future.done()]


def folder_that_failed(error: BaseException) -> str | None:
    """None if the error is not that of a save."""
    return getattr(error, _FOLDER, None)


def interrupt() -> None:
    """Close the groups of the saves, or a recovery could keep one that a save is waiting in."""
    used = [save.group for save in _running.copy().values() if save.group is not None]
    severing.sever(filter(severing.is_on_gloo, used), "a recovery interrupted a save on it")


def finish_off() -> None:
    """Wait for the interrupted saves to stop, and drop what torch keeps from save to save."""
    checkpoint: Any = sys.modules.get(_PACKAGE)
    if checkpoint is None:
        return
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        is_quiet = not _running
        _kill_helpers()  # Each time, since a save may be just starting one.
        if is_quiet or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    _futures.clear()
    checkpoint._async_process_executor._CHECKPOINT_PROCESS = None
    # With `enable_plan_caching`, a rank sends only what has changed since its last save.
    for name in _PLAN_CACHES:
        getattr(checkpoint.SavePlanner, name).clear()


def _kill_helpers() -> None:
    for helper in list(_helpers):
        process = getattr(helper, "_save_process", None)
        if process and process.is_alive():
            process.kill()
            process.join()


def _patch() -> None:
    private_names.require(private_names.CHECKPOINTS)
    checkpoint: Any = sys.modules[_PACKAGE]
    files, processes = checkpoint.filesystem, checkpoint._async_process_executor
    in_thread = checkpoint._async_thread_executor._ThreadBasedAsyncCheckpointExecutor
    in_process = processes._ProcessBasedAsyncCheckpointExecutor
    wrap(in_thread, "execute_save", _bind)
    wrap(in_process, "execute_save", _bind)
    wrap(checkpoint.state_dict_saver, "_save_state_dict", _save)
    wrap(in_process, "_execute_save_impl", _save_in_helper)
    wrap(processes._AsyncCheckpointProcess, "__init__", _note_helper)
    processes._AsyncCheckpointProcess._checkpointing_subprocess = staticmethod(_run_helper)
    wrap(files._FileSystemWriter, "prepare_global_plan", _remove_old_metadata)
    wrap(files.FileSystem, "create_stream", _unless_interrupted)
    wrap(files, "_write_item", _unless_interrupted)
    wrap(checkpoint.utils._DistWrapper, "gather_object", _unless_interrupted)
    wrap(files._FileSystemWriter, "finish", _unless_interrupted)


def _bind(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with lifetimes.bound():
        future = plain(*args, **kwargs)
    _futures[:] = *under_way(), future
    return future


def _save(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    with lifetimes.bound():
        group = None
        if not given.get("no_dist"):
            # Given None, torch would look up the default group again for each collective.
            group = given["process_group"] = given.get("process_group") or groups.default_group()
        folder = _folder_of(given["storage_writer"])
        with _marking_errors(folder), _saving(folder, group):
            return plain(**given)


def _save_in_helper(plain: Callable[..., Any], **kwargs: Any) -> Any:
    folder = str(kwargs["checkpoint_id"] or _folder_of(kwargs["storage_writer"]))
    with _marking_errors(folder), _saving(folder, None):
        return plain(**kwargs)


def _folder_of(writer: object) -> str:
    return str(getattr(writer, "checkpoint_id", ""))


@contextmanager
def _marking_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        setattr(error, _FOLDER, folder)
        raise


@contextmanager
def _saving(folder: str, group: object) -> Iterator[None]:
    global begun
    thread, begun = threading.current_thread(), begun + 1
    _running[thread] = _RunningSave(folder, group if isinstance(group, ProcessGroup) else None)
    try:
        _check()
        # A save that was stuck for longer than the recovery waited may still write to the folder.
        while any(
            lifetimes.has_ended(t) and s.folder == folder for t, s in _running.copy().items()
        ):
            time.sleep(_POLL_SECONDS)
            _check()
        yield
    except BaseException:
        _check()  # torch's own error would be of a closed connection, or of an unknown group.
        raise
    finally:
        _running.pop(thread, None)


def _check() -> None:
    if _ended_as_spare and not dist.is_initialized():
        raise MeshkeeperError(
            "this process was a spare when the job finished, so it has no state to save. Save the "
            "last checkpoint inside `with attempt:`."
        )
    if lifetimes.has_ended(threading.current_thread()):
        raise dist.DistError(
            "this checkpoint was given up, because the job began to recover or to change its size "
            "while it was under way. Save it again."
        )


def _unless_interrupted(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _check()
    return plain(*args, **kwargs)


def _remove_old_metadata(plain: Callable[..., Any], writer: Any, plans: list[Any]) -> Any:
    """One rank runs this, once all have planned the save and before any of them writes."""
    metadata = writer.fs.concat_path(writer.path, ".metadata")
    has_usual_file_names = any(plan.storage_data is None for plan in plans)
    # In a job's memory, the old version stays whole until the new one is.
    is_versioned = getattr(getattr(writer.fs, "fs", None), "has_memory", False)
    if has_usual_file_names and not is_versioned and writer.fs.exists(metadata):
        _unless_interrupted(writer.fs.rm_file, metadata)
    return plain(writer, plans)


def _note_helper(plain: Callable[..., None], helper: object, *args: Any, **kwargs: Any) -> None:
    _helpers.add(helper)
    plain(helper, *args, **kwargs)


def _run_helper(*args: Any) -> None:
    """The helper's main function. It runs in a new interpreter, where nothing is patched yet."""
    from torch.distributed.checkpoint import _async_process_executor as processes

    def exit_with_the_rank() -> None:
        """Otherwise the helper of a killed rank would go on writing."""
        rank = multiprocessing.parent_process()
        assert rank
        rank.join()
        os._exit(1)

    serve = processes._AsyncCheckpointProcess._checkpointing_subprocess
    _patch()
    threading.Thread(target=exit_with_the_rank, name="meshkeeper-helper", daemon=True).start()
    serve(*args)
