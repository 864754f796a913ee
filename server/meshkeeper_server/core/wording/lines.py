"""Says who waits for whom and what has happened, in errors, in logs and for `describe`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.ranks import name_ascending
from meshkeeper_proto.protocol.messages import Claim, Terms

from ..events import Event, EventKind
from ..facts.diagnosis import Ending
from ..facts.job_status import (
    Absentee,
    Ask,
    GroupWait,
    JobStatus,
    JoinWait,
    Launch,
    LaunchStatus,
    Loss,
    RankWait,
    Sample,
)
from ..facts.lifecycle import Presence
from . import links, verdicts

Item = TypeVar("Item")

_ABSENCES = {
    Presence.LOST: "was lost",
    Presence.LEFT: "has left the job",
    Presence.DISCONNECTED: "is disconnected",
}


def who(worker: Claim) -> str:
    return f"rank {worker.rank} ({worker.host}, pid {worker.pid})"


def paragraph(headline: str, details: Iterable[str]) -> str:
    return "\n".join([headline, *(f"  {line}" for line in details)])


def listed(items: Sample[Item], line: Callable[[Item], str]) -> list[str]:
    more = items.total - len(items.first)
    return [*map(line, items.first), *([f"and {more} more"] if more else [])]


def with_kind(error: MeshkeeperError) -> str:
    return f"{type(error).__name__}: {error}"


# ---- Waits


def waits(status: JobStatus) -> list[str]:
    """One paragraph for each thing that the job waits for."""
    joins = listed(status.join_waits, lambda wait: progress(status.name, wait))
    return joins + listed(status.group_waits, lambda wait: progress(status.name, wait))


def progress(job: str, wait: GroupWait | JoinWait | RankWait) -> str:
    if isinstance(wait, RankWait):
        headline = f"{job} waits for {who(wait.rival)} to go: this process claims the same rank"
        return paragraph(headline, running_launch(wait))
    return f"{job} waits for {awaited(wait)}"


def awaited(wait: GroupWait | JoinWait) -> str:
    """To follow "waits for"."""
    if isinstance(wait, JoinWait):
        return _join(wait)
    size = wait.identity.ranks.size
    lines = listed(wait.missing, doing)
    lines += (f"behind that, {doing(absentee)}" for absentee in wait.behind)
    headline = f"{wait.identity}; {size - wait.missing.total} of {size} asked for it."
    return paragraph(headline, lines + first_asked(wait.first_ask))


def first_asked(ask: Ask | None) -> list[str]:
    return [f"first asked by rank {ask.worker.rank} at {ask.site}"] if ask else []


def doing(absentee: Absentee) -> str:
    if absentee.presence in _ABSENCES:
        what = _ABSENCES[absentee.presence]
    elif absentee.stage.is_recovering:
        what = "has called recover()"
    elif absentee.stage.is_parked:
        what = "has gone back to join again"
    elif ask := absentee.asks:
        what = f"waits for {ask.identity}, asked at {ask.site}"
    elif absentee.gave_up_on:
        identity, error = absentee.gave_up_on
        what = f"gave up on {identity}, with a {type(error).__name__}"
    elif absentee.still_holds_it:
        what = "still holds the group from before; every member must release it"
    else:
        what = "is connected but has not asked"
    return f"{who(absentee.worker)} {what}"


def running_launch(wait: JoinWait | RankWait) -> list[str]:
    if (running := wait.running_launch) is None:
        return []
    where = f"{name_ascending(running.ranks)} on {_hosts(running)}"
    difference = _difference(running.launch, wait.launch)
    return [f"another launch still runs, as {where}; it came {difference}"]


def _join(wait: JoinWait) -> str:
    def pairs(items: Sample[tuple[Claim, Claim]], form: str) -> list[str]:
        return listed(items, lambda pair: form.format(*map(who, pair)))

    lines = [f"{name_ascending(wait.missing)} did not join"] if wait.missing else []
    lines += running_launch(wait) or [
        *listed(wait.old_seats, lambda seat: _old_seat(wait, seat)),
        *pairs(wait.held, "{} waits for its rank: {} still has it"),
    ]
    lines += pairs(wait.contested, "{} and {} claim the same rank")
    lines += pairs(wait.split_nodes, "{} and {} come from two torchruns for one node")
    lines += listed(wait.other_lobbies, lambda other: _other_lobby(other, wait.launch))
    if wait.missing and wait.terms:
        lines.append(_why_no_smaller(wait, wait.terms))
    lines.append(f"first to join was {who(wait.first)}")
    size = wait.launch.world_size
    return paragraph(f"its workers to join; {size - len(wait.missing)} of {size} came.", lines)


def _why_no_smaller(wait: JoinWait, terms: Terms) -> str:
    ready = f"spares that are ready: {wait.spares}"
    left = wait.launch.world_size - len(wait.missing) + wait.spares
    if terms.shrink_after is None:
        return f"{ready}; the job doesn't shrink, since shrink_after is not set"
    if left < terms.min_world_size:
        return (
            f"{ready}; the job can't shrink: a world of {left} is below "
            f"min_world_size={terms.min_world_size}"
        )
    return (
        f"{ready}; the job shrinks after {terms.shrink_after:g} s, by whole slices, but not below "
        f"min_world_size={terms.min_world_size}"
    )


def _old_seat(wait: JoinWait, seat: Absentee) -> str:
    if seat.presence is not Presence.CONNECTED:
        return f"{doing(seat)}, and no replacement has come"
    still = f"{who(seat.worker)} still runs in generation {wait.generation}"
    return f"{still} and has not called recover()" if wait.in_recovery else still


def _other_lobby(other: LaunchStatus, ours: Launch) -> str:
    came = (
        f"{name_ascending(other.ranks)} came {_difference(other.launch, ours)}, on {_hosts(other)}"
    )
    return f"{came}, and gave up" if other.gave_up else came


def _hosts(workers: LaunchStatus) -> str:
    return ", ".join(listed(workers.hosts, str))


def _difference(theirs: Launch, ours: Launch) -> str:
    if theirs.release != ours.release:
        return f"with Meshkeeper {theirs.release}, not {ours.release}"
    if theirs.world_size != ours.world_size:
        return f"with a world size of {theirs.world_size}, not {ours.world_size}"
    if theirs.run_id != ours.run_id:
        return f"with MESHKEEPER_RUN_ID {theirs.run_id!r}, not {ours.run_id!r}"
    ids = [repr(launch.launch_id) if launch.launch_id else "none" for launch in (theirs, ours)]
    return "with the launch id {}, not {}".format(*ids)


# ---- What has happened


def recovery(status: JobStatus) -> str:
    if (state := status.recovery) is None:
        return ""
    ranks = {
        "parked": state.parked,
        "still running": state.running,
        "to be replaced": state.to_be_replaced,
        "replacements waiting": state.replacements,
    }
    parts = [f"{what}: {name_ascending(some)}" for what, some in ranks.items() if some]
    return (
        f"recovering from generation {status.generation} for {state.seconds:.0f} s; "
        f"{'; '.join(parts)}; groups closed to free blocked ranks: {state.groups_closed}"
    )


def loss(lost: Loss) -> str:
    if lost.evicted:
        return f"{who(lost.worker)} was evicted"
    return f"{who(lost.worker)} was lost{', and replaced' if lost.replaced_at_once else ''}"


def decision(event: Event) -> str:
    """To follow the job's name. Only an exception's message may have more than one line."""
    if event.decision:
        return event.decision.text
    if event.link:
        return links.change(event.link)
    if event.kind in (EventKind.FINISHED, EventKind.ENDED):
        return _end(event)
    if event.diagnosis:
        say = verdicts.resumption if event.kind is EventKind.RESUMED else verdicts.event
        return say(event.diagnosis, event.at)
    generation, ranks = f"generation {event.generation}", name_ascending(event.ranks)
    if event.worker:
        ranks = (
            who(event.worker) if len(event.ranks) == 1 else f"{ranks}, first {who(event.worker)}"
        )
    error = " ".join(with_kind(event.error).split()) if event.error else ""
    return {
        EventKind.FORMED: f"formed {generation}, of {ranks}",
        EventKind.RECOVERING: f"began to recover from {generation}",
        EventKind.RECOVERED: f"recovered into {generation}"
        + f"; new in it: {ranks}" * bool(event.ranks),
        EventKind.RESIZED: "went from {} to {} ranks, in ".format(*event.sizes)
        + generation
        + f"; new in it: {ranks}" * bool(event.ranks),
        EventKind.RESTORED: f"loaded a checkpoint from {event.source}",
        EventKind.EVICTED: f"evicted {ranks}",
        EventKind.ADOPTED: f"took up {generation} from its workers, since the store didn't have it",
        EventKind.LOST: f"lost {ranks}",
        EventKind.RETURNED: f"took back {ranks}",
        EventKind.REFUSED: f"refused {ranks}: {error}",
        EventKind.BUILD_FAILED: f"gave up a build: {error}",
        EventKind.FAILED: f"failed on {ranks}: {event.crash.exception if event.crash else ''}",
    }[event.kind]


def _end(event: Event) -> str:
    generation, found = f"generation {event.generation}", event.post_mortem
    if found and found.ending in (Ending.HANG, Ending.UNSEEN):
        return f"ended {verdicts.ending(found, event.at)[:-1]}"
    if event.kind is EventKind.FINISHED:
        return f"finished {generation}"
    if not event.ranks:
        return f"ended {generation} before attempts() had finished"
    return f"ended {generation}; failed or lost in it: {name_ascending(event.ranks)}"
