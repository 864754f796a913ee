"""What the job has saved and deleted, in order, as far as storage doesn't show it yet.

The latest record that mentions a path decides what is there, and storage decides if none does.
This module has no I/O and no lock.
"""

from __future__ import annotations

import copy
import errno
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...checkpoint import _paths as paths

FILE, CHECKPOINT, DELETION = "file", "checkpoint", "deletion"
_MOST_KEPT = 8
"""Of each series, the newest record stays after it is written, for so many series."""


class Blob(NamedTuple):
    id: str
    size: int


@dataclass(eq=False, slots=True)
class CatalogRecord:
    id: str
    """The term and a serial number. Later records sort after earlier ones."""
    kind: str
    path: str
    """The file, the checkpoint's folder, or what is deleted."""
    root: str
    """The folder at storage that has its staging folder."""
    saved_at: float
    files: dict[str, Blob] = field(default_factory=dict)
    stamps: dict[str, str] | None = None
    """Once it is written: the state of each file at storage."""

    @property
    def is_written(self) -> bool:
        return self.stamps is not None

    @property
    def blobs(self) -> list[str]:
        return [blob.id for blob in self.files.values()]

    def to_json(self) -> dict[str, Any]:
        """Not `asdict`, which copies each file's entry, and runs once for every node."""
        return {name: copy.copy(getattr(self, name)) for name in self.__dataclass_fields__}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> CatalogRecord:
        files = {path: Blob(*blob) for path, blob in fields["files"].items()}
        return CatalogRecord(**{**fields, "files": files})


@dataclass(slots=True)
class Draft:
    """A version of a checkpoint that is not whole yet. It ends with its term."""

    root: str
    is_explicit: bool = False
    """It takes all files within its folder, and is whole only when a rank says so."""
    files: dict[str, Blob] = field(default_factory=dict)


