"""How a new primary settles one list of checkpoints, from replicas, memories and storage."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...checkpoint import _paths as paths
from ...checkpoint._wire import Unreachable
from .catalog import CHECKPOINT, DELETION, Catalog, CatalogRecord
from .claims import Claims
from .primary import Primary
from .primary_state import AgentContext, MemoryPeer, PrimaryState
from .staging import StagingFolder, files_within


def become_primary(
    key: str, term: str, own: MemoryPeer, peers: list[MemoryPeer], context: AgentContext
) -> Primary:
    """Raises if a later term has begun, or if storage can't tell what it has."""
    shared = PrimaryState(key, term, own, peers, context, Catalog(term, [], time.time))
    with ThreadPoolExecutor(min(64, len(peers))) as pool:
        answers = list(pool.map(lambda peer: _promise_of(shared, peer), peers))
    latest = max(filter(None, answers), key=lambda answer: (answer["term"], answer["revision"]))
    replica = shared.call(latest["address"], "replica")
    records = list(map(CatalogRecord.from_json, replica["records"]))
    catalog = shared.catalog = Catalog(term, records, time.time)
    for answer in filter(None, answers):
        for blob in answer["blobs"]:
            shared.holders.setdefault(blob, []).append(answer["address"])

    claims, staged = Claims(shared), set()
    for root in {*replica["roots"], *(record.root for record in records)}:
        if staging := claims.adopt(root):
            _catch_up_with(staging, catalog)
            staging.keep_only(set(catalog.blobs()))
            staged |= staging.names()
    # Only a primary that has finished removes its staging folders.
    catalog.remove(lambda record: not record.is_written and record.root not in claims.stagings)

    at_hand = staged | shared.holders.keys()
    while lost := [r for r in catalog.live() if not (r.is_written or at_hand.issuperset(r.blobs))]:
        for record in lost:
            context.say(f"drops {record.path}, of which a part was only on a lost node")
        catalog.remove_lost(lost)
    _keep_the_last_checkpoint(catalog)
    return Primary(shared, claims)


def _promise_of(shared: PrimaryState, peer: MemoryPeer) -> Any:
    """From now on the node obeys no earlier primary."""
    try:
        return shared.call(peer.address, "promise") | {"address": peer.address}
    except Unreachable:
        if peer == shared.own:
            raise
        return None


def _catch_up_with(staging: StagingFolder, catalog: Catalog) -> None:
    """The last primary may have changed storage, and died before it told the others."""
    journal, is_unfinished = staging.journal(), staging.has_moves_left()
    is_behind = all(record.id < journal["last"] for record in catalog.records)
    done = [
        record
        for record in catalog.records
        if record.root == staging.root
        and not record.is_written
        and record.id <= journal["last"]
        and record.id not in journal["owed"]
        and not (is_unfinished and set(record.blobs) & set(journal["moves"].values()))
    ]
    for record in done:
        if record.kind != DELETION:
            catalog.note_written(record, _stamps_of(record))
        catalog.remove_undone_by(record)
    # A deletion might hit what was written later, of which this replica knows nothing.
    catalog.remove(
        lambda r: r.kind == DELETION and r.root == staging.root and (is_behind or r in done)
    )


def _stamps_of(record: CatalogRecord) -> dict[str, str]:
    """Of the files that have the time of this very save. Readers get the others from storage."""
    stamps = {}
    for path in filter(paths.is_local, record.files):
        with suppress(OSError):
            if abs(os.path.getmtime(path) - record.saved_at) < 1e-5:
                stamps[path] = paths.stamp(path)
    return stamps


def _keep_the_last_checkpoint(catalog: Catalog) -> None:
    """A script that deletes before it saves may have died in between."""

    def markers_in(path: str) -> list[str]:
        return [file for file in files_within(path) if paths.name(file) == paths.MARKER]

    def takes_the_last(record: CatalogRecord) -> bool:
        if record.kind != DELETION or not markers_in(record.path):
            return False
        folder = paths.parent(record.path)
        names = map(paths.name, paths.storage(folder).ls(folder, detail=False))
        beside = (paths.join(folder, name) for name in names)
        alike = (path for path in beside if paths.series(path) == paths.series(record.path))
        return all(catalog.is_deleted(marker) for path in alike for marker in markers_in(path))

    if not catalog.live(CHECKPOINT):
        catalog.remove(takes_the_last)
