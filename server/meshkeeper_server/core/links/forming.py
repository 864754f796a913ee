"""Requests for a link: whether they agree, and the instance that they get once all have come."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace

from meshkeeper_proto.errors import InvalidMeshError, MeshkeeperError
from meshkeeper_proto.model.link import LinkDefinition, Member, check_member_count, outside_world
from meshkeeper_proto.protocol.links import LinkGrant, LinkPhase

from ..durable import LinkRecord
from ..facts.link_status import LinkWait, MissingSide
from ..state import Worker
from ..wording import links as wording
from . import standing
from .state import Directory, Instance, Link, LinkFault, Party, digest

_FAULT_SECONDS = 60.0


def on_ask(jobs: Directory, link: Link, party: Party) -> None:
    definition, job = party.state.definition, party.member[0]
    side, world_size = definition.side(job), jobs.world_size(job)
    assert side
    if link.instance:
        standing.review(jobs, link, link.instance)
    if link.instance and party.member in link.instance.places:
        standing.end(jobs, link, wording.asks_anew(party.member))
    if not side.fits(world_size):
        _refuse_all(jobs, link, party, outside_world(definition.name, side, world_size), [job])
    elif party.member[1] not in side.among(world_size):
        party.refuse(jobs, wording.no_member(party.ask))
    elif error := _late_error(jobs, link, party):
        party.refuse(jobs, error)
    elif link.instance:  # It is no member of that, so it has another mapping.
        holder = next(iter(link.instance.holders.values()))
        party.refuse(jobs, wording.mismatch(holder.ask, party.ask, first_holds_it=True))
    elif rival := _rival(jobs, link, definition):
        error = wording.mismatch(rival.ask, party.ask)
        _refuse_all(jobs, link, party, error, [rival.member[0], job])
    else:
        link.askers[party.member] = party
        link.timed_out.pop(party.member, None)
        party.tell(jobs)
        _form_if_whole(jobs, link, party)


def review(jobs: Directory, link: Link) -> None:
    _forget_the_absent(jobs, link)
    if link.fault and jobs.now >= link.fault.until:
        link.fault = None
    if first := link.first_asker:
        _form_if_whole(jobs, link, first)


def wait_of(jobs: Directory, link: Link, scope: Container[str] | None) -> LinkWait | None:
    if (first := link.first_asker) is None:
        return None
    definition = first.state.definition
    # A member that timed out may have exited since. Only its successor has to ask anew.
    timed_out = sorted(
        member
        for member, party in link.timed_out.items()
        if (seat := jobs.seat(member)) is None or seat.id == party.worker
    )
    known = _known_jobs(jobs, link, definition, scope) | {job for job, _ in timed_out}
    missing = _missing_sides(jobs, definition, known, {*link.askers, *timed_out})
    return LinkWait(first.ask, jobs.now - first.since, tuple(missing), tuple(timed_out))


def _missing_sides(
    jobs: Directory, definition: LinkDefinition, known: Container[str], came: set[Member]
) -> list[MissingSide]:
    missing = []
    for side in definition.sides:
        world_size = jobs.world_size(side.job) if side.job in known else 0
        ranks = tuple(r for r in side.among(world_size) if (side.job, r) not in came)
        if not ranks and any(job == side.job for job, _ in came):
            continue
        if side.job not in known:
            missing.append(MissingSide(side.job, ranks, None))
        elif not world_size:
            missing.append(MissingSide(side.job, ranks, False))
        else:
            away = tuple(rank for rank in ranks if not _is_ready(jobs.seat((side.job, rank))))
            missing.append(MissingSide(side.job, ranks, True, away))
    return missing


def _known_jobs(
    jobs: Directory, link: Link, definition: LinkDefinition, scope: Container[str] | None
) -> set[str]:
    """Anyone can name any job, so that shows nothing of it until it has agreed to the link."""
    if scope is None or jobs.record(definition):
        return set(definition.jobs)
    return {job for job in definition.jobs if job in scope} | {job for job, _ in link.askers}


def _is_ready(seat: Worker | None) -> bool:
    return seat is not None and seat.stream is not None and not seat.stage.is_parked


def _forget_the_absent(jobs: Directory, link: Link) -> None:
    """Drop the askers that are away. They ask again if they come back."""
    link.askers = {m: party for m, party in link.askers.items() if _is_ready(party.seat(jobs))}


def _rival(jobs: Directory, link: Link, definition: LinkDefinition) -> Party | None:
    if link.definition not in (None, definition):
        _forget_the_absent(jobs, link)
    return None if link.definition in (None, definition) else link.first_asker


def _refuse_all(
    jobs: Directory, link: Link, party: Party, error: MeshkeeperError, at_fault: Iterable[str]
) -> None:
    parties = list({**link.askers, party.member: party}.values())
    link.askers = {}
    definitions = dict.fromkeys(party.state.definition.jobs, party.state.definition)
    definitions |= {each.member[0]: each.state.definition for each in parties}
    generations = {job: jobs.change(job).generation_number for job in at_fault}
    told = {each.worker for each in parties}
    link.fault = LinkFault(error, jobs.now + _FAULT_SECONDS, definitions, generations, told)
    for each in parties:
        each.refuse(jobs, error)


def _late_error(jobs: Directory, link: Link, party: Party) -> MeshkeeperError | None:
    fault = link.fault
    if fault is None or party.worker in fault.told:
        return None
    if fault.definitions[party.member[0]] != party.state.definition:
        return None
    for name, number in fault.generations.items():
        job = jobs.find(name)
        if job is None or job.generation_number != number:
            return None
    fault.told.add(party.worker)
    return fault.error


def _form_if_whole(jobs: Directory, link: Link, party: Party) -> None:
    definition = party.state.definition
    worlds = [jobs.world_size(job) for job in definition.jobs]
    sizes = [s.ranks.size if s.ranks else n for s, n in zip(definition.sides, worlds, strict=True)]
    if error := _misfit(jobs, link, party, worlds, sum(sizes)):
        _refuse_all(jobs, link, party, error, filter(jobs.world_size, definition.jobs))
    elif all(worlds) and len(link.askers) >= sum(sizes):
        _forget_the_absent(jobs, link)
        members = definition.members(sizes)
        if all(member in link.askers for member in members):
            _form(jobs, link, definition, [link.askers[member] for member in members])


def _misfit(
    jobs: Directory, link: Link, party: Party, worlds: list[int], size: int
) -> MeshkeeperError | None:
    """Why the mapping can't be met by the jobs as they run now."""
    definition = party.state.definition

    def is_known(job: str) -> bool:
        askers = link.askers.values()
        return all(job in _known_jobs(jobs, link, definition, p.may_see(jobs)) for p in askers)

    for side, world_size in zip(definition.sides, worlds, strict=True):
        job = jobs.find(side.job)
        # A job that has lost workers may be about to come back with another size.
        generation = job.generation if job else None
        is_whole = generation and not (generation.gone or generation.disconnected)
        if is_whole and not side.fits(world_size) and is_known(side.job):
            return outside_world(definition.name, side, world_size)
    try:
        check_member_count(definition.name, size)
    except InvalidMeshError as error:
        return error.with_traceback(None) if all(map(is_known, definition.jobs)) else None
    return None


def _form(jobs: Directory, link: Link, definition: LinkDefinition, parties: list[Party]) -> None:
    stored = jobs.record(definition)
    tag, number = (stored.tag, stored.instances + 1) if stored else (definition.key, 1)
    sides = [[p.worker for p in parties if p.member[0] == job] for job in definition.jobs]
    # Workers' ids are random, and none uses a request's number twice.
    id_ = digest(n for party in parties for n in (party.worker, party.state.request))
    sizes, rosters = tuple(map(len, sides)), tuple(map(digest, sides))
    grant = LinkGrant(f"{id_:016x}", number, tag, parties[0].state.address, sizes, rosters)
    for job in definition.jobs:
        jobs.change(job).write(LinkRecord(definition, tag, number))
    link.instance, link.askers, link.fault = Instance.of(definition, grant), {}, None
    link.timed_out = {}
    for party in parties:
        party.state = replace(party.state, phase=LinkPhase.BUILDING, grant=grant)
        link.instance.holders[party.member] = party
        party.tell(jobs, grant=grant)
