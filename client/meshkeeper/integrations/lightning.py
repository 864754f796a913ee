"""Checkpoints in memory for Lightning's Trainer."""

from __future__ import annotations

import functools
import logging
import os
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..checkpoint import MeshkeeperFileSystem
from ._local_copies import is_restart, loading, replaced, saving

_LAST_OF_A_FOLDER = "meta.pt"
_log = logging.getLogger("meshkeeper")


def protect(trainer: Trainer) -> Trainer:
    """Make `trainer.fit()` resume from its newest whole checkpoint, and save through memory.

    Call it on every rank, before `fit()`. A path in `ckpt_path` still holds for a job's first
    start. `fit()` returns once storage has all checkpoints.
    """
    for callback in _savers(trainer):
        # Lightning's default is in a logger's folder, of which each restart would make a new one.
        callback.dirpath = callback.dirpath or os.path.join(trainer.default_root_dir, "checkpoints")
    vars(trainer)["fit"] = functools.partial(_fit, trainer)
    return trainer


def _fit(
    trainer: Trainer,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    ckpt_path: Any = None,
    *rest: Any,
    **named: Any,
) -> None:
    files, strategy = MeshkeeperFileSystem(), trainer.strategy
    newest = _newest(trainer, files)
    if ckpt_path in (None, "last") or (newest and is_restart()):
        ckpt_path = newest
    reader = _reader_of_the_folder(trainer)
    with ExitStack() as stack:
        if files.has_memory and not reader:
            redirected = _RedirectedStrategy(trainer, files, newest)
            for name in ("save_checkpoint", "load_checkpoint", "remove_checkpoint"):
                method = functools.partial(getattr(redirected, name), getattr(strategy, name))
                stack.enter_context(replaced(strategy, name, method))
        elif files.has_memory:
            _log.warning("meshkeeper: checkpoints go straight to storage, because of %s", reader)
            if newest and ckpt_path == newest:
                files.note_load(newest)
        data = train_dataloaders, val_dataloaders, datamodule
        type(trainer).fit(trainer, model, *data, ckpt_path, *rest, **named)
    if files.has_memory:
        strategy.barrier()
        files.flush()


class _RedirectedStrategy:
    """Each method gets the strategy's own first."""

    def __init__(self, trainer: Trainer, files: MeshkeeperFileSystem, newest: str | None) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self._files, self._newest = files, newest

    def save_checkpoint(
        self, plain: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        strategy = self._strategy
        filepath = strategy.broadcast(filepath)
        if not self._is_own(filepath):
            return plain(checkpoint, filepath, *args, **kwargs)
        path, rank = os.path.abspath(filepath), self._trainer.global_rank
        with saving(self._files, path, strategy.barrier, rank) as local, self._own_paths():
            return plain(checkpoint, local, *args, **kwargs)

    def load_checkpoint(
        self, plain: Callable[..., Any], path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if path != self._newest:
            return plain(path, *args, **kwargs)
        with loading(self._files, path, self._strategy.barrier) as local, self._own_paths():
            return plain(local, *args, **kwargs)

    def remove_checkpoint(self, plain: Callable[..., None], path: Any) -> None:
        if not self._is_own(path):
            plain(path)
        elif self._trainer.is_global_zero and self._files.exists(path):
            self._files.rm(path, recursive=True)

    def _own_paths(self) -> Any:
        """Sharding strategies would give every rank the path of rank 0."""
        return replaced(self._strategy, "broadcast", lambda value, src=0: value)

    def _is_own(self, path: Any) -> bool:
        """A script that saves elsewhere, with `trainer.save_checkpoint`, expects a file there."""
        folders = (os.path.abspath(saver.dirpath or "") for saver in _savers(self._trainer))
        return os.path.abspath(str(path)).startswith(tuple(f"{folder}/" for folder in folders))


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def _newest(trainer: Trainer, files: MeshkeeperFileSystem) -> str | None:
    saved_at: dict[str, float] = {}
    for saver in _savers(trainer):
        if saver.save_weights_only or not saver.dirpath:
            continue
        for path, info in files.find(str(saver.dirpath), withdirs=True, detail=True).items():
            is_folder = info["type"] == "directory"
            if path.endswith(saver.FILE_EXTENSION) and (not is_folder or _is_whole(path, files)):
                last = f"{path}/{_LAST_OF_A_FOLDER}" if is_folder else path
                saved_at[path] = files.modified(last).timestamp()
    # `last.ckpt` is saved after the others of its step, and so knows of them.
    return max(saved_at, key=lambda path: (saved_at[path], path), default=None)


def _is_whole(folder: str, files: MeshkeeperFileSystem) -> bool:
    """Written straight to storage, a sharded checkpoint may be cut short, or half overwritten."""
    last = f"{folder}/{_LAST_OF_A_FOLDER}"
    if not (files.exists(last) and files.exists(f"{folder}/.metadata")):
        return False
    if files.modified(last) < max(map(files.modified, files.find(folder))):
        return False
    # A file that is only in memory is whole, and reading it would count as the restart's load.
    return not os.path.exists(last) or zipfile.is_zipfile(last)


def _reader_of_the_folder(trainer: Trainer) -> str:
    """What makes the Trainer read its checkpoints as it trains, if anything."""
    for saver in _savers(trainer):
        if type(saver) is not ModelCheckpoint:
            return type(saver).__name__
        if saver.save_last == "link":
            return 'save_last="link"'
        if "://" in str(saver.dirpath):
            return "a dirpath that is a URL"
    for logger in trainer.loggers:
        if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
            return f"{type(logger).__name__}, which uploads them"
    plugin = trainer.strategy.checkpoint_io
    return "" if type(plugin) is TorchCheckpointIO else type(plugin).__name__
