"""`--retention`: deletes jobs that have been idle for a set time."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Container, Iterable

from meshkeeper_proto.errors import CoordinatorUnavailableError

from ..core.steps import pieces
from .term import Term

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60.0
_JOBS_AT_ONCE = 256


async def expire_jobs(term: Term, seconds: float, kept: Container[str]) -> None:
    while True:
        await asyncio.sleep(min(seconds / 4, _LONGEST_PAUSE))
        for names in pieces(list(term.core.records), _JOBS_AT_ONCE):
            try:
                await _expire(term, seconds, (name for name in names if name not in kept))
            except CoordinatorUnavailableError:
                break  # `Term` has logged why. The jobs are still there for the next round.


async def _expire(term: Term, seconds: float, names: Iterable[str]) -> None:
    now, expired = term.now(), []
    for record in filter(None, map(term.core.records.get, names)):
        is_old = record.activity and now - record.activity.at > seconds
        if is_old and not term.core.view(record.name, now).in_use:
            term.core.delete_job(record.name, now)
            expired.append(record.name)
    await (term.settled(set(expired)) if expired else asyncio.sleep(0))
    for name in expired:
        log.info("deleted %s, which was idle for longer than --retention", name)
