"""The two messages about links, and their encoding. `v1/meshkeeper.proto` documents the fields."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import InvalidMeshError, MeshkeeperError, error_of_kind
from ..model.link import LinkDefinition, LinkSide, check_job_count, check_member_count
from ..model.text import check_label, check_link_name, printable
from ..v1 import meshkeeper_pb2 as pb
from . import codec


class LinkPhase(enum.IntEnum):
    ASKING = 1
    BUILDING = 2
    LIVE = 3
    RELEASED = 4
    FAILED = 5
    TIMED_OUT = 6

    @property
    def is_final(self) -> bool:
        return self >= LinkPhase.RELEASED


@dataclass(frozen=True, slots=True)
class LinkGrant:
    """One instance of a link."""

    id: str
    number: int
    tag: str
    address: str
    sizes: tuple[int, ...]
    rosters: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LinkState:
    definition: LinkDefinition
    request: int
    phase: LinkPhase
    site: str = ""
    address: str = ""
    grant: LinkGrant | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True)
class LinkNews:
    """With nothing but `key` and `request`, it says that the state was heard, and all is well."""

    key: str
    request: int
    grant: LinkGrant | None = None
    error: MeshkeeperError | None = None
    waiting: str = ""
    ended: str = ""
    lost: tuple[int, ...] = ()


_PHASES = {int(phase): phase for phase in LinkPhase}


def write_definition(definition: LinkDefinition) -> pb.LinkDefinition:
    sides = [
        pb.LinkSide(job=side.job, ranks=codec.write_ranks(side.ranks) if side.ranks else None)
        for side in definition.sides
    ]
    return pb.LinkDefinition(name=definition.name, sides=sides, backend=definition.backend)


def read_definition(message: pb.LinkDefinition) -> LinkDefinition:
    name = check_link_name(message.name)
    check_job_count(name, len(message.sides))
    check_member_count(name, sum(codec.count_listed(s.ranks) for s in message.sides))
    sides = tuple(
        LinkSide(side.job, codec.read_ranks(side.ranks) if side.HasField("ranks") else None)
        for side in message.sides
    )
    return LinkDefinition(name, sides, message.backend)


def write_state(state: LinkState) -> pb.LinkState:
    return pb.LinkState(
        definition=write_definition(state.definition),
        request=state.request,
        phase=pb.LinkPhase.ValueType(state.phase),
        site=state.site,
        address=state.address,
        grant=_write_grant(state.grant) if state.grant else None,
        reason=printable(state.reason),
    )


def read_state(
    message: pb.LinkState, read: Callable[[pb.LinkDefinition], LinkDefinition] = read_definition
) -> LinkState | None:
    """None in a phase that only a newer release knows."""
    if message.phase not in _PHASES:
        return None
    definition, phase = read(message.definition), _PHASES[message.phase]
    grant = _read_grant(message.grant) if message.HasField("grant") else None
    if grant:
        _check_grant(definition, grant)
    elif phase in (LinkPhase.BUILDING, LinkPhase.LIVE):
        raise InvalidMeshError(f"a member holds link {definition.name}, but names no instance")
    site, address = printable(message.site), printable(message.address)
    return LinkState(
        definition, message.request, phase, site, address, grant, printable(message.reason)
    )


def write_news(news: LinkNews) -> pb.LinkNews:
    message = pb.LinkNews(
        key=news.key,
        request=news.request,
        grant=_write_grant(news.grant) if news.grant else None,
        waiting=news.waiting,
        ended=news.ended,
        lost=codec.write_some_ranks(news.lost),
    )
    if error := news.error:
        ranks = codec.write_some_ranks(error.ranks)
        message.error.CopyFrom(pb.Error(kind=type(error).__name__, message=str(error), ranks=ranks))
    return message


def read_news(message: pb.LinkNews) -> LinkNews:
    error = None
    if message.HasField("error"):
        ranks = codec.read_some_ranks(message.error.ranks)
        error = error_of_kind(message.error.kind, message.error.message, ranks)
    return LinkNews(
        message.key,
        message.request,
        _read_grant(message.grant) if message.HasField("grant") else None,
        error,
        message.waiting,
        message.ended,
        tuple(codec.read_some_ranks(message.lost)),
    )


def _write_grant(grant: LinkGrant) -> pb.LinkGrant:
    return pb.LinkGrant(
        id=grant.id,
        number=grant.number,
        tag=grant.tag,
        address=grant.address,
        sizes=grant.sizes,
        rosters=grant.rosters,
    )


def _read_grant(grant: pb.LinkGrant) -> LinkGrant:
    id_, tag = check_label("the instance", grant.id), check_label("the tag", grant.tag)
    sizes, rosters = tuple(grant.sizes), tuple(grant.rosters)
    return LinkGrant(id_, grant.number, tag, printable(grant.address), sizes, rosters)


def _check_grant(definition: LinkDefinition, grant: LinkGrant) -> None:
    if not len(definition.sides) == len(grant.sizes) == len(grant.rosters):
        raise InvalidMeshError(f"an instance of link {definition.name} doesn't fit its mapping")
    check_member_count(definition.name, sum(grant.sizes))
