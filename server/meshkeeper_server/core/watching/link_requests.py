"""Adds to a scene the waits of ranks that have asked for a link, which lead into other jobs.

Only what the coordinator knows is used, so no other job is probed. That is enough to find a member
that doesn't ask, and members that ask for two links in opposite orders.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.model.link import Member
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation, Position

from ..facts.diagnosis import LINK, Cause, Numbering
from ..facts.lifecycle import Presence
from ..facts.link_status import LinkWait
from ..links import forming
from ..links.board import LinkBoard
from ..links.state import Directory, Link
from .wait_graph import Absence, KnownWait, Scene

_GONE = {Presence.LOST: Cause.LOST, Presence.LEFT: Cause.LEFT}


def add_to(
    scene: Scene,
    sizes: Mapping[str, int],
    jobs: Directory,
    board: LinkBoard,
    scope: Container[str] | None,
) -> tuple[Scene, Numbering]:
    """`sizes` has the jobs that the scene has already, in the order of their ranks' numbers."""
    own = next(iter(sizes))
    requests = list(_requests(own, jobs, board, scope))
    all_sizes = dict(sizes)
    for link, _, awaited in requests:
        for job, rank in (*link.askers, *awaited):
            if job not in sizes:
                all_sizes[job] = max(all_sizes.get(job, 0), rank + 1)
    if sum(all_sizes.values()) > MAX_WORLD_SIZE:
        requests, all_sizes = [], dict(sizes)
    firsts, total = {}, 0
    for job, size in all_sizes.items():
        firsts[job], total = total, total + size

    def numbers(members: Mapping[Member, object]) -> list[int]:
        return sorted(firsts[job] + rank for job, rank in members if rank < all_sizes[job])

    waits, absences = list(scene.known_waits), dict(scene.absences)
    for link, wait, awaited in requests:
        definition = wait.first.definition
        group = Position(definition.key, f"link {definition.name}", Ranks.of([0]), 0)
        operation, since = Operation(LINK, 0, site=wait.first.site), jobs.now - wait.seconds
        # A job that hasn't asked and isn't known to run may just be starting.
        is_at_start = not all(side.is_running for side in wait.missing)
        ranks = numbers(link.askers), numbers(awaited)
        waits.append(KnownWait(group, operation, since, *ranks, is_at_start))
        for (job, rank), cause in awaited.items():
            if job not in sizes:
                absences[firsts[job] + rank] = Absence(cause, jobs.now)
    numbering = Numbering(tuple(firsts.items()) if len(firsts) > 1 else ())
    return replace(scene, known_waits=waits, absences=absences), numbering


def _requests(
    own: str, jobs: Directory, board: LinkBoard, scope: Container[str] | None
) -> Iterator[tuple[Link, LinkWait, dict[Member, Cause]]]:
    """The links that the job asks for, and then those that the members it waits for ask for."""
    links = list(board.awaited_by(own))
    for link in links:
        if (wait := forming.wait_of(jobs, link, scope)) is None:
            continue
        awaited = _awaited(jobs, wait)
        yield link, wait, awaited
        for job in dict.fromkeys(job for job, _ in awaited):
            for other in board.awaited_by(job):
                names_us = other.definition is not None and own in other.definition.jobs
                may_see = names_us or scope is None or job in scope
                if may_see and other not in links and not awaited.keys().isdisjoint(other.askers):
                    links.append(other)


def _awaited(jobs: Directory, wait: LinkWait) -> dict[Member, Cause]:
    def cause(member: Member) -> Cause:
        seat = jobs.seat(member)
        return _GONE.get(seat.presence, Cause.FOREIGN) if seat else Cause.NOT_RUNNING

    if not wait.missing:
        return {member: cause(member) for member in wait.timed_out}
    return {
        # Rank 0 stands for a job whose size isn't known.
        (side.job, rank): Cause.FOREIGN if side.is_running is None else cause((side.job, rank))
        for side in wait.missing
        for rank in side.ranks or (0,)
    }
