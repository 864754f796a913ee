"""A request for a link, from start to end. Like those in `requests`, it yields steps."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from meshkeeper_proto.errors import (
    InvalidMeshError,
    MeshkeeperError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.model.link import LinkDefinition, outside_world
from meshkeeper_proto.protocol.links import LinkPhase
from meshkeeper_proto.protocol.messages import Claim

from .link_slots import LinkSlot
from .requests import ANSWER_SECONDS, Patience, Wait
from .session import Session
from .states import Footing

_FIRST_LOG_SECONDS = 3.0
_LONGEST_LOG_PAUSE = 60.0
_LEAST_BUILD_SECONDS = 5.0
_FAILURES_THAT_PERSIST = 3


@dataclass(frozen=True, slots=True)
class Listen:
    """Resume with a fresh address, at which the other members can reach this one."""


@dataclass(frozen=True, slots=True)
class Connect:
    """Build the slot's instance with its other members. Resume with a `Setback`, or None."""

    slot: LinkSlot
    claim: Claim
    until: float


@dataclass(frozen=True, slots=True)
class Setback:
    reason: str
    is_failure: bool
    """False if a member only gave up, which it may do any number of times."""


LinkFlow = Generator[Wait | Listen | Connect, Any, bool]


def is_member(session: Session, definition: LinkDefinition, site: str) -> bool:
    """Raises if the mapping doesn't fit this worker's job."""
    claim = session.claim
    side = definition.side(claim.job)
    if side is None:
        raise InvalidMeshError(
            f"this process belongs to {claim.job}, which the mapping of link {definition.name} "
            f"doesn't name: {definition.mapping}. Only the jobs that it names can call link."
        )
    if not side.fits(claim.world_size):
        # The other jobs can't see that, and would wait. The coordinator tells them.
        session.links.set_phase(session.links.ask(definition, site, ""), LinkPhase.RELEASED)
        raise outside_world(definition.name, side, claim.world_size)
    return claim.rank in side.among(claim.world_size)


def obtain(session: Session, patience: Patience, definition: LinkDefinition, site: str) -> LinkFlow:
    """Ask and build until an instance stands. Returns False if this worker is no member."""
    deadline = patience.clock() + patience.timeout
    setback: Setback | None = None
    failures: list[tuple[int, ...]] = []  # Who took part in each build that failed.
    while True:
        while session.footing is not Footing.RUNNING:
            if patience.clock() >= deadline:
                raise RankLostError(
                    f"link {definition.name} waited {patience.timeout:g} s for the recovery of "
                    f"{session.claim.job}, which hasn't finished"
                )
            yield Wait(deadline)
        if not is_member(session, definition, site):
            return False
        claim, joined, first = session.claim, session.joined, definition.sides[0]
        is_hub = (claim.job, claim.rank) == (first.job, first.among(claim.world_size)[0])
        address = (yield Listen()) if is_hub else ""
        if session.joined is not joined or session.footing is not Footing.RUNNING:
            continue
        slot, stands = session.links.ask(definition, site, address), False
        try:
            yield from _await_grant(session, patience, slot, deadline, setback)
            if (grant := slot.state.grant) is None:
                continue
            until = max(deadline, patience.clock() + _LEAST_BUILD_SECONDS)
            setback = yield Connect(slot, claim, until)
            if stands := setback is None:
                session.links.set_phase(slot, LinkPhase.LIVE)
                return True
        finally:
            if not stands:
                session.links.set_phase(slot, LinkPhase.RELEASED)
        assert setback
        failures += [grant.rosters] * setback.is_failure
        # A lost member comes back as another worker. If the same ones keep failing, none was lost.
        persists = failures.count(grant.rosters) >= _FAILURES_THAT_PERSIST
        if persists or patience.clock() >= deadline:
            kind = MeshkeeperError if persists else MissingRanksError
            raise kind(f"link {definition.name} can't be built: {setback.reason}")
        patience.warn(f"asking for link {definition.name} again: {setback.reason}")
        # Long enough for the coordinator to notice a death, which it does when the stream ends.
        again = min(patience.clock() + 0.3 * failures.count(grant.rosters), deadline)
        while patience.clock() < again:
            yield Wait(again)


def _await_grant(
    session: Session, patience: Patience, slot: LinkSlot, deadline: float, last: Setback | None
) -> Generator[Wait, Any, None]:
    """Returns without a grant if the job begins to recover, after which its ranks may differ."""
    joined, pause = session.joined, _FIRST_LOG_SECONDS
    next_log = patience.clock() + pause
    while not (slot.state.grant or slot.error):
        if session.joined is not joined or session.footing is not Footing.RUNNING:
            return
        now = patience.clock()
        if now >= deadline:
            session.links.set_phase(slot, LinkPhase.TIMED_OUT)
            if not session.online or now >= deadline + ANSWER_SECONDS:
                raise patience.unavailable(patience.timeout)
        elif now >= next_log:
            session.links.inquire(slot)
            pause = min(2 * pause, _LONGEST_LOG_PAUSE)
            next_log = now + pause
        if slot.explanation:
            patience.warn(slot.explanation)
            slot.explanation = ""
        yield Wait(min(next_log, deadline) if now < deadline else deadline + ANSWER_SECONDS)
    if error := slot.error:
        before = f"\nBefore that, a build failed: {last.reason}" if last else ""
        raise type(error)(f"{error}{before}", ranks=error.ranks)
