"""Requests from start to end: deadlines, progress, builds and joining again.

Each is a generator that yields a step whenever it needs the outside world. The client carries the
steps out with threads and torch, and the simulation with neither.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from meshkeeper_proto.errors import (
    MeshkeeperError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.protocol.messages import Joined, Outlook, Phase

from .session import Call, Session, Slot
from .states import CallState

ANSWER_SECONDS = 3.0
"""How long past its deadline a request waits to hear who was missing."""
_FIRST_LOG_SECONDS = 3.0
_LONGEST_LOG_PAUSE = 60.0
_SPARE_LOOKS_SECONDS = 5.0
# The coordinator has every group closed once a recovery has lasted 30 s.
_FREED_SECONDS = 35.0
_SHORTEST_HANG_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Wait:
    """Resume when the session has changed, and at `until` at the latest."""

    until: float


@dataclass(frozen=True, slots=True)
class OpenStore:
    """Resume with the address of a rendezvous store that no generation has used."""


@dataclass(frozen=True, slots=True)
class Form:
    """Build the default group, giving up once the session is `broken`. Resume with any error."""

    joined: Joined


@dataclass(frozen=True, slots=True)
class Build:
    """Build a group, giving up once its slot is `spoiled` or `doubted`. Resume with any error."""

    slot: Slot
    tag: str
    instance: str


Result = TypeVar("Result")
Flow = Generator[Wait | OpenStore | Form | Build, Any, Result]


@dataclass(frozen=True, slots=True)
class Patience:
    timeout: float
    clock: Callable[[], float]
    warn: Callable[[str], None]
    unavailable: Callable[[float], MeshkeeperError]
    """The error for so many seconds without a coordinator."""


def join(session: Session, patience: Patience, mesh: str, forms: bool) -> Flow[None]:
    """Join a generation. With `forms`, also build its default group. `Session.stand` follows.

    In an elastic job it may instead end with the worker being a spare.
    """
    deadline = patience.clock() + patience.timeout
    pause = 0.05
    failure: MeshkeeperError | None = None
    unreached = 0  # Generations in a row whose store this worker could not connect to.
    while True:
        is_elastic = session.terms or (session.joined and session.joined.elastic)
        address = (yield OpenStore()) if forms and (session.claim.rank == 0 or is_elastic) else ""
        try:
            if session.claim.spare:
                yield from _await_rank(session, session.join(address, ""), patience)
                deadline = patience.clock() + patience.timeout
            else:
                yield from _complete(session, session.join(address, mesh), patience, deadline)
        except MeshkeeperError as error:
            if failure is None:
                raise
            # Rank 0 came back with a new store, so it lives. If it is missing now, it has given up.
            if unreached > 1 and isinstance(error, MissingRanksError):
                raise failure from failure.__cause__
            raise _with_line(error, f"Before that, an attempt failed: {failure}") from failure
        if session.joined is None or not forms:
            return
        try:
            failure = yield Form(session.joined)
        except BaseException:
            session.park()
            raise
        if failure is None:
            return
        session.park()
        if not isinstance(failure, RankLostError | MissingRanksError):
            raise failure
        if patience.clock() < deadline:
            patience.warn(f"joining {session.claim.job} again: {failure}")
        unreached = unreached + 1 if isinstance(failure.__cause__, OSError) else 0
        if not unreached:  # This worker only sees that another is absent, and not why.
            failure = _with_line(
                failure,
                f"If a rank can't reach rank 0's store at {session.joined.store_address}, set "
                "MESHKEEPER_HOST on rank 0 to an address that all can reach.",
            )
        # A store that nobody can reach must not have generations formed as fast as can be.
        again = min(patience.clock() + pause, deadline)
        pause = min(2 * pause, 2.0)
        while patience.clock() < again:
            yield Wait(again)
        if patience.clock() >= deadline:
            raise failure


def stand_by(session: Session, patience: Patience) -> Flow[None]:
    """Wait until the coordinator knows this spare."""
    deadline = patience.clock() + patience.timeout
    while session.outlook is None:
        if session.refusal:
            raise copy.copy(session.refusal)
        if patience.clock() >= deadline:
            raise patience.unavailable(patience.timeout)
        yield Wait(deadline)


def hung_after(group_timeout: float, join_timeout: float, timed_out: bool) -> float:
    """For how long a recovery waits for a rank that still runs, before that rank counts as hung.

    A rank may be in a long step or save, so it gets the group's timeout. If an operation has timed
    out, it has had that already, and only ranks that are blocked behind it need time to be freed.
    """
    seconds = min(group_timeout, _FREED_SECONDS) if timed_out else group_timeout
    return min(max(seconds, _SHORTEST_HANG_SECONDS), 0.8 * join_timeout)


def take_seat(session: Session, patience: Patience, on_spare: Callable[[], None]) -> Flow[bool]:
    """Join an elastic job's next generation, waiting as a spare if need be. False if it is over."""
    assert session.terms
    patience = replace(patience, timeout=patience.timeout + (session.terms.shrink_after or 0))
    while True:
        if session.claim.spare:
            on_spare()
            if session.outlook is Outlook.FINISHED:
                return False
            if session.outlook is Outlook.FAILED:
                raise _not_needed(session)
        yield from join(session, patience, "", forms=True)
        if session.joined:
            return True


