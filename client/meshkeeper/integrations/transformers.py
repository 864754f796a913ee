"""Checkpoints in memory for Hugging Face's Trainer."""

from __future__ import annotations

import functools
import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer, TrainerCallback

from ..checkpoint import MeshkeeperFileSystem
from ._local_copies import is_restart, loading, replaced, saving

_STATE = "trainer_state.json"
_OPTIONS_THAT_READ = (
    "push_to_hub",
    "load_best_model_at_end",
    "metric_for_best_model",
    "save_on_each_node",
    "enable_jit_checkpoint",
)
_log = logging.getLogger("meshkeeper")


def protect(trainer: Trainer) -> Trainer:
    """Make `trainer.train()` resume from its newest whole checkpoint, and save through memory.

    Call it on every rank, before `train()`. A path in `resume_from_checkpoint` still holds for a
    job's first start. `train()` returns once `output_dir` has all checkpoints.
    """
    train = trainer.train

    @functools.wraps(train)
    def protected(
        resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if trial is not None:  # Each trial of a search is a run of its own.
            return train(resume_from_checkpoint, trial, *rest, **named)
        checkpoints = _TrainerCheckpoints(trainer)
        save = functools.partial(checkpoints.save, trainer._save_checkpoint)
        with replaced(trainer, "_save_checkpoint", save), checkpoints.fetched:
            start = checkpoints.start_from(resume_from_checkpoint)
            output = train(start, trial, *rest, **named)
        checkpoints.flush()
        return output

    if not getattr(train, "is_protected", False):
        vars(protected)["is_protected"] = True
        vars(trainer)["train"] = protected
    return trainer


class _TrainerCheckpoints:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._args, self._files = trainer, trainer.args, MeshkeeperFileSystem()
        self._folder = os.path.abspath(self._args.output_dir)
        self._barrier = trainer.accelerator.wait_for_everyone
        self.fetched = ExitStack()
        """The local copy of what is resumed from. The Trainer has read it by its first save."""
        reader = _reader_of_the_folder(trainer)
        self._uses_memory = self._files.has_memory and not reader
        if self._files.has_memory and reader and self._args.process_index == 0:
            _log.warning("meshkeeper: checkpoints go straight to storage, because of %s", reader)

    def start_from(self, asked_for: Any) -> str | None:
        is_path = isinstance(asked_for, str | os.PathLike)
        is_usable = is_path and not _mark_of(os.path.abspath(asked_for)).exists()
        whole = self._whole()
        self._barrier()
        if self._args.should_save:
            self._remove_unfinished()
        if is_usable and not (whole and is_restart()):
            return str(asked_for)
        if whole and self._uses_memory:
            return self.fetched.enter_context(loading(self._files, whole[-1], self._barrier))
        if whole:
            self._files.note_load(whole[-1])
        return whole[-1] if whole else None

    def save(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The Trainer deletes old checkpoints while other ranks still write, so that is put off."""
        trainer = self._trainer
        self.fetched.close()
        path = os.path.join(self._folder, f"checkpoint-{trainer.state.global_step}")
        with replaced(transformers.trainer, "rotate_checkpoints", lambda *_, **__: None):
            if self._uses_memory:
                with saving(self._files, path, self._barrier, self._args.process_index) as local:
                    os.mkdir(local)
                    with replaced(trainer, "_get_output_dir", lambda trial: os.path.dirname(local)):
                        plain(*args, **kwargs)
            else:
                self._save_to_storage(path, functools.partial(plain, *args, **kwargs))
        if self._args.should_save:
            self._rotate(path)

    def flush(self) -> None:
        self._barrier()
        self._files.flush()

    def _save_to_storage(self, path: str, save: Callable[[], None]) -> None:
        if self._args.should_save:
            os.makedirs(self._folder, exist_ok=True)
            _mark_of(path).touch()
        self._barrier()
        save()
        self._barrier()
        if self._args.should_save:
            _mark_of(path).unlink(missing_ok=True)

    def _rotate(self, newest: str) -> None:
        best = self._trainer.state.best_model_checkpoint
        kept = {newest, os.path.abspath(best or newest)}
        whole = self._whole()
        others, limit = [path for path in whole if path not in kept], self._args.save_total_limit
        surplus = others[: max(0, len(whole) - limit)] if limit and limit > 0 else []
        for path in surplus:
            if self._uses_memory:
                self._files.rm(path, recursive=True)
            else:
                _remove(path)

    def _remove_unfinished(self) -> None:
        for mark in Path(self._folder).glob(".checkpoint-*.unfinished"):
            _remove(os.path.join(self._folder, mark.stem[1:]))

    def _all(self) -> list[str]:
        """Oldest first."""
        files = self._files
        listed = files.ls(self._folder, detail=False) if files.exists(self._folder) else []
        matches = filter(None, (re.fullmatch(r".*/checkpoint-(\d+)", path) for path in listed))
        return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]

    def _whole(self) -> list[str]:
        unmarked = (path for path in self._all() if not _mark_of(path).exists())
        return [path for path in unmarked if self._files.exists(f"{path}/{_STATE}")]


def _mark_of(path: str) -> Path:
    """This file is there while a folder at storage is being written or deleted."""
    return Path(path).with_name(f".{Path(path).name}.unfinished")


def _remove(path: str) -> None:
    _mark_of(path).touch()
    shutil.rmtree(path, ignore_errors=True)
    _mark_of(path).unlink(missing_ok=True)


def _reader_of_the_folder(trainer: Any) -> str:
    """What makes the Trainer read its checkpoints as it trains, if anything."""
    for option in _OPTIONS_THAT_READ:
        if getattr(trainer.args, option, False):
            return option
    for callback in trainer.callback_handler.callbacks:
        if getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save:
            return f"{type(callback).__name__}.on_save"
    return ""
