"""Says what a link waits for, and what became of it.

All jobs of a link read these, whatever their tokens. So they name ranks, but no host or process.
"""

from __future__ import annotations

from collections.abc import Iterable

from meshkeeper_proto.errors import (
    GroupMismatchError,
    InvalidMeshError,
    MeshkeeperError,
    MissingRanksError,
)
from meshkeeper_proto.limits import MAX_LINKS_PER_WORKER, MAX_RANKS_PER_ERROR
from meshkeeper_proto.model.link import Member, name_member
from meshkeeper_proto.model.ranks import name_ranks

from ..facts.link_status import LinkAsk, LinkChange, LinkWait, MissingSide

SUPERSEDED = "a newer instance has taken its place"


def members(some: Iterable[Member]) -> str:
    by_job: dict[str, list[int]] = {}
    for job, rank in some:
        by_job.setdefault(job, []).append(rank)
    return " and ".join(f"{name_ranks(ranks)} of {job}" for job, ranks in by_job.items())


def asks_anew(member: Member) -> str:
    return f"{name_member(member)} has asked for a new instance"


def let_go(member: Member) -> str:
    return f"{name_member(member)} has let go of it"


def has_changed(job: str) -> str:
    return f"{job} has restarted, changed its size, or replaced or evicted a member"


def change(link: LinkChange) -> str:
    """One line, to follow the job's name."""
    name = f"link {link.definition.name} {link.definition.mapping}"
    return f"lost {name}: {link.reason}" if link.reason else f"built {name}"


def progress(wait: LinkWait) -> str:
    return f"link {wait.first.definition.name} waits for {_awaited(wait)}"


def timed_out(ask: LinkAsk, seconds: float, wait: LinkWait | None) -> MeshkeeperError:
    awaited = _awaited(wait) if wait else "its members; the last of them came too late."
    return MissingRanksError(
        f"link {ask.definition.name} waited {seconds:.0f} s for {awaited}\n"
        "Every member must call link, with the same name and mapping. See `meshkeeper get links`.",
        ranks=wait.culprits[:MAX_RANKS_PER_ERROR] if wait else (),
    )


def mismatch(first: LinkAsk, second: LinkAsk, first_holds_it: bool = False) -> MeshkeeperError:
    advice = "Every side must pass the same ranks in the same order, and have the same backend."
    return GroupMismatchError(
        f"there are two mappings of link {first.definition.name}:\n"
        f"  {_asked(first, 'holds' if first_holds_it else 'asks for')}\n"
        f"  {_asked(second, 'asks for')}\n"
        f"{advice}{' To change a link, its members release it first.' * first_holds_it}",
        ranks=[first.member[1], second.member[1]],
    )


def no_member(ask: LinkAsk) -> MeshkeeperError:
    definition = ask.definition
    return InvalidMeshError(
        f"{name_member(ask.member)} is no member of link {definition.name} {definition.mapping}"
    )


def too_many(ask: LinkAsk) -> MeshkeeperError:
    return InvalidMeshError(
        f"{name_member(ask.member)} can't have link {ask.definition.name}: "
        f"a worker is limited to {MAX_LINKS_PER_WORKER} links at a time"
    )


def _asked(ask: LinkAsk, verb: str) -> str:
    return f"{name_member(ask.member)} {verb} {ask.definition}, at {ask.site}"


def _awaited(wait: LinkWait) -> str:
    jobs = ", ".join(side.job for side in wait.missing) or "its members"
    lines = list(map(_missing, wait.missing))
    if wait.timed_out:
        lines.append(f"{members(wait.timed_out)} asked for it, and timed out")
    lines.append(_asked(wait.first, "was the first to ask for"))
    return "\n  ".join([f"{jobs}.", *lines])


def _missing(side: MissingSide) -> str:
    if side.is_running is None:
        return f"{side.job} has not asked for it, or is not running"
    if not side.is_running:
        return f"{side.job} is not running"
    away = f"; lost, away or recovering: {name_ranks(side.away)}" if side.away else ""
    return f"{name_ranks(side.ranks)} of {side.job} did not ask for it{away}"