def _not_needed(session: Session) -> RankLostError:
    job = session.claim.job
    if session.origin is None:
        return RankLostError(
            f"two launches of {job} overlap, and this spare can't tell which of them it is for. "
            "Give each launch and its spares a MESHKEEPER_RUN_ID."
        )
    return RankLostError(
        f"{job} has failed or was stopped, so it needs no spare: spares alone make no job, and "
        f"join no later launch. See `meshkeeper events {job}`."
    )


def _await_rank(session: Session, call: Call, patience: Patience) -> Flow[None]:
    """A spare may wait for a month. Only the time without a running job counts as a timeout."""
    deadline = patience.clock() + patience.timeout
    try:
        while call.state is not CallState.ANSWERED:
            now = patience.clock()
            if session.online and session.outlook is Outlook.RUNNING:
                deadline = now + patience.timeout
            elif now >= deadline and not session.online:
                raise patience.unavailable(patience.timeout)
            elif now >= deadline:
                raise MissingRanksError(
                    f"this spare waited {patience.timeout:g} s for {session.claim.job} to run. "
                    "Start its ranks too, and give the spare their MESHKEEPER_RUN_ID, or none."
                )
            yield Wait(min(deadline, now + min(_SPARE_LOOKS_SECONDS, patience.timeout / 10)))
        if call.error:
            raise copy.copy(call.error)
    finally:
        session.finish(call)


def _with_line(error: MeshkeeperError, line: str) -> MeshkeeperError:
    longer = type(error)(f"{error}\n{line}", ranks=error.ranks)
    longer.__cause__ = error.__cause__
    return longer


def look_up(
    session: Session, patience: Patience, name: str, site: str, template: str = ""
) -> Flow[MeshVersion]:
    """The generation's version of a mesh, which is copied from `template` if need be."""
    call = session.ask_mesh(name, None, site, template=template)
    yield from _complete(session, call, patience, patience.clock() + patience.timeout)
    assert call.mesh
    return call.mesh


def acquire(
    session: Session, patience: Patience, identities: Iterable[Identity], mesh: str, site: str
) -> Flow[None]:
    """Make the worker hold all of these groups, building in their order those that it lacks."""
    listed = list(identities)
    if missing := _missing(session, listed):
        call = session.acquire(missing, mesh, site)
        yield from _complete(session, call, patience, patience.clock() + patience.timeout)
    session.hits += len(listed) - len(missing)


def define_and_acquire(
    session: Session,
    patience: Patience,
    name: str,
    definition: Mesh | None,
    identities: Sequence[Identity],
    site: str,
) -> Flow[None]:
    """Both in one round trip, for a worker that has the mesh's definition or knows its pin."""
    missing = _missing(session, identities)
    call = session.ask_mesh(name, definition, site, missing)
    yield from _complete(session, call, patience, patience.clock() + patience.timeout)
    session.hits += len(identities) - len(missing)


def _missing(session: Session, identities: Iterable[Identity]) -> list[Identity]:
    return [identity for identity in dict.fromkeys(identities) if not session.holds(identity.key)]


def _complete(session: Session, call: Call, patience: Patience, deadline: float) -> Flow[None]:
    started = patience.clock()
    # In a huge job a wait is normal, and every rank's inquiry would only lengthen it.
    log_pause = _FIRST_LOG_SECONDS + session.claim.world_size / 2000
    next_log = started + log_pause
    build_error: MeshkeeperError | None = None
    try:
        while call.granted or call.state is not CallState.ANSWERED:
            now = patience.clock()
            if call.granted:
                # Even after an error, since the other members are building it too.
                error = yield from _build(session, call)
                build_error = build_error or error
                started = patience.clock()
                next_log = started + log_pause
                if call.state is CallState.PENDING:
                    deadline = started + (0 if build_error else patience.timeout)
            elif call.state is CallState.WITHDRAWN and (now >= deadline or not session.online):
                raise build_error or patience.unavailable(patience.timeout)
            elif now >= deadline:
                session.withdraw(call)
                deadline = now + ANSWER_SECONDS
            elif call.explanation:
                patience.warn(f"after {now - started:.0f} s, {call.explanation}")
                call.explanation = ""
            elif now >= next_log:
                if session.online:
                    session.inquire(call)
                else:
                    patience.warn(f"still trying: {patience.unavailable(round(now - started))}")
                log_pause = min(2 * log_pause, max(log_pause, _LONGEST_LOG_PAUSE))
                next_log = now + log_pause
            else:
                yield Wait(min(deadline, next_log))
        if failure := build_error or call.error:
            # The session may keep it, and must not keep a traceback's frames with it.
            raise failure if failure.__cause__ else copy.copy(failure)
    finally:
        session.finish(call)


def _build(session: Session, call: Call) -> Flow[MeshkeeperError | None]:
    slot, tag = call.granted[0]
    assert session.joined
    instance = f"{session.joined.generation}/{tag}/{slot.consumed - 1}"
    error: MeshkeeperError | None = slot.spoiled or (yield Build(slot, tag, instance))
    call.granted.popleft()
    if error:
        reason = str(error.__cause__ or error)
        if isinstance(error, RankLostError | MissingRanksError):
            reason = f"{type(error).__name__}: {error}"
        session.set_phase(slot, Phase.FAILED, reason.partition("\n")[0][:300], error.ranks)
        session.flush_report()
    else:
        session.set_phase(slot, Phase.LIVE)
    return error
