"""Samples on the monitor thread, and tells the coordinator what it finds.

A healthy worker sends only its pace. It sends its positions when an operation stands still, and
when it is asked. Nothing here waits for the coordinator, and the training thread waits for nothing
here but its turn at the GIL.

Watching begins before the script has imported torch, so this module does without it. Until there is
a `Sampler`, the worker reports that it has issued no operation.
"""

from __future__ import annotations

import logging
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol.messages import Blame, Child, Claim, Pace, Probe, Progress, ToSampler

from ..monitor import MonitorTask
from . import other_processes, stacks
from .crashes import CrashReporter
from .fatal_signals import FatalSignals

if TYPE_CHECKING:
    from .sampler import Sampler, Standstill, Waits

log = logging.getLogger("meshkeeper")

_SAMPLE_SECONDS = 0.05
_LONGEST_SAMPLE_SECONDS = 1.0
# With very many groups or ranks a sample takes longer, and so they are taken less often.
_SHARE_OF_A_CORE = 0.004
# A sleeping thread wakes this late even when the GIL is free.
_USUAL_LATENESS = 0.02
_PACE_SECONDS = 2.0
_PAUSE_SECONDS = 2.0
_PACES_PER_SECOND = 4000
"""The most that all the ranks of a job send together."""
_LARGEST_WORLD_WITH_LAPS = 2048
_REPEAT_SECONDS = 30.0
_SECONDS_PER_RANK = 0.001
_STOP_SECONDS = 2.0
# The signal that fetches a child's stack interrupts its system call, so a loader that is only slow
# is left alone, and one that hangs is not asked in each round of probes.
_CHILD_AFTER_SECONDS = 0.5
_CHILD_AGAIN_SECONDS = 10.0


