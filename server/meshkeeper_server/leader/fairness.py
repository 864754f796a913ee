"""Shares the event loop between jobs.

gRPC hands over all jobs' messages in the order that they came. If each were handled on arrival, a
small job's request would wait behind every message of a huge job's burst, for many seconds. So
arrival only queues the work, by job, and the jobs take turns in slices of a few milliseconds.

That is not enough. In a burst, gRPC hands over only one message for each pass of the event loop, so
with a slice in every pass, the last of 16,000 would arrive after more than a minute. Arrivals
therefore go first: after a slice the queue rests, for as long as the loop finds other work.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

_SLICE_SECONDS = 0.01
_REST_SECONDS = 0.001
_BUSY_SECONDS = 0.0003
"""A loop that has used so much CPU time in one rest has had other work."""
_LONGEST_REST_SECONDS = 0.05


async def with_pauses(steps: Generator[int, None, Value], budget: int, pause: float) -> Value:
    """Run the search for a hang, and sleep for `pause` whenever its steps have cost `budget`."""
    spent = 0
    try:
        while True:
            spent += next(steps)
            if spent >= budget:
                spent = 0
                await asyncio.sleep(pause)
    except StopIteration as end:
        value: Value = end.value
        return value


class _Work(NamedTuple):
    steps: Iterator[Any]
    outcome: asyncio.Future[Any]
    since: float


class FairQueue(Generic[Value]):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._queues: dict[str, deque[_Work]] = {}
        """Each job's waiting work. The jobs are in the order of their turns."""
        self._slice_ends: float | None = None

    async def run(self, job: Callable[[], str], steps: Iterator[Value | None]) -> Value | None:
        """Take steps until one gives a value, or to their end. `job` is asked only if they wait."""
        if not self._queues and self._has_time():
            done, value = self._advance(steps)
            if done:
                return value
        outcome: asyncio.Future[Value | None] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(job(), deque()).append(_Work(steps, outcome, self._clock()))
        self._has_time()  # This starts the turns, if nothing was waiting.
        return await outcome

    def behind_by(self, seconds: float) -> set[str]:
        """The jobs that have work which has waited for longer than that."""
        limit = self._clock() - seconds
        return {job for job, queue in self._queues.items() if queue[0].since < limit}

    def _has_time(self) -> bool:
        if self._slice_ends is None:
            self._slice_ends = self._clock() + _SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._rest, self._slice_ends)
        return self._clock() < self._slice_ends

    def _rest(self, since: float, cpu_before: float | None = None) -> None:
        cpu = time.thread_time()
        was_idle = cpu_before is not None and cpu - cpu_before < _BUSY_SECONDS
        if was_idle or not self._queues or self._clock() > since + _LONGEST_REST_SECONDS:
            self._next_slice()
        else:
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._rest, since, cpu)

    def _next_slice(self) -> None:
        self._slice_ends = None
        while self._queues and self._has_time():
            job = next(iter(self._queues))
            queue = self._queues.pop(job)
            if self._serve(queue[0]):
                queue.popleft()
            if queue:
                self._queues[job] = queue

    def _serve(self, work: _Work) -> bool:
        """Returns whether the work is over."""
        if not work.outcome.done():
            try:
                done, value = self._advance(work.steps)
            except Exception as error:
                work.outcome.set_exception(error)
            else:
                if done:
                    work.outcome.set_result(value)
        return work.outcome.done()

    def _advance(self, steps: Iterator[Value | None]) -> tuple[bool, Value | None]:
        for value in steps:
            if value is not None:
                return True, value
            if not self._has_time():
                return False, None
        return True, None
