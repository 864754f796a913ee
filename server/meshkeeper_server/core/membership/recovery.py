"""Frees the running workers that are blocked behind parked ones, by closing their groups.

Which groups are kept is not decided here: their members settle that in the next generation.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshkeeper_proto.protocol.messages import Recovering, Traffic

from ..events import EventKind
from ..state import Generation, Group, Job, Recovery, Worker

# A running member may be just about to post the receive for a parked member's send.
_UNBALANCED_SECONDS = 0.5


def is_possible(generation: Generation) -> bool:
    """Workers can recover only if the clients have made the default group."""
    return generation.elastic or bool(generation.roster.store_address)


def begin(job: Job, generation: Generation) -> None:
    if generation.recovery is None:
        generation.recovery = Recovery(job.now)
        if not generation.growth_offered:
            job.note(EventKind.RECOVERING)
        for worker in generation.seats:
            tell(job, generation, worker)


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


def review(job: Job, generation: Generation, recovery: Recovery) -> int:
    """Close what has to be closed. Returns how many ranks it had to look at."""
    looked = 0
    for group in recovery.traffic:
        if group not in recovery.closed:
            members = tuple(map(generation.seats.__getitem__, group.members))
            running = [w for w in members if w.claim.rank not in generation.gone]
            looked += len(members)
            # Ranks that meet no parked one would never hear of the recovery.
            overdue = len(members) > 1 and job.now >= recovery.since + job.timing.recovery_grace
            mixed = len(running) < len(members)
            if running and (overdue or (mixed and _must_close(job, recovery, group, members))):
                recovery.closed.add(group)
                for worker in running:
                    job.send(worker, Recovering(generation.roster.id, (group.identity.key,)))
    return looked


def _must_close(job: Job, recovery: Recovery, group: Group, members: Sequence[Worker]) -> bool:
    """Whether the running members may be blocked for good behind a parked or lost one."""
    traffic = recovery.traffic[group]
    parked = [worker for worker in members if worker.stage.is_parked]
    all_alive = all(worker.alive for worker in members)
    if not (all_alive and all(w.claim.rank in traffic for w in parked)):
        return True
    fewest = min(tuple(traffic[w.claim.rank].collectives for w in parked))
    if not all(t.collectives <= fewest for t in traffic.values()):
        return True
    balances = tuple(t.balance for t in traffic.values())
    if len(traffic) == len(members) and sum(balances) % 2**64:
        since = recovery.unbalanced_since.setdefault(group, job.now)
        return job.now >= since + _UNBALANCED_SECONDS
    return False
