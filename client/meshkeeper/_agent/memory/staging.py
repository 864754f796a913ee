"""A hidden folder at storage, where files are prepared and from where they are moved into place.

Its name has the primary's term in it, and only `StagingFolder.create` makes it. So once a later
primary has renamed it, all that the earlier one tries fails. An object store has no such rename,
and there the only guard is a look at the folder before each change.
"""

from __future__ import annotations

import errno
import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...checkpoint import _paths as paths

_OWNER, _JOURNAL = "owner.json", "journal.json"


class StagingFolder:
    def __init__(self, path: str) -> None:
        self.path, self.root = path, paths.parent(path)
        self.launch, _, self.term = (
            paths.name(path).removeprefix(paths.STAGING_PREFIX).partition("-")
        )
        self._is_local = paths.is_local(path)

    @staticmethod
    def of(root: str, launch: str, term: str) -> StagingFolder:
        return StagingFolder(paths.join(root, f"{paths.STAGING_PREFIX}{launch}-{term}"))

    @staticmethod
    def all_in(folder: str) -> list[StagingFolder]:
        try:
            is_local = paths.is_local(folder)
            listed = os.listdir(folder) if is_local else paths.storage(folder).ls(folder, False)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        names = (paths.name(path.rstrip("/")) for path in listed)
        hidden = (name for name in names if name.startswith(paths.STAGING_PREFIX))
        return [StagingFolder(paths.join(folder, name)) for name in hidden]

    @property
    def _files(self) -> Any:
        return paths.storage(self.path)

    def at(self, name: str) -> str:
        return paths.join(self.path, name)

    def exists(self) -> bool:
        """Raises if storage can't tell, which must not be taken for a no."""
        return _exists(self.path)

    def names(self) -> set[str]:
        return set(map(paths.name, self._files.ls(self.path, detail=False)))

    def create(self) -> None:
        self._files.makedirs(self.path, exist_ok=True)
        write_whole(self.at(_JOURNAL), [json.dumps({"last": self.term}).encode()])

    def take_over(self, earlier: StagingFolder) -> None:
        _move(earlier.path, self.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(self.path, recursive=True)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            self._files.rm(self.at(name), recursive=True)

    def keep_only(self, blobs: set[str]) -> None:
        for name in self.names() - blobs - {_OWNER, _JOURNAL}:
            self.discard(name)

    # ---- Notes for whoever comes next

    def owner(self) -> dict[str, Any]:
        return self._read(_OWNER)

    def note_owner(self, **fields: Any) -> None:
        write_whole(self.at(_OWNER), [json.dumps(fields).encode()])

    def journal(self) -> dict[str, Any]:
        """All records up to `last` are done with, except those in `owed`.

        `folder` and `moves` describe the latest, whose files may not all have been moved.
        """
        return {"last": self.term, "owed": [], "folder": "", "moves": {}} | self._read(_JOURNAL)

    def note(self, **journal: Any) -> None:
        self._check_term()
        write_whole(self.at(_JOURNAL), [json.dumps(journal).encode()])

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, PermissionError, ValueError):
            return dict(json.loads(self._files.cat_file(self.at(name))))
        return {}

    def _check_term(self) -> None:
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, "the staging folder is gone", self.path)

    # ---- Changing what the user sees

    def has_moves_left(self) -> bool:
        return not self.names().isdisjoint(self.journal()["moves"].values())

    def finish_moves(self) -> None:
        journal, staged = self.journal(), self.names()
        if moves := {path: blob for path, blob in journal["moves"].items() if blob in staged}:
            self.move_in(journal["folder"], moves)

    def move_in(self, folder: str, moves: dict[str, str]) -> None:
        """Put staged blobs at their paths. `folder` is empty unless they form a checkpoint."""
        if not (folder and self._is_local and self._move_in_at_once(folder, moves)):
            markers = [path for path in moves if path.endswith(paths.MARKER)]
            # Deleting big files takes a while, so that is left until the folder is whole again.
            trash = [self._to_trash(path) for path in markers if folder]
            for path in sorted(moves, key=markers.__contains__):
                self._check_term()
                self._files.makedirs(paths.parent(path), exist_ok=True)
                if (folder and self._is_local) or os.path.isdir(path):
                    trash.append(self._to_trash(path))
                _move(self.at(moves[path]), path)
            for name in filter(None, trash):
                self.discard(name)
        if self._is_local:
            for changed in {paths.parent(folder or self.path), *map(paths.parent, moves)}:
                _sync_folder(changed)

    def _move_in_at_once(self, folder: str, moves: dict[str, str]) -> bool:
        """A new folder appears whole. That fails if it has files, or if there are no hard links."""
        name = f"folder-{secrets.token_hex(8)}"
        try:
            if os.path.lexists(folder) and (os.path.islink(folder) or os.listdir(folder)):
                return False
            for path, blob in moves.items():
                place = self.path
                for step in (name, *paths.below(folder, path)[:-1]):
                    with suppress(FileExistsError):  # makedirs would make the staging folder too.
                        os.mkdir(place := paths.join(place, step))
                os.link(self.at(blob), paths.join(place, paths.name(path)))
            os.makedirs(paths.parent(folder), exist_ok=True)
            os.rename(self.at(name), folder)
        except OSError:
            self.discard(name)
            return False
        for blob in moves.values():
            self.discard(blob)
        return True

    def delete(self, path: str, spared: set[str]) -> None:
        """`spared` are files and staging folders within the path that are to stay."""
        self._check_term()
        if not spared and self._is_local and not os.path.ismount(path):
            if name := self._to_trash(path):
                self.discard(name)
            return
        doomed = [file for file in files_within(path) if spared.isdisjoint(paths.lineage(file))]
        for file in sorted(doomed, key=lambda file: not file.endswith(paths.MARKER)):
            if name := self._to_trash(file):
                self.discard(name)
        for folder, _, _ in os.walk(path, topdown=False) if self._is_local else ():
            if spared.isdisjoint(paths.lineage(folder)):
                with suppress(OSError):
                    os.rmdir(folder)
        if not (spared or self._is_local):
            with suppress(FileNotFoundError):
                self._files.rm(path, recursive=True)

    def _to_trash(self, path: str) -> str:
        """Returns its name in the staging folder, if it has one now."""
        name = f"trash-{secrets.token_hex(8)}"
        try:
            if self._is_local:
                os.rename(path, self.at(name))
                return name
            self._files.rm_file(path)
        except (FileNotFoundError, NotADirectoryError):
            self._check_term()
        return ""


def files_within(path: str) -> list[str]:
    files = paths.storage(path)
    top = files._strip_protocol(path)
    return [path + found.removeprefix(top) for found in files.find(path)]


def write_whole(path: str, blocks: Iterable[bytes | memoryview]) -> None:
    """The file is on disk before it gets its name. No folder is made for it."""
    files, is_local = paths.storage(path), paths.is_local(path)
    partial = f"{path}.{secrets.token_hex(4)}.part"
    try:
        with files.open(partial, "wb") as stream:
            for block in blocks:
                stream.write(block)
            if is_local:
                stream.flush()
                os.fsync(stream.fileno())
        _move(partial, path)
    except BaseException:
        with suppress(OSError):
            files.rm_file(partial)
        raise


def _move(source: str, target: str) -> None:
    if paths.is_local(source):
        os.replace(source, target)
    else:
        files = paths.storage(source)
        files.mv(source, target, recursive=files.isdir(source))


def _exists(path: str) -> bool:
    try:
        paths.storage(path).info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # Not every file system can.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
