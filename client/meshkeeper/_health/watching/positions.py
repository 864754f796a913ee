"""Turns the recorder's entries into how far this process has come on each of its groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import NamedTuple

from meshkeeper_proto.limits import MAX_RECENT_OPERATIONS
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation, Position

from ..._torch.patches.group_calls import NEW_GROUP, GroupCall
from ..._torch.patches.transfer_log import Route
from ..._torch.recorder import GLOO, GroupFacts, Key, Recorded


@dataclass(frozen=True, slots=True)
class Ages:
    """For how many seconds things have been as they are."""

    now: float
    """On the clock of the entries."""
    of_routes: Mapping[Route, float]
    """Of those in which a thread is blocked."""
    of_counts: Mapping[Key, float]
    """Since a group with unfinished operations last finished one."""
    of_connects: Mapping[str, float]
    """Of the groups whose first collective waits for NCCL to connect."""


class _Unfinished(NamedTuple):
    operation: Operation
    age: float
    still_seconds: float


def positions(
    groups: Sequence[GroupFacts], entries: Sequence[Recorded], ages: Ages
) -> list[Position]:
    """Those with something pending come first, in the order in which that was started."""
    by_group = defaultdict(list)
    for entry in entries:
        by_group[entry.owner].append(entry)
    found = [_position(group, by_group[group.owner], ages) for group in groups]
    return [position for position, _ in sorted(found, key=lambda pair: -pair[1])]


def call_positions(calls: Sequence[GroupCall], ages: Mapping[GroupCall, float]) -> list[Position]:
    """Calls that make groups count as collectives. `ages` has those that are under way."""
    by_sequence = defaultdict(list)
    for call in calls:
        if call.world_size > 1:
            by_sequence[call.sequence].append(call)
    found = []
    for sequence, (*earlier, last) in by_sequence.items():
        recent = tuple(map(_call, (*earlier, last)))
        is_pending = last in ages and len(last.ranks) > 0
        members = Ranks.of(last.ranks if is_pending else range(last.world_size))
        name = sequence if sequence == last.kind else f"{last.kind} {sequence}"
        pending = recent[-1:] if is_pending else ()
        found.append(Position(name, "", members, last.number, recent, pending, ages.get(last, 0.0)))
    return found


def last_position(groups: Sequence[GroupFacts], entries: Sequence[Recorded]) -> Position | None:
    """The position on the group of the latest collective."""
    last = next((entry for entry in reversed(entries) if not entry.is_transfer), None)
    own = [group for group in groups if last and group.owner == last.owner]
    return next(iter(positions(own, entries, Ages(0.0, {}, {}, {}))), None)


def _call(call: GroupCall) -> Operation:
    asked = Ranks.of(call.ranks).named() if call.kind == NEW_GROUP and call.ranks else ""
    return Operation(call.kind, call.number, asked, site=call.site)


def _position(group: GroupFacts, entries: Sequence[Recorded], ages: Ages) -> tuple[Position, float]:
    """With the age of what is pending, or -1."""
    entries = [entry for entry in entries if group.recorder_id in (None, entry.key[1])]
    # A group that has started no collective finds only those of an earlier one with its name.
    collectives = [entry for entry in entries if not entry.is_transfer and group.collectives]
    unfinished = [_recorded(_collective(e), e, ages) for e in collectives if not e.finished][:1]
    if group.is_connecting and not collectives:
        age = ages.of_connects.get(group.name, 0.0)
        unfinished.append(_Unfinished(Operation("connect", 1), age, age))
    unfinished += _transfers(group, entries, ages)
    unfinished.sort(key=lambda one: -one.age)
    position = Position(
        group.name,
        group.description,
        group.members,
        # The recorder keeps only so many entries, and may have none left of a rarely used group.
        collectives[-1].number if collectives else group.collectives,
        tuple(map(_collective, collectives[-MAX_RECENT_OPERATIONS:])),
        tuple(dict.fromkeys(one.operation for one in unfinished)),
        unfinished[0].still_seconds if unfinished else 0.0,
    )
    return position, unfinished[0].age if unfinished else -1.0


def _transfers(group: GroupFacts, entries: Sequence[Recorded], ages: Ages) -> Iterator[_Unfinished]:
    for route in group.routes:
        if (age := ages.of_routes.get(route)) is not None:
            yield _Unfinished(_transfer(group, route.kind, route.peer), age, age)
    # A receive that was posted ahead of time holds up nothing until the program waits for it.
    ahead = {(r.kind, r.peer): r.started - r.awaited for r in group.routes if not r.on_cpu}
    for entry in reversed(entries):
        if not entry.is_transfer:
            continue
        if ahead.get((entry.kind, entry.peer)):
            ahead[entry.kind, entry.peer] -= 1
        elif not entry.finished:
            yield _recorded(_transfer(group, entry.kind, entry.peer), entry, ages)


def _recorded(operation: Operation, entry: Recorded, ages: Ages) -> _Unfinished:
    age = max(ages.now - entry.started_at, 0.0)
    # The CPU runs ahead of a GPU, so an old operation there may only just have had its turn.
    still = age if entry.key[0] == GLOO else min(age, ages.of_counts.get(entry.key, age))
    return _Unfinished(operation, age, still)


def _collective(entry: Recorded) -> Operation:
    return Operation(entry.kind, entry.number, entry.size)


def _transfer(group: GroupFacts, kind: str, place: int | None) -> Operation:
    return Operation(
        kind, 0, peer=None if place is None else group.members.sequence()[index(place)]
    )
