"""A leader that reaches etcd, but that no client reaches, gives way to a standby that they do.

Having standbys probe the leader would not do: they may reach it while workers don't, and one that
is itself cut off would depose a healthy leader. So the evidence is the clients' own. The leader
steps down only when it serves nobody, which costs nobody anything, and only for a standby that
clients keep coming to. The new leader then has clients, and so it stays.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from ..store.base import Store

# This many checks in a row must find no client. A client may cause a standby's offer and then reach
# the leader after all, so the checks take longer than such an offer lasts.
QUIET_CHECKS = 8
CHECK_SECONDS = 1.0


@dataclass
class Calls:
    """Counts the clients' calls, workers' streams among them."""

    begun: int = 0
    ended: int = 0


async def give_way_when_cut_off(store: Store, calls: Calls) -> None:
    """Runs for the length of a term, and offers to step down whenever no client is calling."""
    quiet = 0
    while True:
        ended = calls.ended
        await asyncio.sleep(CHECK_SECONDS)
        quiet = quiet + 1 if calls.begun == ended else 0
        if quiet >= QUIET_CHECKS:
            await store.give_way()
