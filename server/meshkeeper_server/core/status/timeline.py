"""A job's timeline: its latest events, in words, stored so that they outlive job and leader."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR, MAX_TIMELINE_ENTRIES
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.model.text import printable

from ..durable import Entry, JobRecord
from ..events import Event, EventKind
from ..state import Job
from ..wording import lines

_LONGEST_TEXT = 2000
_MOST_RANK_BLOCKS = 256
_MOST_RANKS_FOLDED = 16_384
"""The search for a pattern takes about a microsecond a rank, on the event loop."""
_DURATION = re.compile(r"\d+ s\b")
_KINDS = {
    EventKind.FORMED: "started",
    EventKind.REFUSED: "error",
    EventKind.BUILD_FAILED: "error",
    EventKind.BLOCKED_BY_LOSS: "stalled",
}


def entries(record: JobRecord) -> list[Entry]:
    """Oldest first. A loss is entered after its grace, but dated when the worker fell silent."""
    return sorted(record.timeline.values(), key=lambda entry: (entry.at, entry.number))


def has_failed(record: JobRecord) -> bool:
    """Whether the last run that is over ended with an exception or a lost worker."""
    newest = record.newest_entry.number if record.newest_entry else -1
    for number in range(newest, newest - len(record.timeline), -1):
        entry = record.timeline.get(number % MAX_TIMELINE_ENTRIES)
        if entry and entry.kind in (EventKind.ENDED.value, EventKind.FINISHED.value):
            return entry.kind == EventKind.ENDED.value
    return False


def enter(job: Job, events: Iterable[Event]) -> None:
    record = job.record
    for event in events:
        record.apply(_entry(event, record.newest_entry))
    # Anyone can try to join under any name, so only a job that is stored anyway stores these.
    if record.activity:
        job.effects.writes += (e for e in record.timeline.values() if e.serial > job.stored_serial)
        job.stored_serial = record.newest_entry.serial if record.newest_entry else 0


def _entry(event: Event, newest: Entry | None) -> Entry:
    entry = Entry(
        number=newest.number + 1 if newest else 0,
        serial=newest.serial + 1 if newest else 1,
        at=event.at,
        kind=_KINDS.get(event.kind, event.kind.value),
        ranks=_compact(event.ranks),
        text=printable(lines.decision(event), _LONGEST_TEXT),
        stack=_stack(event),
        count=1,
        last_at=event.at,
    )
    if newest and _gist(newest) == _gist(entry):
        return replace(newest, serial=entry.serial, count=newest.count + 1, last_at=event.at)
    return entry


def _stack(event: Event) -> tuple[str, ...]:
    if event.diagnosis and event.diagnosis.culprits and event.kind is not EventKind.RESUMED:
        return event.diagnosis.culprits[0].stack
    return event.crash.stack if event.crash else ()


def _gist(entry: Entry) -> object:
    return entry.kind, entry.ranks, _DURATION.sub("", entry.text)


def _compact(ranks: tuple[int, ...]) -> Ranks | None:
    """Of ascending ranks. A long list that has no plain pattern is cut."""
    if not ranks:
        return None
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    if len(spaced) == len(ranks) and (spaced.step == 1 or tuple(spaced) == ranks):
        return Ranks.of(spaced)
    if len(ranks) <= _MOST_RANKS_FOLDED:
        whole = Ranks.of(ranks)
        if len(whole.blocks) <= _MOST_RANK_BLOCKS:
            return whole
    return Ranks.of(ranks[:MAX_RANKS_PER_ERROR])
