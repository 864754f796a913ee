"""Follows an instance from its grant to its end.

The members watch each other directly, so an instance needs no coordinator to live or to break. What
only the coordinator knows is that a member's rank has gone to another worker, which ends the
instance, and that a member is out of its reach. That ends nothing: the others are told, and ask the
member themselves.
"""

from __future__ import annotations

from meshkeeper_proto.model.link import LinkSide
from meshkeeper_proto.protocol.links import LinkPhase

from ..durable import EVICTED_WORKER, UNKNOWN_WORKER
from ..events import Event, EventKind
from ..facts.link_status import LinkChange
from ..wording import links as wording
from .state import Directory, Instance, Link, Party, digest


def on_hold(jobs: Directory, link: Link, party: Party) -> None:
    """A member says that it builds an instance, or has it. A new leader learns of one so."""
    state, grant = party.state, party.state.grant
    assert grant
    if link.instance and link.instance.grant.number < grant.number:
        end(jobs, link, wording.SUPERSEDED)
    if link.instance is None:
        link.instance = Instance.of(state.definition, grant)
        link.instance.is_announced = state.phase is LinkPhase.LIVE
    instance = link.instance
    if instance.grant.id != grant.id:
        party.tell(jobs, ended=wording.SUPERSEDED)
        return
    instance.holders[party.member] = party
    instance.has_stood |= state.phase is LinkPhase.LIVE
    if instance.has_stood and not instance.is_announced:
        instance.is_announced = True
        _note(jobs, instance, EventKind.LINKED)
    if asker := next((member for member in link.askers if member in instance.places), None):
        end(jobs, link, wording.asks_anew(asker))
    elif instance.lost:
        party.tell(jobs, lost=instance.lost)


def on_leave(jobs: Directory, link: Link, party: Party) -> None:
    """A member's request, or its hold, is over."""
    instance, state = link.instance, party.state
    if instance is None:
        return
    holder = instance.holders.get(party.member)
    was_granted = holder is not None and holder.worker == party.worker
    if was_granted or (state.grant and state.grant.id == instance.grant.id):
        is_broken = state.phase is LinkPhase.FAILED
        end(jobs, link, state.reason or wording.let_go(party.member), is_broken)


def review(jobs: Directory, link: Link, instance: Instance) -> None:
    grant = instance.grant
    for side, roster in zip(instance.definition.sides, grant.rosters, strict=True):
        if _has_other_workers(jobs, side, roster):
            end(jobs, link, wording.has_changed(side.job), is_broken=True)
            return
    instance.holders = {m: party for m, party in instance.holders.items() if party.seat(jobs)}
    if not instance.holders:
        link.instance = None
        return
    seats = ((place, jobs.seat(member)) for member, place in instance.places.items())
    lost = tuple(place for place, seat in seats if seat is None or not seat.alive)
    if lost != instance.lost:
        instance.lost = lost
        for party in instance.holders.values():
            party.tell(jobs, lost=lost)


def end(jobs: Directory, link: Link, reason: str, is_broken: bool = False) -> None:
    instance, link.instance = link.instance, None
    assert instance
    for party in instance.holders.values():
        party.tell(jobs, ended=reason)
    if is_broken and instance.has_stood:
        _note(jobs, instance, EventKind.UNLINKED, reason)


def _has_other_workers(jobs: Directory, side: LinkSide, roster: int) -> bool:
    job = jobs.find(side.job)
    if job is None or job.generation is None:
        return False
    seats, ids = job.generation.seats, job.generation.roster.workers
    ranks = [rank for rank in side.among(len(seats)) if rank < len(seats)]
    if any(ids[rank] == EVICTED_WORKER for rank in ranks):
        return True
    # Until one of its workers confirms it, a generation may be that of an old backup.
    if not any(seat.stream for seat in seats):
        return False
    workers = [seats[rank].id for rank in ranks]
    return UNKNOWN_WORKER not in workers and digest(workers) != roster


def _note(jobs: Directory, instance: Instance, kind: EventKind, reason: str = "") -> None:
    definition = instance.definition
    for name in filter(jobs.find, definition.jobs):
        job = jobs.change(name)
        ranks = tuple(sorted(rank for of, rank in instance.places if of == name))
        change = LinkChange(definition, reason)
        job.journal.add(Event(jobs.now, kind, job.generation_number, ranks, link=change))
        if kind is EventKind.LINKED:
            job.history.links_built += 1
        else:
            job.history.links_broken += 1
