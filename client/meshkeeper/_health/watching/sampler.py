"""Looks at this process's operations many times a second, and notices when one stands still.

Each sample reads only counts, which can mislead in both directions. Gloo has two threads for a
group, so its latest operation may end before an earlier one. NCCL numbers transfers and collectives
apart, and gives both in one count. So the counts only raise a suspicion, and the recorder's entries
settle it. Those are dear, and are read when the process seems to be waiting anyway.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.protocol.messages import Pace, Position

from ..._torch import recorder
from ..._torch.patches import group_calls, transfer_log
from . import stacks
from .pace import PaceMeter
from .positions import Ages, call_positions, last_position, positions

_PATIENCE = 1.0
_LONGEST_PATIENCE = 4.0
"""A standstill is found within this many seconds."""
_SURVEY_SECONDS = 0.5
_WARY_SECONDS = 30.0
"""For this long after a false alarm, the longest patience applies."""

Waits = frozenset[Hashable]


@dataclass(frozen=True, slots=True)
class Standstill:
    since: float
    """On the clock of `time.monotonic`."""
    positions: tuple[Position, ...]
    """On all groups that the process has used."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    @property
    def groups(self) -> list[Position]:
        """Those that it waits on. Each has torch's name for the group, and its members."""
        return [position for position in self.positions if position.pending]


