"""Follows how groups with one identity are used, to find the pairs that must not be merged."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from meshkeeper_proto.model.identity import Identity

from ..._torch.autograd import on_autograd_thread
from ..._torch.patches.operations import IssuedOperation
from .._advice import RequestOrigin
from .bulletin import Bulletin
from .findings import Hazard

# A program that asks for less than this may be counting on the timeout to expire.
_SHORT_TIMEOUT_SECONDS = 60
# Bounds the work for each collective in a program that leaks groups.
_MAX_ORDERED = 32
_MAIN_THREAD = 0


@dataclass(eq=False)
class GroupUse:
    """What this rank has done with one group."""

    number: int
    """Its place among the requests for its identity, which is the same on all members."""
    origin: RequestOrigin | None
    """None for the default group."""
    timeout: float
    threads: set[int] = field(default_factory=set)
    transfers: set[IssuedOperation] = field(default_factory=set)
    monitored: bool = False
    collectives: int = 0
    interleaving: dict[int, int] = field(default_factory=dict)
    """By a duplicate's number, a hash of where its collectives fell among this group's."""
    departed: dict[RequestOrigin | None, GroupUse] = field(default_factory=dict)
    """For each origin, all that was done with its groups that were destroyed in this one's life."""


class Duplicates:
    """The groups of one identity. `found` hears of each origin whose groups need a lane."""

    def __init__(
        self, identity: Identity, bulletin: Bulletin, found: Callable[[Hazard], None]
    ) -> None:
        self._identity = identity
        self._bulletin = bulletin
        self._found = found
        self._origins: list[RequestOrigin | None] = []
        self._live: list[GroupUse] = []
        self._apart: set[RequestOrigin] = set()
        # Each group's count of collectives by its number, with the latest to be used at the end.
        self._recent: dict[int, int] = {}
        self._lock = threading.RLock()

    def add(self, origin: RequestOrigin | None, timeout: float) -> GroupUse:
        with self._lock:
            use = GroupUse(len(self._origins), origin, timeout)
            self._origins.append(origin)
            self._live.append(use)
            self._check(use)
            return use

    def record(self, use: GroupUse, operation: IssuedOperation) -> None:
        with self._lock:
            before = len(use.threads), len(use.transfers), use.monitored
            if not on_autograd_thread():
                main = threading.current_thread() is threading.main_thread()
                use.threads.add(_MAIN_THREAD if main else threading.get_native_id())
            use.monitored |= operation.kind == "monitored_barrier"
            if operation.is_transfer:
                # Other backends match transfers by their order alone, in both directions.
                gloo = self._identity.backend == "gloo"
                use.transfers.add(operation if gloo else IssuedOperation("any", operation.peer, 0))
            if before != (len(use.threads), len(use.transfers), use.monitored):
                self._check(use)
            if not operation.is_transfer:
                self._count_collective(use)

    def destroy(self, use: GroupUse) -> None:
        with self._lock:
            self._compare_order(use)
            self._live.remove(use)
            # Another thread may yet use a duplicate, and could as well have been the faster one.
            for other in self._live:
                past = other.departed.setdefault(use.origin, GroupUse(0, use.origin, use.timeout))
                past.threads |= use.threads
                past.transfers |= use.transfers

    def end(self) -> None:
        with self._lock:
            for use in self._live:
                self._compare_order(use)

    def _check(self, use: GroupUse) -> None:
        for other in (*self._live, *use.departed.values()):
            if other is not use:
                for first, second in ((use, other), (other, use)):
                    if reason := _reason_to_leave(first, second):
                        self._separate(first.origin, second.origin, reason)

    def _count_collective(self, use: GroupUse) -> None:
        use.collectives += 1
        for number, count in reversed(self._recent.items()):
            if number == use.number:
                break
            step = use.interleaving.get(number, 0), use.collectives, count
            use.interleaving[number] = hash(step)  # Of integers, so the same in every process.
        self._recent.pop(use.number, None)
        self._recent[use.number] = use.collectives
        if len(self._recent) > _MAX_ORDERED:
            del self._recent[next(iter(self._recent))]
        # The hashes cover all that came before, so the store is asked ever more rarely.
        if use.collectives % (1 << max(use.collectives.bit_length() - 3, 0)) == 0:
            self._compare_order(use)

    def _compare_order(self, use: GroupUse) -> None:
        """One rank alone can't see that another starts the same collectives in another order."""
        if len(self._origins) == 1 or not use.collectives or self._identity.ranks.size == 1:
            return
        key = f"order/{self._identity.key}/{use.number}/{use.collectives}"
        theirs = dict(
            json.loads(self._bulletin.first(key, json.dumps([*use.interleaving.items()])))
        )
        for number in sorted({number for number, _ in theirs.items() ^ use.interleaving.items()}):
            if number < len(self._origins):
                earlier, later = sorted((number, use.number))
                self._separate(self._origins[later], self._origins[earlier], "order")

    def _separate(
        self, leaver: RequestOrigin | None, other: RequestOrigin | None, reason: str
    ) -> None:
        if leaver is None:  # The default group can't be given a lane.
            leaver, other = other, leaver
        if leaver is None or leaver in self._apart or other in self._apart:
            return
        self._apart.add(leaver)
        self._found(Hazard.of(reason, leaver, other))


def _reason_to_leave(use: GroupUse, other: GroupUse) -> str | None:
    """Why `use` should have a lane that `other` isn't in."""
    side_threads = use.threads - {_MAIN_THREAD}
    if side_threads and other.threads and len(use.threads | other.threads) > 1:
        return "threads"
    if use.number >= other.number and _can_be_swapped(use.transfers, other.transfers):
        return "transfers"
    impatient = use.threads and use.timeout < min(other.timeout, _SHORT_TIMEOUT_SECONDS)
    if use.origin and (use.monitored or impatient):
        return "timeout"
    return None


def _can_be_swapped(ours: set[IssuedOperation], theirs: set[IssuedOperation]) -> bool:
    """A receive from anyone, whose peer is None, can take any message with its tag."""
    return any(
        transfer in others or transfer._replace(peer=None) in others
        for transfers, others in ((ours, theirs), (theirs, ours))
        for transfer in transfers
    )
