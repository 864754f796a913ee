"""A job's timeline: its latest events, in words, stored so that they outlive job and leader."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR, MAX_TIMELINE_ENTRIES
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.model.text import printable

from ..durable import Entry, JobRecord
from ..events import Event, EventKind
from ..facts.diagnosis import Ending, Location
from ..state import Job
from ..wording import diagnosis_messages, lines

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
_BEGINNINGS = ("started", "recovered", "resized", "adopted")
_ENDINGS = ("finished", "ended")
_VERDICTS = ("stalled", "mismatch", "quiet", "resumed")


def entries(record: JobRecord) -> list[Entry]:
    """Oldest first. A loss is entered after its grace, but dated when the worker fell silent."""
    return sorted(record.timeline.values(), key=lambda entry: (entry.at, entry.number))


def last_ending(record: JobRecord) -> Entry | None:
    """The entry that says how the last run that is over ended."""
    return next((entry for entry in _newest_first(record) if entry.kind in _ENDINGS), None)


def open_trouble(record: JobRecord) -> Entry | None:
    """The running generation's first exception, or else the verdict that it didn't resume from."""
    this_run = list(takewhile(lambda entry: entry.kind not in _BEGINNINGS, _newest_first(record)))
    failures = [entry for entry in this_run if entry.kind == EventKind.FAILED.value]
    verdict = next((entry for entry in this_run if entry.kind in _VERDICTS), None)
    if verdict and verdict.kind == EventKind.RESUMED.value:
        verdict = None
    return min(failures, key=lambda entry: entry.at, default=verdict)


def open_slowness(record: JobRecord) -> Entry | None:
    """The verdict `slow`, if nothing has ended it since."""
    turning_points = (EventKind.SLOW.value, *_BEGINNINGS, *_VERDICTS)
    last = next((entry for entry in _newest_first(record) if entry.kind in turning_points), None)
    return last if last and last.kind == EventKind.SLOW.value else None


def _newest_first(record: JobRecord) -> Iterator[Entry]:
    newest = record.newest_entry.number if record.newest_entry else -1
    numbers = range(newest, newest - len(record.timeline), -1)
    return filter(None, (record.timeline.get(n % MAX_TIMELINE_ENTRIES) for n in numbers))


def enter(job: Job, events: Iterable[Event]) -> None:
    record = job.record
    for event in events:
        record.apply(_entry(job.name, event, record.newest_entry))
    # Anyone can try to join under any name, so only a job that is stored anyway stores these.
    if record.activity:
        job.effects.writes += (e for e in record.timeline.values() if e.serial > job.stored_serial)
        job.stored_serial = record.newest_entry.serial if record.newest_entry else 0


def _entry(job: str, event: Event, newest: Entry | None) -> Entry:
    text, location = lines.decision(event)[: _LONGEST_TEXT + 1], _location(event)
    found = event.post_mortem and diagnosis_messages.of_ended(job, event.post_mortem, event.at)
    entry = Entry(
        number=newest.number + 1 if newest else 0,
        serial=newest.serial + 1 if newest else 1,
        at=event.at,
        kind=_KINDS.get(event.kind, event.kind.value),
        ranks=_compact(event.ranks),
        text="\n".join(printable(line, _LONGEST_TEXT) for line in text.split("\n")),
        stack=location.stack,
        count=1,
        last_at=event.at,
        user_frame=location.user_frame,
        post_mortem=found.SerializeToString() if found else b"",
        host=event.host,
        site=event.site,
        duration=event.duration,
        source=event.source,
    )
    if newest and _gist(newest) == _gist(entry):
        return replace(newest, serial=entry.serial, count=newest.count + 1, last_at=event.at)
    return entry


def _location(event: Event) -> Location:
    if event.crash:
        return Location(event.crash.stack, event.crash.user_frame)
    diagnosis = event.diagnosis if event.kind is not EventKind.RESUMED else None
    if event.post_mortem and event.post_mortem.ending is Ending.HANG:
        diagnosis = event.post_mortem.diagnosis
    if diagnosis and diagnosis.culprits:
        return diagnosis.culprits[0].location
    return diagnosis.stacks[0][1] if diagnosis and diagnosis.stacks else Location()


def _gist(entry: Entry) -> object:
    return entry.kind, entry.ranks, _DURATION.sub("", entry.text)


def _compact(ranks: tuple[int, ...]) -> Ranks | None:
    """Fold ascending ranks. A long list that has no plain pattern is cut."""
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
