"""`--retention`: deletes jobs that have been idle for a set time."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Container
from contextlib import suppress

from meshkeeper_proto.errors import CoordinatorUnavailableError

from .term import Term

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60.0


async def expire_jobs(term: Term, seconds: float, kept: Container[str]) -> None:
    while True:
        await asyncio.sleep(min(seconds / 4, _LONGEST_PAUSE))
        # `Term` logs why a write has failed, and the jobs are still there for the next round.
        with suppress(CoordinatorUnavailableError):
            await _expire(term, seconds, kept)


async def _expire(term: Term, seconds: float, kept: Container[str]) -> None:
    now, expired = term.now(), set()
    for name, record in list(term.core.records.items()):
        is_old = record.activity and now - record.activity.at > seconds
        if is_old and name not in kept and not term.core.view(name, now).in_use:
            term.core.delete_job(name, now)
            expired.add(name)
    await term.settled(expired)
    for name in sorted(expired):
        log.info("deleted %s, which was idle for longer than --retention", name)
