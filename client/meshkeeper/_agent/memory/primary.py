"""The node that keeps a job's catalog for one term, and answers for it."""

from __future__ import annotations

import errno
import time
from contextlib import suppress
from typing import Any

from meshkeeper_proto.model.text import printable
from meshkeeper_proto.v1 import nodes_pb2 as pb

from ...checkpoint import _paths as paths
from .catalog import DELETION, Blob, CatalogRecord, Draft, is_progress
from .claims import Claims
from .copying import Copier, Replicator
from .primary_state import PrimaryState, in_background, round_of
from .publisher import TRIES, Publisher

_LAST_WORD_SECONDS = 2.0


class Primary:
    FOR_WORKERS = (
        *("look_up", "stamp_of", "note_load", "flush"),
        *("begin", "complete", "rename", "make_folder", "delete"),
    )
    FOR_NODES = ("open", "add", "depart", "storage_problem")

    def __init__(self, shared: PrimaryState, claims: Claims) -> None:
        self.shared, self._claims, self._catalog = shared, claims, shared.catalog
        self._copier = Copier(shared)
        self._revision, self._replicated = 0, object()
        self._written_through: dict[str, str] = {}
        """By blob: its root."""
        self._restored = pb.CheckpointStatus()
        self._give_up_at: dict[str, int] = {}
        """By leaving node: the count of failed passes at which it stops waiting."""
        with shared.changed:
            self._replicators = [
                Replicator(
                    shared, address, self._copier.drops[address], lambda: list(claims.stagings)
                )
                for address, _ in shared.peers
            ]
            self._publisher = Publisher(shared, claims)
            shared.on_change = self._on_change
            self._copier.ensure(list(shared.holders))
            self._on_change()

    def _on_change(self) -> None:
        shared, catalog = self.shared, self._catalog
        catalog.tidy(shared.in_use, self._copier.is_idle_for)
        self._copier.drop_unlisted()
        for blob in self._written_through.keys() - shared.holders.keys():
            staging = self._claims.stagings.get(self._written_through.pop(blob))
            if staging and not shared.is_closed:
                in_background("discard", staging.discard, blob)
        state = [(r.id, r.is_written) for r in catalog.records], list(self._claims.stagings)
        if state != self._replicated:
            self._revision, self._replicated = self._revision + 1, state
        for replicator in self._replicators:
            replicator.tell(self._revision)
        shared.changed.notify_all()

    # ---- Reading

    def look_up(self, path: str, asker: str) -> dict[str, Any]:
        catalog = self._catalog
        self._claims.survey(paths.parent(path) if paths.is_part(path) else path)
        with self.shared.changed:
            found, children = catalog.find(path), catalog.children(path)
            return {
                "file": found and self._describe(path, *found, asker),
                "is_deleted": catalog.is_deleted(path),
                "is_folder": bool(children) or path in catalog.folders,
                "children": children,
                "gone": catalog.deleted_children(path),
            }

    def _describe(self, path: str, blob: Blob, within: CatalogRecord | Draft, asker: str) -> Any:
        shared, staging = self.shared, self._claims.stagings.get(within.root)
        record = within if isinstance(within, CatalogRecord) else None
        holders = shared.holders.get(blob.id, ())
        return {
            "blob": blob.id,
            "size": blob.size,
            "saved_at": record.saved_at if record else time.time(),
            "is_draft": not record,
            "key": shared.key,
            "holders": sorted(holders, key=lambda a: (a != asker, a in shared.silent)),
            "staged_at": staging.at(blob.id) if staging else paths.join(path, "gone"),
            "stamp": record.stamps.get(path, "-") if record and record.stamps is not None else None,
        }

    def stamp_of(self, blob: str, asker: str) -> str | None:
        return self._publisher.stamps.get(blob)

    def note_load(self, path: str, source: str, saved_at: float, asker: str) -> None:
        with self.shared.changed:
            if not self._restored.restored_in:
                if record := self._catalog.visible.get(path):
                    path = record.path
                path = paths.parent(path) if paths.is_part(path) else path
                self._restored = pb.CheckpointStatus(
                    restored=_saved(path, saved_at),
                    restored_in=round_of(self.shared.term),
                    restored_from=source,
                )

    # ---- Saving and deleting

    def open(self, path: str, asker: str) -> dict[str, str]:
        with self.shared.changed:
            folder = self._catalog.draft_for(path)
        root = self._claims.claim(folder or path)
        with self.shared.changed:
            if folder and self._catalog.draft_for(path) == folder:
                root = self._catalog.drafts.setdefault(folder, Draft(root)).root
        return {"staging": self._claims.stagings[root].path, "host": self.shared.own.host}

    def add(self, path: str, blob: str, size: int, staging: str, is_held: bool, asker: str) -> None:
        shared, root = self.shared, paths.parent(staging)
        with shared.changed:
            self._refuse_if_closed()
            if root not in self._claims.stagings:
                raise FileNotFoundError(errno.ENOENT, "its folder was deleted meanwhile", path)
            self._catalog.add(path, Blob(blob, size), root)
            shared.holders[blob] = [asker] if is_held else []
            if not is_held:
                self._written_through[blob] = root
            self._copier.ensure([blob])
            self._on_change()

    def begin(self, path: str, asker: str) -> None:
        root = self._claims.claim(path)
        with self.shared.changed:
            self._catalog.drafts.setdefault(path, Draft(root)).is_explicit = True

    def complete(self, path: str, asker: str) -> None:
        with self.shared.changed:
            self._refuse_if_closed()
            self._catalog.complete(path)
            self._on_change()

    def rename(self, path: str, target: str, asker: str) -> bool:
        with self.shared.changed:
            self._refuse_if_closed()
            is_done = self._catalog.rename(path, target)
            self._on_change()
            return is_done

    def make_folder(self, path: str, asker: str) -> None:
        with self.shared.changed:
            self._catalog.make_folder(path)

    def delete(self, path: str, asker: str) -> None:
        with self.shared.changed:
            if self._catalog.delete_from_draft(path):
                self._on_change()
                return
        root = self._claims.claim(path)
        with self.shared.changed:
            self._refuse_if_closed()
            self._catalog.delete(path, root)
            self._on_change()

    def flush(self, asker: str) -> None:
        self._publisher.catch_up()

    def storage_problem(self, asker: str) -> str:
        return self._publisher.problem if self._publisher.failures >= TRIES else ""

    def _refuse_if_closed(self) -> None:
        if self.shared.is_closed:
            raise OSError(errno.ESHUTDOWN, "the node that lists the job's checkpoints is leaving")

    # ---- Leaving

    def depart(self, has_succeeded: bool, asker: str) -> dict[str, Any]:
        """A node that is about to leave asks this again and again."""
        shared, copier, publisher = self.shared, self._copier, self._publisher
        with shared.changed:
            if has_succeeded and self._catalog.drafts:
                self._release_drafts()
            saves = [r for r in self._catalog.records if not r.is_written]
            held = [b for r in saves for b in r.blobs if asker in shared.holders.get(b, ())]
            for replicator in () if shared.leaving else self._replicators:
                replicator.nudge()
            shared.leaving.add(asker)
            copier.ensure(held)
            shared.changed.notify_all()
            due = {*publisher.due(), *shared.in_use}
            limit = self._give_up_at.setdefault(asker, publisher.failures + TRIES)
            stayers = {peer.address for peer in shared.peers} - shared.leaving - shared.silent
            return {
                "is_handed_over": bool(stayers)
                and all(map(copier.staying_holders, held))
                and all(replicator.is_done for replicator in self._replicators),
                "unwritten": sorted({record.path for record in due}),
                "bytes": sum(blob.size for record in due for blob in record.files.values()),
                "problem": publisher.problem if due and publisher.failures >= limit else "",
                "lost": publisher.lost,
            }

    def wind_up(self, has_succeeded: bool) -> None:
        """The last deeds, once storage is current. Raises if one of them fails."""
        shared = self.shared
        self._publisher.catch_up(is_final=has_succeeded)
        with shared.changed:
            # Workers of other nodes may have gone on saving. Then a successor needs the folders.
            needed = {
                r.root for r in self._catalog.live() if r.kind != DELETION and not r.is_written
            }
            roots = self._claims.stagings.keys() - needed
        for root in roots:
            with suppress(OSError):
                self._claims.release(root)
        with shared.changed:
            self._on_change()
            shared.changed.wait_for(
                lambda: all(replicator.is_done for replicator in self._replicators),
                _LAST_WORD_SECONDS,
            )
            shared.close()

    def _release_drafts(self) -> None:
        """Files that waited for a `.metadata` that never came, and are no part of torch's."""
        catalog = self._catalog
        for folder, draft in list(catalog.drafts.items()):
            if draft.is_explicit or any(map(paths.is_part, draft.files)):
                self.shared.context.say(f"drops {folder}, whose save was not finished")
                del catalog.drafts[folder]
                catalog.folders.discard(folder)
            else:
                catalog.release(folder)
        self._on_change()

    def status(self) -> pb.CheckpointStatus:
        def saved(record: CatalogRecord | None) -> pb.SavedCheckpoint | None:
            return _saved(record.path, record.saved_at) if record else None

        publisher = self._publisher
        with self.shared.changed:
            live = (r for r in reversed(self._catalog.live()) if is_progress(r.kind, r.path))
            safe = filter(self._copier.is_safe, live)
            status = pb.CheckpointStatus(
                in_memory=saved(next(safe, None)),
                stored=saved(publisher.stored),
                behind_since=publisher.behind_since,
                problem=printable(publisher.problem),
            )
            status.MergeFrom(self._restored)
            return status


def _saved(path: str, saved_at: float) -> pb.SavedCheckpoint:
    return pb.SavedCheckpoint(path=printable(path), saved_at=min(max(0, saved_at), time.time()))