class Sampler:
    """One thread calls its methods. Any may read `standstill`."""

    def __init__(self, training_thread: int, with_recorder: bool = True) -> None:
        """A recorder fixes its size when it is first read, and a script may set that size until it
        makes its default group. Before then, make a sampler that goes without the recorder.
        """
        self.patience = _PATIENCE
        """How many seconds an operation may take before it stands still."""
        self.standstill: Standstill | None = None
        """None while the process moves. It is replaced, never changed."""
        self._thread, self._with_recorder = training_thread, with_recorder
        self._now = self._moved_at = time.monotonic()
        self._meter = PaceMeter(self._now)
        self._statuses: dict[str, bytes] = {}
        self._counts: dict[recorder.Key, recorder.Count] = {}
        """Of the groups that have started more than they have finished."""
        self._events = 0, 0
        """The counts of `transfer_log` and of `group_calls`."""
        self._groups: dict[tuple[recorder.Key, int], float] = {}
        """Each that seems to wait, with its count of finished operations, and since when."""
        self._transfers: dict[transfer_log.Transfer, float] = {}
        self._connects: dict[str, float] = {}
        self._calls: dict[group_calls.GroupCall, float] = {}
        self._surveyed_at = self._now
        self._cleared: dict[recorder.Key, recorder.Count] = {}
        """Counts that have turned out to mean no wait."""
        self._stuck: Waits = frozenset()
        """The waits that `standstill` rests on."""
        self._entries: list[recorder.Recorded] = []
        self._entries_at = self._examined_at = self._false_alarm_at = -math.inf

    @property
    def still_seconds(self) -> float:
        return self._now - self._moved_at

    @property
    def has_operated(self) -> bool:
        return bool(self._statuses or self._events[0])

    def sample(self, slept: float = 0.0, kept_waiting: float = 0.0) -> None:
        """Since the last sample, the caller has slept, and then been kept waiting for the GIL."""
        now = self._now = time.monotonic()
        statuses = recorder.statuses() if self._with_recorder else {}
        events = transfer_log.events, group_calls.events
        if statuses != self._statuses or events != self._events:
            self._statuses, self._events, self._moved_at = statuses, events, now
            self._counts = recorder.unfinished(statuses)
            self._meter.note_finished(recorder.total_finished(statuses))
        self._groups = {
            (key, count.finished): self._groups.get((key, count.finished), now)
            for key, count in self._counts.items()
            if count != self._cleared.get(key)
        }
        self._transfers = {one: self._transfers.get(one, now) for one in transfer_log.blocked()}
        calls = group_calls.under_way.copy().values()
        self._calls = {call: self._calls.get(call, now) for call in calls}
        self._note_connects()
        # A wait for a group doesn't count here, or a rank that starts late would seem to be slow.
        is_waiting = self._is_waiting()
        self._meter.add(slept, working=not is_waiting)
        self._meter.add(kept_waiting, working=True)
        if self.standstill and not self.still_in(self._stuck):
            self.standstill = None
        if self._is_suspect(is_waiting or bool(self._calls)):
            self._examine()

    def be_more_patient(self, seconds: float) -> None:
        self.patience = min(_PATIENCE + seconds, _LONGEST_PATIENCE)

    def pace(self) -> Pace:
        return self._meter.take(recorder.used_groups(), time.monotonic())

    def positions(self) -> tuple[Position, ...]:
        """As of the latest sample."""
        now = self._now
        if self._with_recorder and self._entries_at < self._moved_at:
            self._entries, self._entries_at = recorder.entries(), now
        ages = Ages(
            time.time(),
            {route: now - since for (route, _), since in self._transfers.items()},
            {key: now - since for (key, _), since in self._groups.items()},
            {name: now - since for name, since in self._connects.items()},
        )
        found = self._with_site(positions(recorder.used_groups(), self._entries, ages))
        calls = [call for latest in group_calls.latest.values() for call in latest.copy()]
        of_calls = call_positions(calls, {call: now - at for call, at in self._calls.items()})
        waiting = [position for position in found if position.pending]
        return tuple(sorted([*waiting, *of_calls, *found[len(waiting) :]], key=_is_not_pending))

    def last_position(self) -> Position | None:
        """Any thread may call this."""
        entries = recorder.entries() if self._with_recorder else []
        return last_position(recorder.used_groups(), entries)

    def meshes(self, job: str) -> tuple[Mesh, ...]:
        """The script's own meshes that this rank reports, each named after its dims."""
        found: dict[str, Mesh] = {}
        for dims, ranks in list(group_calls.meshes):
            words = re.findall(r"[A-Za-z0-9_]+", " ".join(dim.name for dim in dims)) or ["mesh"]
            lowest = min(ranks.sequence())
            name = "-".join([*words, f"from-{lowest}"] if lowest else words)
            name += f"-{len(found) + 1}" * (name in found)
            with suppress(InvalidMeshError):
                found[name] = Mesh(f"{job}/{name.lstrip('_')}", dims, ranks)
        return tuple(found.values())

    def waits(self) -> Waits:
        """What seems to be unfinished: the waits that have lasted, or else all."""
        waits = self._since()
        lasting = (wait for wait, since in waits.items() if self._now - since >= self.patience)
        return frozenset(lasting) or frozenset(waits)

    def still_in(self, waits: Waits) -> bool:
        return waits <= self._since().keys()

    def _note_connects(self) -> None:
        """No count shows them, so the groups themselves are asked while nothing moves."""
        now = self._now
        if self._connects or now - max(self._moved_at, self._surveyed_at) >= _SURVEY_SECONDS:
            self._surveyed_at = now
            names = {group.name for group in recorder.used_groups() if group.is_connecting}
            if names != self._connects.keys():
                self._connects, self._moved_at = {n: self._connects.get(n, now) for n in names}, now

    def _is_waiting(self) -> bool:
        # Gloo also has operations under way while the program computes.
        return bool(self._transfers or self._connects or self._waits_on_gpu()) or (
            bool(self._groups) and stacks.may_be_waiting(self._thread)
        )

    def _waits_on_gpu(self) -> bool:
        return any(key[0] != recorder.GLOO for key, _ in self._groups)

    def _since(self) -> dict[Hashable, float]:
        """When each wait began.

        With none, the lack of any movement stands in for a wait that the counts don't show.
        """
        waits: dict[Hashable, float] = {}
        for kind in (self._groups, self._transfers, self._connects, self._calls):
            waits.update(kind.items())
        return waits or {self._moved_at: self._moved_at}

    def _is_suspect(self, is_waiting: bool) -> bool:
        now = self._now
        is_wary = self.standstill or now - self._false_alarm_at < _WARY_SECONDS
        patience = _LONGEST_PATIENCE if is_wary else self.patience
        waited = now - min(self._since().values())
        if waited < patience or now - self._examined_at < patience:
            return False
        # A wait for a transfer can begin without a change in any count.
        if self._examined_at >= max([self._moved_at, *self._transfers.values()]):
            return False
        if is_waiting or stacks.may_be_waiting(self._thread):
            return True
        has_gpu = any(name != recorder.GLOO for name in self._statuses)
        return waited >= _LONGEST_PATIENCE and bool(self._groups or has_gpu)

    def _examine(self) -> None:
        now = self._examined_at = self._now
        found = self.positions()
        longest = max(position.pending_seconds for position in found) if found else 0.0
        if longest >= self.patience / 2:
            self.standstill, self._stuck = Standstill(now - longest, found), self.waits()
        else:
            for (key, _), since in self._groups.items():
                if now - since >= self.patience:
                    self._cleared[key] = self._counts[key]
            self.standstill, self._false_alarm_at = None, now

    def _with_site(self, found: list[Position]) -> tuple[Position, ...]:
        """The thread's stack gives an operation's site, if the thread can be in no other."""
        is_single = sum(len(position.pending) for position in found) == 1
        if is_single and not self._waits_on_gpu():
            only = replace(found[0].pending[0], site=stacks.site_of(self._thread))
            found[0] = replace(found[0], pending=(only,))
        return tuple(found)


def _is_not_pending(position: Position) -> bool:
    return not position.pending
