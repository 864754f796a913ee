"""The rule that no answer leaves before its writes are durable. There is no I/O here.

The core changes its memory at once, and returns writes and answers together. If an answer left
first and the leader then died, a worker would hold a tag or a generation that the next leader has
never heard of. So an answer waits for its job's writes, and for all of that job's earlier ones,
which also keeps a job's answers in order. Other jobs' answers don't wait.

One commit is under way at a time, and whatever comes meanwhile gathers for the next.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from meshkeeper_proto.errors import MeshkeeperError

from ..core.durable import Write
from ..core.state import Send, Stream

Waiter = Callable[[MeshkeeperError | None], None]
"""A waiter is called once: with None when the writes are durable, or with why they failed."""


@dataclass(slots=True)
class _Commit:
    writes: dict[str, list[Write]] = field(default_factory=dict)
    sends: dict[str, list[Send]] = field(default_factory=dict)
    waiters: list[Waiter] = field(default_factory=list)


class CommitGate:
    def __init__(self, deliver: Callable[[list[Send]], None]) -> None:
        self._deliver = deliver
        self._under_way = _Commit()
        self._next = _Commit()

    @property
    def has_writes(self) -> bool:
        """Whether there is something for `begin_commit`."""
        return bool(self._next.writes)

    @property
    def jobs(self) -> set[str]:
        """The jobs whose writes aren't all durable yet."""
        return {*self._under_way.writes, *self._next.writes}

    def submit(self, job: str, writes: Iterable[Write], sends: list[Send]) -> None:
        if listed := list(writes):
            self._next.writes.setdefault(job, []).extend(listed)
        for commit in (self._next, self._under_way):
            if job in commit.writes:
                commit.sends.setdefault(job, []).extend(sends)
                return
        self._deliver(sends)

    def when_durable(self, jobs: Container[str] | None, waiter: Waiter) -> None:
        """Wait for all writes so far of these jobs, or of every job."""
        for commit in (self._next, self._under_way):
            if any(jobs is None or job in jobs for job in commit.writes):
                commit.waiters.append(waiter)
                return
        waiter(None)

    def begin_commit(self) -> dict[str, list[Write]]:
        """Store these writes of each job in one batch, and then call `end_commit` or `fail`."""
        assert not self._under_way.writes
        self._under_way, self._next = self._next, _Commit()
        return self._under_way.writes

    def end_commit(self) -> None:
        durable, self._under_way = self._under_way, _Commit()
        for waiter in durable.waiters:
            waiter(None)
        for sends in durable.sends.values():
            self._deliver(sends)

    def fail(self, error: MeshkeeperError) -> set[Stream]:
        """Drop all that is held. Returns the streams whose answers will now never come."""
        commits = self._under_way, self._next
        self._under_way, self._next = _Commit(), _Commit()
        for commit in commits:
            for waiter in commit.waiters:
                waiter(error)
        return {send[0] for commit in commits for sends in commit.sends.values() for send in sends}
