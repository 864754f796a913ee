"""Brings storage up to date with the catalog.

Storage may be slower than the job saves and deletes. If each record were taken by itself, each
checkpoint could be deleted before its turn, while deletions went through. So a pass takes all that
is live at one moment and keeps it until it is written, and deletes only after that has succeeded.
"""

from __future__ import annotations

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ...checkpoint import _paths as paths
from .catalog import CHECKPOINT, DELETION, Blob, CatalogRecord, is_progress
from .claims import Claims
from .primary_state import PrimaryState, in_background, round_of
from .staging import StagingFolder, files_within

TRIES = 3
"""After so many passes have failed, whoever waits for storage is told."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_FILES_AT_ONCE_PER_NODE = 2
_NO_GOOD_COPY = (errno.ENODATA, errno.EBADMSG)


class Publisher:
    def __init__(self, shared: PrimaryState, claims: Claims) -> None:
        self._shared, self._claims, self._catalog = shared, claims, shared.catalog
        written = [record for record in reversed(shared.catalog.records) if record.is_written]
        self._newest = next((r for r in written if r.kind == CHECKPOINT), None)
        """The newest folder that is whole at storage."""
        self.stored = next((r for r in written if is_progress(r.kind, r.path)), None)
        self.problem = ""
        self.failures = 0
        """Of passes in a row."""
        self.lost: list[str] = []
        """The paths of which no good copy was left."""
        self.behind_since = 0.0
        self.stamps: dict[str, str] = {}
        """Of the blobs of the last two passes, for readers that were too slow for the catalog."""
        self._held: set[CatalogRecord] = set()
        """Deletions that wait for a later checkpoint."""
        self._staged: dict[str, StagingFolder] = {}
        """The blobs of records that have failed, which may be taking room at storage."""
        self._is_final = False
        self._asked = self._answered = 0
        in_background("storage", self._run)

    def due(self) -> list[CatalogRecord]:
        """Needs the lock of the shared state."""
        return [r for r in self._catalog.live() if not r.is_written and r not in self._held]

    def catch_up(self, is_final: bool = False) -> None:
        """Wait for a pass that begins after now. A final one holds no deletion back."""
        shared = self._shared
        with shared.changed:
            self._asked, self._is_final = self._asked + 1, is_final
            asked, enough, lost = self._asked, self.failures + TRIES, len(self.lost)
            shared.changed.notify_all()
            shared.changed.wait_for(
                lambda: self._answered >= asked or self.failures >= enough or shared.is_closed
            )
            if names := ", ".join(self.lost[lost:]):
                raise OSError(errno.EIO, f"no good copy of {names} was left")
            if self._answered < asked:
                raise OSError(errno.EIO, self.problem or "storage was not brought up to date")

    def _has_work(self) -> bool:
        return bool(self.failures or self._asked > self._answered or self.due())

    def _run(self) -> None:
        shared = self._shared
        while True:
            with shared.changed:
                shared.changed.wait_for(lambda: self._has_work() or shared.is_closed)
                if shared.is_closed:
                    return
                asked, last_stamps = self._asked, set(self.stamps)
                if self._is_final:
                    self._held.clear()
                shared.in_use = [r for r in self._catalog.live() if not r.is_written]
                visible = self._catalog.visible
                work = {
                    record: {p: b for p, b in record.files.items() if visible.get(p) is record}
                    for record in shared.in_use
                }
                self.behind_since = self.behind_since or time.time()
            problem = self._pass(work, makes_folders=asked > self._answered)
            with shared.changed:
                shared.in_use = []
                self.stamps = {b: s for b, s in self.stamps.items() if b not in last_stamps}
                self._conclude(problem, asked)
                shared.on_change()
                if problem:
                    self._pause()

    def _conclude(self, problem: str, asked: int) -> None:
        say = self._shared.context.say
        if problem and not self.failures and not self._shared.is_closed:
            say(f"keeps its checkpoints in memory and tries again, because it {problem}")
        elif self.failures and not problem:
            say("writes its checkpoints to storage again")
        self.problem, self.failures = problem, self.failures + 1 if problem else 0
        if not problem:
            self._answered = asked
            self.behind_since = min((record.saved_at for record in self.due()), default=0.0)

    def _pause(self) -> None:
        shared = self._shared
        shared.changed.wait_for(lambda: shared.is_closed, _FIRST_PAUSE_SECONDS)
        shared.changed.wait_for(
            lambda: shared.is_closed or shared.leaving or self._asked > self._answered,
            min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * (self.failures - 1)),
        )

    def _pass(self, work: dict[CatalogRecord, dict[str, Blob]], makes_folders: bool) -> str:
        """Returns the first problem, if there was one."""
        failed: dict[str, str] = {}
        for blob in self._staged.keys() - {blob for record in work for blob in record.blobs}:
            self._staged.pop(blob).discard(blob)
        for record in sorted(work, key=lambda record: record.kind == DELETION):
            # A checkpoint isn't whole without the plain files that were saved into it before.
            is_blocked = any(
                record.kind == DELETION or paths.is_within(path, record.path) for path in failed
            )
            if is_blocked or self._shared.is_closed or record not in self._catalog.records:
                continue
            staging = self._claims.own_in(record.root)
            try:
                if record.kind == DELETION:
                    self._delete(record, staging)
                else:
                    self._write(record, work[record], staging)
            except Exception as error:  # Remote file systems raise errors of their own.
                failed[record.path] = f"can't write {record.path}: {error}"
                self._staged.update(dict.fromkeys(record.blobs, staging))
                with suppress(Exception):
                    self._mend(record, staging, error)
        if self._shared.is_closed:
            return "was relieved by a later round"
        try:
            for folder in self._empty_folders() if makes_folders and not failed else ():
                paths.storage(folder).makedirs(folder, exist_ok=True)
        except Exception as error:
            return f"can't make a folder: {error}"
        return next(iter(failed.values()), "")

    def _empty_folders(self) -> list[str]:
        catalog = self._catalog
        with self._shared.changed:
            coming = [*catalog.drafts, *(r.path for r in catalog.live() if not r.is_written)]
            empty = catalog.folders - {f for path in coming for f in paths.lineage(path)}
            return [folder for folder in empty if not catalog.is_deleted(folder)]

    def _mend(self, record: CatalogRecord, staging: StagingFolder, error: Exception) -> None:
        shared = self._shared
        if not staging.exists():
            # Either the user has removed it, or this node was given up and the job has ended since.
            is_latest = shared.context.is_latest_round(round_of(shared.term))
            is_sure = is_latest and not shared.silent and self.failures >= TRIES - 1
            if not self._claims.adopt(staging.root) and is_sure:
                self._claims.create(staging.root)
        elif getattr(error, "errno", None) in _NO_GOOD_COPY:
            shared.context.say(f"drops {record.path}, because no good copy of it is left")
            with shared.changed:
                self.lost.append(record.path)
                self._catalog.remove_lost([record])

    # ---- Saves

    def _write(self, record: CatalogRecord, files: dict[str, Blob], staging: StagingFolder) -> None:
        shared, moves = self._shared, {path: blob.id for path, blob in files.items()}
        self._claims.note_owner(staging)
        missing = set(moves.values()) - staging.names()
        with ThreadPoolExecutor(_FILES_AT_ONCE_PER_NODE * len(shared.peers)) as pool:
            list(pool.map(lambda blob: self._stage(blob, staging), sorted(missing)))
        # Programs take the latest file for the newest, and some of those may still be in memory.
        for blob in moves.values() if paths.is_local(staging.path) else ():
            with suppress(OSError):
                os.utime(staging.at(blob), (record.saved_at, record.saved_at))
        folder = record.path if record.kind == CHECKPOINT else ""
        self._note_done(record, staging, folder=folder, moves=moves)
        staging.move_in(folder, moves)
        stamps = {path: paths.stamp(path) for path in moves}
        with shared.changed:
            self._catalog.note_written(record, stamps)
            self.stamps.update((moves[path], stamp) for path, stamp in stamps.items())
            if is_progress(record.kind, record.path):
                self.stored = record
            if folder:
                self._newest = record
                self._held.clear()
            shared.in_use.remove(record)
            shared.on_change()

    def _stage(self, blob: str, staging: StagingFolder) -> None:
        shared = self._shared
        problems: dict[str, OSError] = {}
        # A copy may arrive while the first holder is being tried.
        while untried := [a for a in shared.holders.get(blob, ()) if a not in problems]:
            holder = min(untried, key=shared.silent.__contains__)
            try:
                shared.call(holder, "stage", blob=blob, path=staging.at(blob))
                return
            except OSError as error:
                problems[holder] = error
        if paths.stamp(staging.at(blob)):  # It was written through, and a cached listing lacked it.
            return
        passing = (error for error in problems.values() if error.errno not in _NO_GOOD_COPY)
        raise next(passing, OSError(errno.ENODATA, "its copies are damaged or gone"))

    def _note_done(self, record: CatalogRecord, staging: StagingFolder, **moving: object) -> None:
        """A successor's replica may be out of date, and must not make it write this again."""
        last = max(record.id, staging.journal()["last"])
        with self._shared.changed:
            self._catalog.remove_undone_by(record)
            others = (r for r in self._catalog.records if r is not record and r.id <= last)
            owed = [r.id for r in others if not r.is_written]
        staging.note(last=last, owed=owed, **moving)

    # ---- Deletions

    def _delete(self, deletion: CatalogRecord, staging: StagingFolder) -> None:
        shared, catalog, path = self._shared, self._catalog, deletion.path
        if not self._is_final and self._would_leave_none(deletion):
            with shared.changed:
                self._held.add(deletion)
            return
        with shared.changed:
            later = [record for record in catalog.records if record.id > deletion.id]
            spared = {p for r in later if r.is_written for p in r.files if paths.is_within(p, path)}
        inner = (s for root, s in self._claims.stagings.items() if paths.is_within(root, path))
        for each in inner:
            if each is staging or self._is_needed(each):
                spared.add(each.path)
            else:
                self._claims.release(each.root)
        staging.delete(path, spared)
        self._note_done(deletion, staging)
        with shared.changed:
            catalog.remove(lambda record: record is deletion)
            shared.on_change()

    def _is_needed(self, staging: StagingFolder) -> bool:
        with self._shared.changed:
            roots = {record.root for record in self._catalog.records if not record.is_written}
            return staging.root in roots | {draft.root for draft in self._catalog.drafts.values()}

    def _would_leave_none(self, deletion: CatalogRecord) -> bool:
        """Whether it takes the newest whole checkpoint from storage, or may do so."""
        scope = paths.parent(deletion.path) if paths.is_part(deletion.path) else deletion.path
        if self._newest:
            return self._newest.id < deletion.id and paths.is_within(self._newest.path, scope)
        return any(paths.name(file) == paths.MARKER for file in files_within(scope))