class Conversation(NamedTuple):
    """One connection in one generation. The coordinator knows nothing that was said in another."""

    generation: str
    """Empty while a worker that is only watched waits to join."""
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

    A sidecar sends paces that come together in one batch. The monotonic clock is the same for a
    node's workers and differs between nodes, so they all go by its multiples.
    """
    period = max(_PACE_SECONDS, world_size / _PACES_PER_SECOND)
    return (round(now / period) + 1) * period


class Reporter:
    def __init__(self, line: Line, crashes: CrashReporter, training_thread: int) -> None:
        self.sampler: Sampler | None = None
        self._line, self._crashes, self._training_thread = line, crashes, training_thread
        self._answering_for: int | None = None
        self._jitter = random.Random()  # The global one is the script's.
        self._inbox: deque[ToSampler] = deque()
        self._polling = threading.RLock()
        self._sample_cost = self._interval = 0.0
        self._asleep_since = self._still_since = self._paced_at = time.monotonic()
        self._next_pace = next_pace(self._paced_at, line.claim.world_size)
        self._told: tuple[Conversation, Standstill | None] | None = None
        self._told_waits: Waits | None = None
        self._told_meshes: tuple[Conversation, tuple[Mesh, ...]] | None = None
        self._told_of_exit: Conversation | None = None
        self._seen_moving_in: Conversation | None = None
        self._next_repeat = 0.0
        self._has_operated = self._is_exiting = False
        self._exit_is_known = threading.Event()
        self._child: tuple[float, Child | None] | None = None
        """The child that the training thread last waited for, and when that was looked up."""
        self._fatal_signals: tuple[str, FatalSignals] | None = None
        """With the generation that they are for."""
        self._task = MonitorTask(f"rank {line.claim.rank}: watching", self._poll)
        self._task.start()

    def deliver(self, message: ToSampler) -> None:
        if isinstance(message, Probe) and not message.id:  # The receipt for the news of an exit.
            self._exit_is_known.set()
        else:
            self._inbox.append(message)
            self._task.wake()

    def sample_with(self, sampler: Sampler | None, training_thread: int) -> None:
        """When this returns, the earlier sampler is no longer in use."""
        has_lock = self._polling.acquire(timeout=_STOP_SECONDS)
        if self.sampler:
            self._still_since = time.monotonic() - self.sampler.still_seconds
        self.sampler, self._training_thread = sampler, training_thread
        if has_lock:
            self._polling.release()

    def announce_exit(self, timeout: float) -> bool:
        """Stop sampling, and only answer probes. Returns whether the coordinator knows of it."""
        self._crashes.withdraw()
        self.sample_with(None, self._training_thread)
        self._is_exiting = True
        self._task.wake()
        return self._exit_is_known.wait(timeout)

    def stop(self) -> None:
        self._task.stop(_STOP_SECONDS)
        other_processes.stop_answering()
        self._watch_signals_in("")

    def report_fatal_signals(self) -> None:
        """Call it before reporting an exception, which a neighbour's end may have caused."""
        current = self._fatal_signals
        for crash in current[1].poll() if current else ():
            self._crashes.send(crash)

    def _watch_signals_in(self, generation: str) -> None:
        if self._fatal_signals and self._fatal_signals[0] != generation:
            self._fatal_signals[1].close()
            self._fatal_signals = None
        if generation and not self._fatal_signals and sys.platform == "linux":
            own = FatalSignals(generation, self._line.claim.rank, self._training_thread)
            self._fatal_signals = generation, own

    def _poll(self) -> float:
        with self._polling:
            if self._answering_for != self._training_thread:
                self._answering_for = self._training_thread
                other_processes.answer(self._line.claim.job, self._training_thread)
            if self.sampler:
                self._sample(self.sampler)
            self.report_fatal_signals()
            self._crashes.poll(self._training_thread)
            self._is_exiting |= self._has_ended_well()
            message = self._inbox.popleft() if self._inbox else None
            conversation = self._line.conversation()
            if conversation:
                self._watch_signals_in(conversation.generation)
                self._tell_standstill(conversation)
                self._hurry_pace(conversation)
            if time.monotonic() >= self._next_pace:
                self._send_pace(conversation)
            if conversation and message and message.generation == conversation.generation:
                self._answer(conversation, message)
            elif conversation and self._is_exiting and self._told_of_exit != conversation:
                # The coordinator can't probe a worker that has no seat.
                self._told_of_exit = conversation
                self._send_positions(conversation, with_stack=not conversation.generation)
        interval = max(_SAMPLE_SECONDS, self._sample_cost / _SHARE_OF_A_CORE)
        # At a fixed rate, the samples could all fall into one phase of a step.
        self._interval = min(interval, _LONGEST_SAMPLE_SECONDS) * self._jitter.uniform(0.5, 1.5)
        self._asleep_since = time.monotonic()
        return 0.0 if self._inbox else self._interval

    def _sample(self, sampler: Sampler) -> None:
        elapsed, cost = time.monotonic() - self._asleep_since, time.thread_time()
        self._asleep_since += elapsed
        slept = min(elapsed, self._interval + _USUAL_LATENESS)
        # In a large job, a second's wait in each step would bring a flood of reports.
        sampler.be_more_patient(self._line.claim.world_size / _PACES_PER_SECOND)
        sampler.sample(slept, elapsed - slept)
        self._has_operated = sampler.has_operated
        # A sample that read the recorder's entries says nothing of the usual cost.
        cost = min(time.thread_time() - cost, 2 * _SHARE_OF_A_CORE * self._interval)
        self._sample_cost += (cost - self._sample_cost) / 10

    def _has_ended_well(self) -> bool:
        """A script may return from its main thread, and leave the training to another."""
        if not stacks.script_has_ended() or self._crashes.has_crashed:
            return False
        return all(thread.ident != self._training_thread for thread in stacks.awaited_threads())

    def _progress(self, conversation: Conversation) -> Progress:
        """What every report says."""
        sampler = self.sampler
        still = sampler.still_seconds if sampler else time.monotonic() - self._still_since
        return Progress(
            conversation.generation,
            still_seconds=still,
            # A job whose ranks all hang as they exit is quiet, whatever they did before.
            has_operated=self._has_operated or self._is_exiting,
            exiting=self._is_exiting,
        )

    def _hurry_pace(self, conversation: Conversation) -> None:
        """The next pace would date the end of a start or of a pause up to seconds late."""
        sampler = self.sampler
        if sampler is None or not sampler.has_operated or self._line.claim.rank != 0:
            return
        if sampler.still_seconds >= _PAUSE_SECONDS:
            self._seen_moving_in = None
        elif not sampler.still_seconds and self._seen_moving_in != conversation:
            self._seen_moving_in, self._next_pace = conversation, 0.0

    def _send_pace(self, conversation: Conversation | None) -> None:
        now, claim, sampler = time.monotonic(), self._line.claim, self.sampler
        seconds, self._paced_at = now - self._paced_at, now
        self._next_pace = next_pace(now, claim.world_size)
        pace = sampler.pace() if sampler else Pace(seconds, seconds, 0, 0)
        if not conversation or not conversation.generation:
            return
        if claim.world_size > _LARGEST_WORLD_WITH_LAPS:
            pace = replace(pace, laps=())
        meshes = sampler.meshes(claim.job) if sampler else ()
        is_news, self._told_meshes = (
            self._told_meshes != (conversation, meshes),
            (conversation, meshes),
        )
        self._line.offer(
            replace(self._progress(conversation), pace=pace, meshes=meshes if is_news else ())
        )

    def _answer(self, conversation: Conversation, message: ToSampler) -> None:
        match message:
            case Blame(_, text):
                lines = (printable(line, 1000) for line in text.splitlines())
                log.warning("rank %d: %s", self._line.claim.rank, "\n".join(lines))
            case Probe(generation, probe, _, pid) if pid:
                self._offload(lambda: self._about_neighbour(Progress(generation, probe, pid=pid)))
            case Probe(_, probe, with_stack):
                self._send_positions(conversation, probe, with_stack)

    def _tell_standstill(self, conversation: Conversation) -> None:
        sampler = self.sampler
        if self._told_waits is not None and not (sampler and sampler.still_in(self._told_waits)):
            self._told = self._told_waits = None
            self._line.offer(self._progress(conversation))
        standstill = sampler and sampler.standstill
        is_news = self._told != (conversation, standstill)
        if standstill and (is_news or time.monotonic() >= self._next_repeat):
            self._send_positions(conversation)

    def _send_positions(
        self, conversation: Conversation, probe: int = 0, with_stack: bool = False
    ) -> None:
        sampler = self.sampler
        positions = sampler.positions() if sampler else ()
        standstill = sampler.standstill if sampler else None
        if standstill or with_stack:
            self._crashes.note_blocked(self._training_thread)
        stack = stacks.stack_of(self._training_thread) if with_stack else stacks.Stack()
        progress = replace(
            self._progress(conversation),
            probe=probe,
            positions=positions,
            stack=stack.lines,
            user_frame=stack.user_frame,
        )
        is_stuck = self._is_exiting or progress.still_seconds >= _CHILD_AFTER_SECONDS
        if is_stuck and other_processes.may_wait_for_a_child(stack):
            self._offload(lambda: self._with_child(progress))
        else:
            self._line.offer(progress)
        self._told = conversation, standstill
        # The coordinator takes these waits to last until it hears otherwise.
        is_pending = bool(positions and positions[0].pending)
        self._told_waits = sampler.waits() if sampler and is_pending else None
        repeat = _REPEAT_SECONDS + _SECONDS_PER_RANK * self._line.claim.world_size
        self._next_repeat = time.monotonic() + repeat

    # ---- Reports that wait for another process

    def _offload(self, make_report: Callable[[], Progress]) -> None:
        def send() -> None:
            self._line.offer(make_report())
            self._asleep_since = time.monotonic()

        self._task.offload(send)

    def _about_neighbour(self, progress: Progress) -> Progress:
        stack = other_processes.stack_of(self._line.claim.job, progress.pid)
        return replace(progress, stack=stack.lines, user_frame=stack.user_frame)

    def _with_child(self, progress: Progress) -> Progress:
        now = time.monotonic()
        if not self._child or now - self._child[0] >= min(
            progress.still_seconds, _CHILD_AGAIN_SECONDS
        ):
            found = other_processes.busy_child(self._line.claim.job)
            child = found and Child(
                found.pid, found.name, found.stack.lines, found.stack.user_frame
            )
            self._child = now, child
        return replace(progress, child=self._child[1])
