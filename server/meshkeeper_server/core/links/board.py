"""All links: routes each member's message to its link, and describes them."""

from __future__ import annotations

from collections.abc import Container, Iterable

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.limits import MAX_LINKS_PER_WORKER
from meshkeeper_proto.model.link import LinkDefinition
from meshkeeper_proto.protocol.links import LinkPhase, LinkState

from ..durable import DropLink, JobRecord
from ..facts.link_status import LinkCondition, LinkStatus
from ..state import Job, Worker
from ..wording import errors
from ..wording import links as wording
from . import forming, standing
from .state import Directory, Instance, Link, Party, refuse

_REVIEW_SECONDS = 0.2
_TIMEOUT_MEMORY_SECONDS = 60.0


class LinkBoard:
    def __init__(self) -> None:
        self._links: dict[str, Link] = {}
        """By key: those that somebody asks for or holds."""
        self._keys: dict[tuple[str, int], set[str]] = {}
        """By job and worker: the links that it has asked for and not let go of."""
        self._awaited: dict[str, list[Link]] = {}
        """By job: the links that its workers asked for, as of the last review."""
        self._next_review = 0.0

    def on_state(self, jobs: Directory, job: Job, worker: Worker, state: LinkState) -> None:
        key, is_asking = state.definition.key, state.phase is LinkPhase.ASKING
        party = Party((job.name, worker.claim.rank), worker.id, worker.epoch, state, jobs.now)
        keys = self._keys.setdefault((job.name, worker.id), set())
        error: MeshkeeperError | None = None
        if worker.generation is None:
            error = errors.dismissed(worker.claim, job.generation_number, should_exit=False)
        elif state.definition.side(job.name) is None:
            error = wording.no_member(party.ask)
        elif key not in keys and len(keys) >= MAX_LINKS_PER_WORKER:
            error = wording.too_many(party.ask)
        if error:
            if is_asking:
                refuse(job, worker, state, error)
            return
        (keys.discard if state.phase.is_final else keys.add)(key)
        _route(jobs, self._links.setdefault(key, Link()), party)

    def on_tick(self, jobs: Directory) -> None:
        if jobs.now < self._next_review:
            return
        self._next_review = jobs.now + _REVIEW_SECONDS
        self._keys, self._awaited = {}, {}
        for key, link in list(self._links.items()):
            try:
                if link.instance:
                    standing.review(jobs, link, link.instance)
                forming.review(jobs, link)
            except Exception as bug:
                _start_afresh(jobs, self._links.pop(key), bug)
                continue
            parties = _parties(link)
            for party in parties:
                self._keys.setdefault((party.member[0], party.worker), set()).add(key)
            for name in {name for name, _ in link.askers}:
                self._awaited.setdefault(name, []).append(link)
            is_remembered = link.fault or jobs.now < link.kept_until
            if not (is_remembered or any(_is_there(jobs, party) for party in parties)):
                del self._links[key]

    def awaited_by(self, job: str) -> list[Link]:
        """A link whose askers have left since the last review may still be among them."""
        return self._awaited.get(job, [])

    def instance(self, key: str) -> Instance | None:
        link = self._links.get(key)
        return link.instance if link else None

    @property
    def jobs(self) -> set[str]:
        """Those that are named by a link that is held or awaited."""
        definitions = filter(None, (link.definition for link in self._links.values()))
        return {job for definition in definitions for job in definition.jobs}

    def statuses(
        self, jobs: Directory, records: Iterable[JobRecord], scope: Container[str] | None
    ) -> list[LinkStatus]:
        """Of the links that name one of these jobs, as a reader with this scope may see them."""
        by_name = {record.name: record for record in records}
        found = {k: s.definition for record in by_name.values() for k, s in record.links.items()}
        for key, link in self._links.items():
            if (definition := link.definition) and not by_name.keys().isdisjoint(definition.jobs):
                found[key] = definition
        definitions = sorted(found.values(), key=lambda each: (each.name, sorted(each.jobs)))
        return [_status(jobs, self._links.get(d.key) or Link(), d, scope) for d in definitions]


def forget_links_of(jobs: Directory, record: JobRecord) -> None:
    """A job is being deleted, so the other jobs of its links drop their copies."""
    for key, stored in list(record.links.items()):
        for other in filter(None, map(jobs.find, stored.definition.jobs)):
            if key in other.record.links:
                jobs.change(other.name).write(DropLink(key))


def _route(jobs: Directory, link: Link, party: Party) -> None:
    state, member = party.state, party.member
    holders = link.instance.holders if link.instance else {}
    known = link.askers.get(member) or holders.get(member)
    if known and (known.worker, known.epoch) != (party.worker, party.epoch):
        known = None
    if known and known.state.request > state.request:
        return  # It was delayed, on its way through a sidecar.
    if known and known.state.request == state.request:
        party.since = known.since
        if state.phase is LinkPhase.ASKING:  # It wants to know why it waits.
            if wait := forming.wait_of(jobs, link, party.may_see(jobs)):
                party.tell(jobs, waiting=wording.progress(wait))
            return
    if state.phase is LinkPhase.TIMED_OUT:
        wait = forming.wait_of(jobs, link, party.may_see(jobs))
        party.refuse(jobs, wording.timed_out(party.ask, jobs.now - party.since, wait))
        link.timed_out[member], link.kept_until = party, jobs.now + _TIMEOUT_MEMORY_SECONDS
    link.askers.pop(member, None)
    if state.phase is LinkPhase.ASKING:
        forming.on_ask(jobs, link, party)
    elif state.phase.is_final:
        standing.on_leave(jobs, link, party)
    else:
        standing.on_hold(jobs, link, party)


def _parties(link: Link) -> list[Party]:
    return [*link.askers.values(), *(link.instance.holders.values() if link.instance else ())]


def _is_there(jobs: Directory, party: Party) -> bool:
    seat = party.seat(jobs)
    return seat is not None and seat.alive


def _start_afresh(jobs: Directory, link: Link, bug: Exception) -> None:
    """A bug that one link meets must not stop the others. Its members can rebuild its state."""
    for party in _parties(link):
        effects, seat = jobs.change(party.member[0]).effects, party.seat(jobs)
        effects.bug = bug
        if seat and seat.stream:
            effects.to_reconnect.add(seat.stream)


def _status(
    jobs: Directory, link: Link, definition: LinkDefinition, scope: Container[str] | None
) -> LinkStatus:
    stored, instance = jobs.record(definition), link.instance
    condition = LinkCondition.WAITING if link.askers else LinkCondition.IDLE
    if instance:
        condition = LinkCondition.LIVE if instance.has_stood else LinkCondition.BUILDING
    return LinkStatus(
        definition,
        stored.tag if stored else definition.key,
        condition,
        stored.instances if stored else 0,
        len(instance.places) if instance else 0,
        forming.wait_of(jobs, link, scope),
        frozenset(job for job, _ in link.askers),
    )
