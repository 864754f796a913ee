"""The thread that samples, and tells the coordinator what it finds.

A healthy worker sends only its pace. It sends its positions when an operation stands still, and
when it is asked. Nothing here waits for the coordinator, and the training thread waits for nothing
here but its turn at the GIL.
"""

from __future__ import annotations

import logging
import queue
import random
import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol

from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol.messages import Blame, Claim, Probe, Progress, ToSampler

from ..._torch.patches import transfer_log
from . import neighbours, stacks
from .sampler import LONGEST_PATIENCE, Sampler, Standstill, Waits

log = logging.getLogger("meshkeeper")

_SAMPLE_SECONDS = 0.05
_LONGEST_SAMPLE_SECONDS = 1.0
# With very many groups or ranks a sample takes longer, and so they are taken less often.
_SHARE_OF_A_CORE = 0.004
# A sleeper wakes this late even when the GIL is free.
_USUAL_LATENESS = 0.02
_PACE_SECONDS = 2.0
_PACES_PER_SECOND = 4000
"""Of all the ranks of a job together."""
_PATIENCE = 1.0
_REPEAT_SECONDS = 30.0
_SECONDS_PER_RANK = 0.001
_STOP_SECONDS = 2.0


class Conversation(NamedTuple):
    """One connection in one generation. The coordinator knows nothing that was said in another."""

    generation: str
    stream: int


class Line(Protocol):
    """What the reporter needs of the connection."""

    @property
    def claim(self) -> Claim:
        """In an elastic job, its rank and its world's size change."""

    def conversation(self) -> Conversation | None: ...

    def offer(self, progress: Progress) -> None: ...


def next_pace(now: float, world_size: int) -> float:
    """When a worker next sends its pace.

    A sidecar can bundle only the paces that come together. The monotonic clock is the same for a
    node's workers and differs between nodes, so they all go by its multiples.
    """
    period = max(_PACE_SECONDS, world_size / _PACES_PER_SECOND)
    return (round(now / period) + 1) * period


class Reporter:
    def __init__(self, line: Line, training_thread: int) -> None:
        transfer_log.install()
        self._line, self._training_thread = line, training_thread
        self._sampler = Sampler(training_thread, _PATIENCE)
        self._random = random.Random()  # The global one is the script's.
        self._inbox: queue.SimpleQueue[ToSampler | None] = queue.SimpleQueue()
        self._stopped = False
        self._sample_cost = 0.0
        self._next_pace = next_pace(time.monotonic(), line.claim.world_size)
        self._told: tuple[Conversation, Standstill | None] | None = None
        self._told_waits: Waits | None = None
        self._next_repeat = 0.0
        self._thread = threading.Thread(target=self._run, name="meshkeeper-watch", daemon=True)
        self._thread.start()

    @property
    def standstill(self) -> Standstill | None:
        """Set while one of this process's operations stands still. It needs no coordinator."""
        return self._sampler.standstill

    def deliver(self, message: ToSampler) -> None:
        self._inbox.put(message)

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self._stopped = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # A finalizer may run on any thread.
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        has_failed = False
        with neighbours.answering(self._line.claim.job, self._training_thread):
            while not self._stopped:
                try:
                    self._take_turn()
                except Exception:
                    if not has_failed:
                        log.exception(
                            "rank %d: watching failed; training goes on", self._line.claim.rank
                        )
                    has_failed = True

    def _take_turn(self) -> None:
        interval = max(_SAMPLE_SECONDS, self._sample_cost / _SHARE_OF_A_CORE)
        # At a fixed rate, the samples could all fall into one phase of a step.
        interval = min(interval, _LONGEST_SAMPLE_SECONDS) * self._random.uniform(0.5, 1.5)
        message, began = None, time.monotonic()
        with suppress(queue.Empty):
            message = self._inbox.get(timeout=interval)
        if self._stopped:
            return
        elapsed, cost = time.monotonic() - began, time.thread_time()
        slept = min(elapsed, interval + _USUAL_LATENESS)
        # In a large job, a second's wait in each step would bring a flood of reports.
        patience = _PATIENCE + self._line.claim.world_size / _PACES_PER_SECOND
        self._sampler.patience = min(patience, LONGEST_PATIENCE)
        self._sampler.sample(slept, elapsed - slept)
        # A sample that read the recorder's entries says nothing of the usual cost.
        cost = min(time.thread_time() - cost, 2 * _SHARE_OF_A_CORE * interval)
        self._sample_cost += (cost - self._sample_cost) / 10
        conversation = self._line.conversation()
        if conversation:
            if message and message.generation == conversation.generation:
                self._answer(conversation, message)
            self._tell_standstill(conversation)
        if time.monotonic() >= self._next_pace:
            self._next_pace = next_pace(time.monotonic(), self._line.claim.world_size)
            pace = self._sampler.pace()
            if conversation:
                self._line.offer(Progress(conversation.generation, pace=pace))

    def _answer(self, conversation: Conversation, message: ToSampler) -> None:
        match message:
            case Blame(_, text):
                lines = (printable(line, 1000) for line in text.splitlines())
                log.warning("rank %d: %s", self._line.claim.rank, "\n".join(lines))
            case Probe(generation, probe, _, pid) if pid:
                stack = neighbours.stack_of(self._line.claim.job, pid)
                self._line.offer(Progress(generation, probe, stack=stack, pid=pid))
            case Probe(_, probe, with_stack):
                stack = stacks.stack_of(self._training_thread) if with_stack else ()
                self._send_positions(conversation, probe, stack)

    def _tell_standstill(self, conversation: Conversation) -> None:
        standstill = self._sampler.standstill
        if self._told_waits is not None and not self._sampler.still_in(self._told_waits):
            self._told_waits = None
            self._line.offer(Progress(conversation.generation))
            self._told = None
        is_news = self._told != (conversation, standstill)
        if standstill and (is_news or time.monotonic() >= self._next_repeat):
            self._send_positions(conversation)

    def _send_positions(
        self, conversation: Conversation, probe: int = 0, stack: tuple[str, ...] = ()
    ) -> None:
        sampler = self._sampler
        positions, still = sampler.positions(), sampler.still_seconds
        self._line.offer(Progress(conversation.generation, probe, positions, None, stack, still))
        self._told = conversation, sampler.standstill
        # The coordinator takes these waits to last until it hears otherwise.
        self._told_waits = sampler.waits() if positions and positions[0].pending else None
        repeat = _REPEAT_SECONDS + _SECONDS_PER_RANK * self._line.claim.world_size
        self._next_repeat = time.monotonic() + repeat
