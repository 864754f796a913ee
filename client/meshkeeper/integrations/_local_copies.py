"""Trainers save and load only local paths, so their files pass through a folder on the node."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..checkpoint import MeshkeeperFileSystem

Barrier = Callable[[], object]


@contextmanager
def saving(files: MeshkeeperFileSystem, path: str, barrier: Barrier, rank: int) -> Iterator[str]:
    """All ranks enter it, and write a file or a folder at the path that it gives."""
    with _emptied(files.scratch_folder(f"saving-{os.environ['LOCAL_RANK']}")) as scratch:
        yield (local := os.path.join(scratch, os.path.basename(path)))
        if os.path.isfile(local):
            files.put_file(local, path)
        elif os.path.isdir(local):
            files.begin(path)
            for folder, _, names in os.walk(local):
                for file in (os.path.join(folder, name) for name in names):
                    files.put_file(file, path + file.removeprefix(local))
            barrier()
            if rank == 0:
                files.complete(path)


@contextmanager
def loading(files: MeshkeeperFileSystem, path: str, barrier: Barrier) -> Iterator[str]:
    """All ranks enter it, and get a local path with the checkpoint. Each node fetches it once."""
    sizes = {name: info["size"] for name, info in files.find(path, detail=True).items()}
    scratch, is_fetcher = files.scratch_folder("loading"), os.environ["LOCAL_RANK"] == "0"
    local = os.path.join(scratch, os.path.basename(path))
    if is_fetcher:
        shutil.rmtree(scratch, ignore_errors=True)
        os.mkdir(scratch)
        if 2 * sum(sizes.values()) < shutil.disk_usage(scratch).free:
            for name in sizes:
                files.get_file(name, local + name.removeprefix(path))
        else:
            files.flush()
    barrier()
    yield local if os.path.exists(local) else path
    barrier()
    if is_fetcher:
        shutil.rmtree(scratch)


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """For a while, an object has an attribute of its own."""
    before = vars(owner).get(name, absent := object())
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def is_restart() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


@contextmanager
def _emptied(folder: str) -> Iterator[str]:
    shutil.rmtree(folder, ignore_errors=True)  # A worker that was killed may have left it.
    os.mkdir(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
