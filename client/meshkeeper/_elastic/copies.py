"""The commits that a worker holds.

A commit can return on one rank and fail on another, if a third dies during the vote. The rank that
saw it fail may then have the only live copy of its shard of the newest commit. So each rank copies
before it votes, and keeps that copy beside the one before it until it knows which of them counts:
from the vote, or else from its peers at the start of the next attempt.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

from . import entries
from .entries import Checksums, KeyPath
from .positions import MeshPosition
from .snapshot import HostBuffer, Outline


@dataclass(frozen=True, slots=True)
class Label:
    count: int
    """One more than that of the newest commit that had returned. 0 stands for no commit."""
    generation: int
    """The number of the one in which it was made."""

    def as_number(self) -> int:
        """For a vote, which finds the highest."""
        return self.count << 24 | self.generation

    @staticmethod
    def of_number(number: int) -> Label:
        return Label(*divmod(number, 1 << 24))


NO_COMMIT = Label(0, 0)


@dataclass(slots=True)
class ReplicaComparison:
    """How the state of the rank that committed differed from its replicas'."""

    origin: tuple[MeshPosition, ...]
    """Of that rank, in each mesh that it had."""
    along: frozenset[str] | None
    """The replicated dims. None if all ranks were compared."""
    differing: list[KeyPath] = field(default_factory=list)
    checksums: Checksums = 0
    """Of the entries that differed."""
    own: Outline | None = None
    """Of a state with only the entries that differed."""


@dataclass(eq=False, slots=True)
class Copy:
    """Of a rank's whole state, or of its own entries only."""

    label: Label
    positions: tuple[MeshPosition, ...]
    """Of the rank that made or last restored it, in each mesh that it had."""
    outline: Outline
    buffer: HostBuffer
    comparison: ReplicaComparison

    @property
    def is_whole(self) -> bool:
        return self.outline is not self.comparison.own

    def mark_as_own(self, differing: list[KeyPath], checksums: Checksums) -> None:
        """`checksums` are of the whole state."""
        if differing:
            self.comparison.differing = differing
            self.comparison.checksums = entries.only(checksums, differing)
            skeleton = entries.only(self.outline.skeleton(), differing)
            self.comparison.own = Outline.of_skeleton(skeleton)

    def own_entries_only(self) -> Copy | None:
        """It shares this copy's buffer. None if no entry differed."""
        own = self.comparison.own
        return replace(self, outline=own) if own else None


class Copies:
    def __init__(self) -> None:
        self.newest = NO_COMMIT
        """The newest commit that is known to have returned on some rank."""
        self.held: list[Copy] = []
        self.differing: list[KeyPath] = []
        """The entries of the newest commit that are this rank's own."""
        self.can_merge = False
        """Whether the last `restore` was passed a `merge`."""
        self._unused: list[HostBuffer] = []
        self._made_at: dict[Label, float] = {}

    @property
    def forbids_growth(self) -> bool:
        """Whether the newest commit could not be restored at another size."""
        return bool(self.differing) and not self.can_merge

    @property
    def age(self) -> float | None:
        """The seconds since this worker made the newest commit. None if it had no part in that."""
        made_at = self._made_at.get(self.newest)
        return None if made_at is None else time.monotonic() - made_at

    def next_label(self, generation: int) -> Label:
        """For a commit that begins now."""
        label = Label(self.newest.count + 1, generation)
        self._made_at = {known: at for known, at in self._made_at.items() if known == self.newest}
        self._made_at[label] = time.monotonic()
        return label

    def take_buffer(self, size: int) -> HostBuffer:
        """One that no copy is using."""
        fitting = [buffer for buffer in self._unused if len(buffer.data) >= size]
        if not fitting:
            self.free_unused()
            return HostBuffer(size)
        smallest = min(fitting, key=lambda buffer: len(buffer.data))
        self._unused.remove(smallest)
        return smallest

    def settle(self, newest: Label) -> None:
        """Let go of older copies, and of those whose commit has returned on no survivor."""
        if newest != self.newest:
            mine = (copy for copy in self.held if copy.label == newest and copy.is_whole)
            self.differing = next((copy.comparison.differing for copy in mine), [])
        self.newest = newest
        self.keep([copy for copy in self.held if copy.label == newest])

    def keep(self, wanted: list[Copy]) -> None:
        """Let go of each copy whose buffer none of these uses."""
        in_use = {copy.buffer for copy in wanted}
        if freed := [copy.buffer for copy in self.held if copy.buffer not in in_use]:
            self._unused = freed
        self.held = [copy for copy in self.held if copy.buffer in in_use]

    def forget(self) -> None:
        """For a worker that has sat out a generation, and so has missed the commits in it."""
        self.settle(NO_COMMIT)

    def free_unused(self) -> None:
        self._unused = []
