"""The file system that a worker sees: what the job's agents hold, laid over the user's storage."""

from __future__ import annotations

import errno
import io
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any

from fsspec import AbstractFileSystem

from .._arguments.variables import variable
from . import _paths as paths
from ._reader import MemoryReader
from ._wire import BLOCK, SOCKET_VARIABLE, AgentLink
from ._writer import MemoryWriter

_NOT_IN_MEMORY: Any = {
    "file": None,
    "is_deleted": False,
    "is_folder": False,
    "children": {},
    "gone": [],
}
_STATE_SUFFIXES = (".distcp", ".pt", ".pth", ".ckpt", ".bin", ".safetensors")
"""A restart that reads such a file is taken to be loading its checkpoint."""


class MeshkeeperFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "meshkeeper"
    root_marker = "/"

    def __init__(self, agent: str | None = None, **options: Any) -> None:
        """`agent` stands in for the variable that `meshkeeper launch` sets."""
        super().__init__(**options)
        self._chosen_agent = agent
        self._thread = threading.local()
        self._has_reported_a_load = False

    @property
    def has_memory(self) -> bool:
        """False outside `meshkeeper launch`, where all calls go straight to storage."""
        return self._agent is not None

    def flush(self) -> None:
        """Wait until storage has all that the job has saved so far. Raises if it can't."""
        if agent := self._agent:
            agent.call("flush")

    def step_aside(self) -> None:
        """Flush, and from then on use storage directly, in this process and those it starts."""
        self.flush()
        os.environ.pop(SOCKET_VARIABLE, None)

    def begin(self, folder: str) -> None:
        """Hold back all files that any rank writes within a folder, until `complete`."""
        if agent := self._agent:
            agent.call("begin", path=paths.normal(folder))

    def complete(self, folder: str) -> None:
        """Make the files that were held back one whole checkpoint. One rank calls it."""
        if agent := self._agent:
            agent.call("complete", path=paths.normal(folder))

    def note_load(self, path: str, source: str = "storage") -> None:
        """Tell the job's timeline of a checkpoint that is read in some other way."""
        if (agent := self._agent) and not self._has_reported_a_load:
            self._has_reported_a_load, saved_at = True, 0.0
            with suppress(NotImplementedError):
                saved_at = self.modified(path).timestamp()
            agent.call("note_load", path=paths.normal(path), source=source, saved_at=saved_at)

    def scratch_folder(self, name: str) -> str:
        """With memory: a local path for the node's workers, which is removed when the job ends."""
        agent = self._agent
        assert agent
        return os.path.join(os.path.dirname(agent.address), f"scratch-{name}")

    # ---- Looking

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        path = paths.normal(path)
        seen = self._look_up(path)
        if file := seen["file"]:
            return _described(path, file)
        if seen["is_folder"]:
            return _described(path, None)
        if seen["is_deleted"]:
            raise _not_found(path)
        return {**paths.storage(path).info(path), "name": path}

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        path = paths.normal(path)
        seen, entries = self._look_up(path), {}
        if not seen["is_folder"] and (own := self.info(path))["type"] != "directory":
            return [own if detail else path]
        with suppress(FileNotFoundError):
            for entry in [] if seen["is_deleted"] else paths.storage(path).ls(path, detail=True):
                name = paths.name(entry["name"].rstrip("/"))
                if name not in seen["gone"] and not name.startswith(paths.STAGING_PREFIX):
                    entries[name] = {**entry, "name": paths.join(path, name)}
        for name, file in seen["children"].items():
            entries[name] = _described(paths.join(path, name), file)
        return [entry if detail else entry["name"] for _, entry in sorted(entries.items())]

    def modified(self, path: str) -> datetime:
        if "mtime" in (info := self.info(path)):
            return datetime.fromtimestamp(info["mtime"], timezone.utc)
        moment: datetime = paths.storage(info["name"]).modified(info["name"])
        return moment

    # ---- Folders

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        path = paths.normal(path)
        if not (agent := self._agent):
            paths.storage(path).makedirs(path, exist_ok=exist_ok)
        elif self.isfile(path) or (not exist_ok and self.exists(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        else:
            agent.call("make_folder", path=path)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        if not create_parents:
            self.info(self._parent(path))
        self.makedirs(path)

    def rmdir(self, path: str) -> None:
        if self.ls(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._remove(paths.normal(path), recursive=True)

    # ---- Deleting

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: Any = None) -> None:
        """A folder goes in one step, so that no part of a checkpoint is left to look whole."""
        for each in [path] if isinstance(path, str | os.PathLike) else path:
            is_pattern = any(sign in str(each) for sign in "*?[") and not self.exists(each)
            if maxdepth is not None:
                for file in filter(self.isfile, self.expand_path(each, recursive, maxdepth)):
                    self._remove(file, recursive=False)
            else:
                for match in reversed(self.glob(each)) if is_pattern else [paths.normal(each)]:
                    self._remove(match, recursive)

    def rm_file(self, path: str) -> None:
        self._remove(paths.normal(path), recursive=False)

    def _remove(self, path: str, recursive: bool) -> None:
        # After an error torch removes the file that it has open, and must not hit the last version.
        writer = getattr(self._thread, "writer", lambda: None)()
        if writer and writer.path == path and not writer.closed:
            writer.discard()
            return
        if self.info(path)["type"] == "directory" and not recursive:
            raise IsADirectoryError(errno.EISDIR, "a folder needs recursive=True", path)
        if agent := self._agent:
            agent.call("delete", path=path)
        elif os.path.islink(path):
            os.unlink(path)
        else:
            paths.storage(path).rm(path, recursive=recursive)

    # ---- Reading and writing

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        path, agent = paths.normal(path), self._agent
        if "x" in mode and self.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if not agent:
            files = paths.storage(path)
            if "r" not in mode:
                files.makedirs(paths.parent(path), exist_ok=True)
            return files.open(path, mode, autocommit=autocommit)
        if "+" in mode:
            raise io.UnsupportedOperation(f"meshkeeper:// can't open {path} with mode {mode!r}")
        if "r" in mode:
            return self._open_to_read(agent, path)
        if not paths.is_part(path) and self.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        writer = MemoryWriter(agent, path, autocommit)
        self._thread.writer = weakref.ref(writer)  # A file that is dropped must close itself.
        if "a" in mode and self.exists(path):
            try:
                with self.open(path) as so_far:
                    shutil.copyfileobj(so_far, writer, BLOCK)
            except BaseException:
                writer.discard()
                raise
        return writer

    def _open_to_read(self, agent: AgentLink, path: str) -> Any:
        seen = self._look_up(path)
        if file := seen["file"]:
            stream = MemoryReader(agent, path, file)
        elif seen["is_deleted"]:
            raise _not_found(path)
        else:
            stream = paths.storage(path).open(path, "rb")
        if path.endswith(_STATE_SUFFIXES):
            self.note_load(path, "memory" if file and file["holders"] else "storage")
        return stream

    # ---- Copying

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
        else:
            self._copy_from(lambda: self.open(path1), path2)

    def put_file(self, lpath: str, rpath: str, *args: Any, mode: str = "", **kwargs: Any) -> None:
        if mode == "create" and self.exists(rpath):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), rpath)
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
        else:
            self._copy_from(lambda: open(lpath, "rb"), rpath)  # noqa: SIM115

    def copy(self, *args: Any, **kwargs: Any) -> None:
        with self._markers_last():
            super().copy(*args, **kwargs)

    def put(self, *args: Any, **kwargs: Any) -> None:
        with self._markers_last():
            super().put(*args, **kwargs)

    def mv(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> None:
        is_one_path = all(isinstance(path, str) and "*" not in path for path in (path1, path2))
        if is_one_path:
            source, target, agent = paths.normal(path1), paths.normal(path2), self._agent
            if source == target or (agent and agent.call("rename", path=source, target=target)):
                return
            if not agent and paths.storage(source) is paths.storage(target):
                paths.storage(source).mv(source, target, recursive=self.isdir(source))
                return
        super().mv(path1, path2, recursive=recursive or (is_one_path and self.isdir(path1)))

    def _copy_from(self, open_source: Callable[[], Any], target: str) -> None:
        def copy() -> None:
            with open_source() as source, self.open(target, "wb") as stream:
                shutil.copyfileobj(source, stream, 4 * BLOCK)

        postponed = getattr(self._thread, "postponed", None)
        if postponed is not None and target.endswith(paths.MARKER):
            postponed.append(copy)
        else:
            copy()

    @contextmanager
    def _markers_last(self) -> Iterator[None]:
        """fsspec copies a folder's files by name, and `.metadata` would come before the shards."""
        postponed: list[Callable[[], None]] = []
        self._thread.postponed = postponed
        try:
            yield
        finally:
            self._thread.postponed = None
        for copy in postponed:
            copy()

    # ---- Names, and the agent

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return list(map(paths.normal, path)) if isinstance(path, list) else paths.normal(path)

    @classmethod
    def _parent(cls, path: str) -> str:
        return paths.parent(paths.normal(path))

    @property
    def _agent(self) -> AgentLink | None:
        """Read each time, since a standby interpreter gets its variables after its imports."""
        description = self._chosen_agent or variable(SOCKET_VARIABLE)
        return AgentLink(description) if description else None

    def _look_up(self, path: str) -> Any:
        agent = self._agent
        seen = agent.call("look_up", path=path) if agent else _NOT_IN_MEMORY
        file = seen["file"]
        if file and file["stamp"] is not None and not paths.has_stamp(path, file["stamp"]):
            return _NOT_IN_MEMORY  # It has been written, and has since changed or gone at storage.
        if file and file["is_draft"] and not seen["is_deleted"] and paths.stamp(path):
            return _NOT_IN_MEMORY  # Storage has the last whole version.
        return seen


def _described(path: str, file: Any) -> dict[str, Any]:
    if file is None:
        return {"name": path, "type": "directory", "size": 0}
    return {"name": path, "type": "file", "size": file["size"], "mtime": file["saved_at"]}


def _not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
