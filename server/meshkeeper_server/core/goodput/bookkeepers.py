"""The bookkeepers of all jobs that have workers, and the heartbeat that vouches for their accounts.

A stored account says only since when a job has been training. If the leader dies, the next one must
know until when somebody saw that. So the leader stores the time now and then, once for all jobs.
"""

from __future__ import annotations

from ..durable import Heartbeat, PutAccount
from ..hosts import Hosts
from ..state import Job
from ..watching.watches import Watches
from .account import UNKNOWN, interrupted
from .bookkeeper import Bookkeeper

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.7, 60.0
_PRECISION = 0.001
"""The share of the youngest job's life that may pass between two heartbeats."""


class Bookkeepers:
    def __init__(self, watches: Watches, hosts: Hosts) -> None:
        self._watches, self._hosts = watches, hosts
        self._by_job: dict[str, Bookkeeper] = {}
        self._next_look = 0.0

    def of(self, job: Job) -> Bookkeeper:
        keeper = self._by_job.get(job.name)
        if keeper is None or keeper.job is not job:
            keeper = self._by_job[job.name] = Bookkeeper(job)
        return keeper

    def update(self, job: Job) -> None:
        if not job.deleted or job.in_use:
            generation = job.generation
            reports = self._watches.reports_of(job.name, generation) if generation else None
            self.of(job).update(reports)
        if not job.in_use:
            self._by_job.pop(job.name, None)

    def take_over(self, job: Job) -> None:
        """This is stored before the first heartbeat, which would vouch for the time in between."""
        account = job.record.account
        if account and account.occupation.cause != UNKNOWN:
            job.write(PutAccount(interrupted(account, self._hosts.record.heartbeat_at)))

    def on_tick(self, now: float) -> None:
        if now < self._next_look:
            return
        self._next_look = now + _SHORTEST_PAUSE
        beginnings = [
            account.stretches[0].start if account.stretches else account.booked_until
            for keeper in self._by_job.values()
            if keeper.job.record.is_running or keeper.job.has_live_launch
            if (account := keeper.job.record.account) and account.occupation.cause != UNKNOWN
        ]
        pause = min((now - max(beginnings, default=now)) * _PRECISION, _LONGEST_PAUSE)
        if beginnings and now - self._hosts.record.heartbeat_at >= pause:
            self._hosts.write(Heartbeat(now))
