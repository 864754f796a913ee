"""Frees the running workers that are blocked behind parked ones, by closing their groups.

Which groups are kept is not decided here: their members settle that in the next generation.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.protocol.messages import Recovering, Traffic

from ..events import EventKind
from ..state import Generation, Group, Job, Recovery, Worker
from ..steps import SEND_COST, Steps, collect, every, those

# A running member may be just about to post the receive for a parked member's send.
_UNBALANCED_SECONDS = 0.5


def begin(job: Job, generation: Generation) -> None:
    if generation.recovery is None:
        generation.recovery = Recovery(job.now)
        if not generation.growth_offered:
            job.note(EventKind.RECOVERING)
        job.do(_tell_all(job, generation))


def _tell_all(job: Job, generation: Generation) -> Steps[None]:
    for worker in generation.seats:
        if worker.generation is generation:  # The same event may have formed the next one.
            tell(job, generation, worker)
        yield SEND_COST


def tell(job: Job, generation: Generation, worker: Worker) -> None:
    if generation.recovery and not worker.stage.is_parked:
        closed = tuple(g.identity.key for g in worker.groups if g in generation.recovery.closed)
        job.send(worker, Recovering(generation.roster.id, closed))


def note_traffic(recovery: Recovery, worker: Worker, group: Group, traffic: Traffic | None) -> None:
    by_rank = recovery.traffic.setdefault(group, {})
    if traffic is None:
        by_rank.pop(worker.claim.rank, None)
    elif by_rank.get(worker.claim.rank) != traffic:
        by_rank[worker.claim.rank] = traffic
        recovery.unbalanced_since.pop(group, None)


def review(job: Job, generation: Generation, recovery: Recovery) -> Steps[int]:
    """Close what has to be closed. Returns how many ranks it had to look at."""
    looked = 0
    for group in recovery.traffic:
        if group not in recovery.closed:
            members = yield from collect(map(generation.seats.__getitem__, group.members))
            running = yield from those(members, lambda w: w.claim.rank not in generation.gone)
            looked += len(members)
            # Ranks that meet no parked one would never hear of the recovery.
            overdue = len(members) > 1 and job.now >= recovery.since + job.timing.recovery_grace
            mixed = len(running) < len(members)
            if running and (
                overdue or (mixed and (yield from _must_close(job, recovery, group, members)))
            ):
                recovery.closed.add(group)
                for worker in running:
                    job.send(worker, Recovering(generation.roster.id, (group.identity.key,)))
                    yield SEND_COST
    return looked


def _must_close(
    job: Job, recovery: Recovery, group: Group, members: Sequence[Worker]
) -> Steps[bool]:
    """Whether the running members may be blocked for good behind a parked or lost one."""
    traffic = recovery.traffic[group]
    parked = yield from those(members, lambda worker: worker.stage.is_parked)
    all_alive = yield from every(members, lambda worker: worker.alive)
    if not (all_alive and (yield from every(parked, lambda w: w.claim.rank in traffic))):
        return True
    fewest = min((yield from collect(traffic[w.claim.rank].collectives for w in parked)))
    if not (yield from every(traffic.values(), lambda t: t.collectives <= fewest)):
        return True
    balances = yield from collect(t.balance for t in traffic.values())
    if len(traffic) == len(members) and sum(balances) % 2**64:
        since = recovery.unbalanced_since.setdefault(group, job.now)
        return job.now >= since + _UNBALANCED_SECONDS
    return False
