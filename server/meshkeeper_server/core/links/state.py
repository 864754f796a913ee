"""Soft state: what the members of a link have said. They say it again after each Hello."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.link import LinkDefinition, Member
from meshkeeper_proto.protocol.links import LinkGrant, LinkNews, LinkState

from ..durable import LinkRecord
from ..events import EventKind
from ..facts.link_status import LinkAsk
from ..state import Job, Worker


@dataclass(frozen=True, slots=True)
class Directory:
    """The jobs, as a link's rules reach them during one event."""

    now: float
    find: Callable[[str], Job | None]
    """To read a job, if it is in use or stored."""
    change: Callable[[str], Job]

    def seat(self, member: Member) -> Worker | None:
        job, rank = self.find(member[0]), member[1]
        seats = job.generation.seats if job and job.generation else []
        return seats[rank] if rank < len(seats) else None

    def world_size(self, name: str) -> int:
        """0 for a job that isn't running."""
        job = self.find(name)
        return len(job.generation.seats) if job and job.generation else 0

    def record(self, definition: LinkDefinition) -> LinkRecord | None:
        """Each job stores a copy. They differ only if a job was imported without the others."""
        jobs = filter(None, map(self.find, definition.jobs))
        copies = filter(None, (job.record.links.get(definition.key) for job in jobs))
        return max(copies, key=lambda record: record.instances, default=None)


@dataclass(eq=False, slots=True)
class Party:
    """A worker that asks for a link, or holds an instance of it."""

    member: Member
    worker: int
    epoch: int
    """Of the Hello that its state followed. A later Hello makes the state void."""
    state: LinkState
    since: float

    @property
    def ask(self) -> LinkAsk:
        return LinkAsk(self.member, self.state.definition, self.state.site)

    def seat(self, jobs: Directory) -> Worker | None:
        """None once its state is void, or another worker has its rank."""
        seat = jobs.seat(self.member)
        return seat if seat and (seat.id, seat.epoch) == (self.worker, self.epoch) else None

    def may_see(self, jobs: Directory) -> Container[str] | None:
        seat = self.seat(jobs)
        return seat.stream.scope if seat and seat.stream else ()

    def tell(
        self,
        jobs: Directory,
        *,
        grant: LinkGrant | None = None,
        waiting: str = "",
        ended: str = "",
        lost: tuple[int, ...] = (),
    ) -> None:
        if seat := self.seat(jobs):
            key, request = self.state.definition.key, self.state.request
            news = LinkNews(key, request, grant, None, waiting, ended, lost)
            jobs.change(self.member[0]).send(seat, news)

    def refuse(self, jobs: Directory, error: MeshkeeperError) -> None:
        if seat := self.seat(jobs):
            refuse(jobs.change(self.member[0]), seat, self.state, error)


def refuse(job: Job, worker: Worker, state: LinkState, error: MeshkeeperError) -> None:
    job.send(worker, LinkNews(state.definition.key, state.request, error=error))
    job.note_error(error)
    job.note(EventKind.REFUSED, worker=worker.claim, error=error)


@dataclass(eq=False, slots=True)
class Instance:
    definition: LinkDefinition
    grant: LinkGrant
    places: dict[Member, int]
    """Each member's rank in the group."""
    holders: dict[Member, Party] = field(default_factory=dict)
    has_stood: bool = False
    is_announced: bool = False
    lost: tuple[int, ...] = ()
    """The places that the holders were last told are lost."""

    @staticmethod
    def of(definition: LinkDefinition, grant: LinkGrant) -> Instance:
        members = definition.members(grant.sizes)
        return Instance(definition, grant, {member: i for i, member in enumerate(members)})


@dataclass(eq=False, slots=True)
class LinkFault:
    """An error that members also get if they come late, once each, so that none is left waiting."""

    error: MeshkeeperError
    until: float
    definitions: dict[str, LinkDefinition]
    """By job: what it must ask for, to be given the error."""
    generations: dict[str, int]
    """Of the jobs that were at fault. Once one of them has restarted, the error is out of date."""
    told: set[int]


@dataclass(eq=False, slots=True)
class Link:
    askers: dict[Member, Party] = field(default_factory=dict)
    """Oldest first. They all have one definition."""
    instance: Instance | None = None
    fault: LinkFault | None = None
    timed_out: dict[Member, Party] = field(default_factory=dict)
    """Members that asked and gave up. They are no cause of the others' wait."""
    kept_until: float = 0.0
    """The link remembers those members until then, even if nobody asks for it."""

    @property
    def first_asker(self) -> Party | None:
        return next(iter(self.askers.values()), None)

    @property
    def definition(self) -> LinkDefinition | None:
        """None if nobody asks for it or holds it."""
        if self.instance:
            return self.instance.definition
        return first.state.definition if (first := self.first_asker) else None


def digest(numbers: Iterable[int]) -> int:
    packed = b"".join(struct.pack("<Q", number) for number in numbers)
    return int.from_bytes(hashlib.sha256(packed).digest()[:8], "little")