class Catalog:
    def __init__(self, term: str, records: list[CatalogRecord], clock: Callable[[], float]) -> None:
        self.term, self.records, self._clock = term, records, clock
        self.drafts: dict[str, Draft] = {}
        self.folders: set[str] = set()
        """Those that a worker has made, and that storage may not have yet."""
        self._deleted_drafts: set[str] = set()
        self._companions: set[str] = set()
        """Files that were written before their folder's `.metadata`, and so belong to it."""
        self._serial = 0
        self._index()

    # ---- Saving

    def draft_for(self, path: str) -> str | None:
        """The folder in whose next version a file is held back, if any."""
        folder = paths.parent(path)
        for above in paths.lineage(folder):
            if above in self.drafts and self.drafts[above].is_explicit:
                return above
            if above in self._deleted_drafts and paths.is_part(path):
                raise FileNotFoundError(errno.ENOENT, "it was deleted while being saved", above)
        is_companion = path in self._companions and self._is_whole(folder)
        return folder if paths.is_part(path) or folder in self.drafts or is_companion else None

    def add(self, path: str, blob: Blob, root: str) -> None:
        if (folder := self.draft_for(path)) is None:
            if not self._is_whole(paths.parent(path)):
                self._companions.add(path)
            self._append(FILE, path, root, {path: blob})
            return
        draft = self.drafts.setdefault(folder, Draft(root))
        draft.files[path] = blob
        if draft.is_explicit:
            return
        if paths.name(path) == paths.MARKER:
            self.complete(folder)
        elif rank := re.fullmatch(r"(__\d+)\.metadata", paths.name(path)):
            # Without collectives, each rank saves a checkpoint of its own into the one folder.
            own = [p for p in draft.files if paths.name(p).startswith(f"{rank[1]}_") or p == path]
            self._append(CHECKPOINT, folder, draft.root, {p: draft.files.pop(p) for p in own})
            if not draft.files:
                del self.drafts[folder]

    def complete(self, folder: str) -> None:
        if not (draft := self.drafts.pop(folder, None)) or not draft.files:
            raise FileNotFoundError(errno.ENOENT, "no checkpoint is being saved there", folder)
        self._append(CHECKPOINT, folder, draft.root, draft.files)

    def release(self, folder: str) -> None:
        """Make a draft's files plain ones."""
        draft = self.drafts.pop(folder)
        for path, blob in draft.files.items():
            self._append(FILE, path, draft.root, {path: blob})

    def rename(self, path: str, target: str) -> bool:
        """False unless both are in one draft, as with torch's `.metadata.tmp`."""
        folder = self.draft_for(path)
        draft = self.drafts.get(folder or "")
        if not draft or path not in draft.files or self.draft_for(target) != folder:
            return False
        self.add(target, draft.files.pop(path), draft.root)
        return True

    def make_folder(self, path: str) -> None:
        self.folders.add(path)
        self._deleted_drafts.discard(path)

    def delete_from_draft(self, path: str) -> bool:
        """True if no more is to be done. torch removes the old `.metadata` before it renames."""
        draft = self.drafts.get(self.draft_for(path) or "")
        was_there = bool(draft and draft.files.pop(path, None))
        return bool(draft) and (paths.is_part(path) or (was_there and path not in self.visible))

    def delete(self, path: str, root: str) -> None:
        for folder in [folder for folder in self.drafts if paths.is_within(folder, path)]:
            del self.drafts[folder]
            self._deleted_drafts.add(folder)
        self.folders = {f for f in self.folders if not paths.is_within(f, path)}
        self.folders.add(paths.parent(path))
        self._companions = {p for p in self._companions if not paths.is_within(p, path)}
        self._append(DELETION, path, root, {})

    def _append(self, kind: str, path: str, root: str, files: dict[str, Blob]) -> None:
        if kind != DELETION:
            self.folders -= set(paths.lineage(path))
        self._serial += 1
        id_ = f"{self.term}.{self._serial:012}"
        self.records.append(CatalogRecord(id_, kind, path, root, self._clock(), files))
        self._index()

    def _is_whole(self, folder: str) -> bool:
        return paths.join(folder, paths.MARKER) in self.visible

    # ---- Looking

    def find(self, path: str) -> tuple[Blob, CatalogRecord | Draft] | None:
        """The last whole version of a file, or else a draft's."""
        if record := self.visible.get(path):
            return record.files[path], record
        drafts = (self.drafts.get(folder) for folder in paths.lineage(path))
        return next(((d.files[path], d) for d in drafts if d and path in d.files), None)

    def is_deleted(self, path: str) -> bool:
        """Whether whatever storage has at the path is to be ignored."""
        return any(above in self._deleted for above in paths.lineage(path))

    def children(self, folder: str) -> dict[str, dict[str, float] | None]:
        """What storage may not show of a folder, by name. None stands for a folder."""
        found: dict[str, dict[str, float] | None] = {}
        within = paths.join(folder, "")
        for path in self.folders:
            if path.startswith(within) and path != folder:
                found[paths.below(folder, path)[0]] = None
        drafts = (draft for draft in self.drafts.values() if not draft.is_explicit)
        files = {p: (blob.size, self._clock()) for d in drafts for p, blob in d.files.items()}
        for path, record in self.visible.items():
            if not record.is_written or self.is_deleted(path):
                files[path] = record.files[path].size, record.saved_at
        for path, (size, saved_at) in files.items():
            if path.startswith(within):
                name, *deeper = paths.below(folder, path)
                found[name] = None if deeper else {"size": size, "saved_at": saved_at}
        return found

    def deleted_children(self, folder: str) -> list[str]:
        return [paths.name(path) for path in self._deleted if paths.parent(path) == folder]

    def live(self, kind: str | None = None) -> list[CatalogRecord]:
        """The records that no later one has undone, oldest first."""
        return [r for r in self.records if r not in self._undone_by and kind in (None, r.kind)]

    def blobs(self) -> Iterator[str]:
        for record in self.records:
            yield from record.blobs
        for draft in self.drafts.values():
            yield from (blob.id for blob in draft.files.values())

    def _index(self) -> None:
        self.visible: dict[str, CatalogRecord] = {}
        self._deleted: dict[str, CatalogRecord] = {}
        self._undone_by: dict[CatalogRecord, str] = {}
        for record in reversed(self.records):
            if record.kind == DELETION:
                self._deleted[record.path] = record
                continue
            later = {path: self._later_word_on(path) for path in record.files}
            # Shards that a later version doesn't name are only litter.
            telling = [later[p] for p in later if not p.endswith(".distcp")] or [*later.values()]
            if all(telling):
                self._undone_by[record] = max(telling)
            else:
                self.visible.update((path, record) for path in later if not later[path])

    def _later_word_on(self, path: str) -> str:
        words = (self.visible.get(path), *map(self._deleted.get, paths.lineage(path)))
        return min((record.id for record in words if record), default="")

    # ---- Forgetting

    def note_written(self, record: CatalogRecord, stamps: dict[str, str]) -> None:
        record.stamps = stamps
        self.folders -= set(paths.lineage(record.path))

    def remove(self, doomed: Callable[[CatalogRecord], bool]) -> None:
        if any(verdicts := list(map(doomed, self.records))):
            self.records = [r for r, gone in zip(self.records, verdicts, strict=True) if not gone]
            self._index()

    def remove_undone_by(self, record: CatalogRecord) -> None:
        """Once `record` takes effect at storage, what it replaces must never follow it there."""
        self.remove(lambda r: r in self._undone_by and self._undone_by[r] <= record.id)

    def remove_lost(self, lost: list[CatalogRecord]) -> None:
        """Deletions were made in the belief that the lost records exist, so they are void too."""

        def needs_what_is_lost(record: CatalogRecord) -> bool:
            files = (r for r in lost if r.kind == FILE and r.id < record.id)
            return record.kind == CHECKPOINT and any(
                paths.is_within(file.path, record.path) for file in files
            )

        if lost:
            self.remove(
                lambda r: (
                    not r.is_written and (r in lost or r.kind == DELETION or needs_what_is_lost(r))
                )
            )

    def tidy(self, in_use: list[CatalogRecord], is_copied: Callable[[CatalogRecord], bool]) -> None:
        """Forget what neither readers nor storage will need, even if a node is lost now."""
        uncopied = [record.id for record in self.records if not is_copied(record)]
        written = [record for record in self.live() if record.is_written]
        # Checkpoints come last, so that many small files don't push them out.
        by_worth = sorted(written, key=lambda record: (record.kind == CHECKPOINT, record.id))
        newest = {paths.series(record.path): record for record in by_worth}
        kept = [record for record in by_worth if record in newest.values()][-_MOST_KEPT:]
        waiting = [record for record in self.records if not record.is_written]

        def is_needless(record: CatalogRecord) -> bool:
            if record in in_use:
                return False
            earlier = (r for r in waiting if r.id < record.id)
            if record.is_written and any(_overlap(r.path, record.path) for r in earlier):
                return False
            if undone_by := self._undone_by.get(record):
                return not any(record.id < id_ <= undone_by for id_ in uncopied)
            return record.is_written and record not in kept

        self.remove(is_needless)


def is_progress(kind: str, path: str) -> bool:
    """Whether operators would call it a checkpoint, as they do a file of `torch.save`."""
    return kind == CHECKPOINT or (kind == FILE and path.endswith((".pt", ".pth", ".ckpt")))


def _overlap(one: str, other: str) -> bool:
    return paths.is_within(one, other) or paths.is_within(other, one)
