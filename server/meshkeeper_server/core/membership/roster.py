"""Chooses the workers of the next generation. It only reads, and returns its reason.

Two starts of one job can overlap: a sweep reuses a name, or new pods come before the old ones have
gone. Their workers claim the same ranks, and any mix of them would train, and sum the wrong
tensors. So workers wait in one lobby for each launch, and a lobby forms a generation only if there
is no doubt about any rank.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..facts.job_status import Launch
from ..state import Generation, Lobby, Worker

# A survivor can report a death sooner than the dead worker's connection is seen to close.
_SECONDS_TO_NOTICE_A_DEATH = 1.0


@dataclass(frozen=True, slots=True)
class RosterChoice:
    """A roster, or all that stands in its way."""

    workers: Sequence[Worker]
    """The best claimant of each rank that has one, by rank."""
    unclaimed: Sequence[int]
    contested: Sequence[tuple[Worker, Worker]]
    """Two newcomers for one rank, with nothing to choose between them."""
    split_nodes: Sequence[tuple[Worker, Worker]]
    """Two workers of one node that different torchruns started."""
    still_running: Sequence[Worker]
    """Live workers of the current generation that this roster would leave out."""

    @property
    def complete(self) -> bool:
        return not (self.unclaimed or self.contested or self.split_nodes or self.still_running)


def choose(
    launch: Launch, lobbies: Mapping[Launch, Lobby], current: Generation | None
) -> RosterChoice:
    own, adoptable = lobbies[launch].claims, _adoptable(launch, lobbies)
    workers: list[Worker] = []
    unclaimed: list[int] = []
    contested: list[tuple[Worker, Worker]] = []
    for rank in range(launch.world_size):
        claimants = own.get(rank) or adoptable.get(rank)
        if not claimants or (lobbies[launch].survivors and all(w.awaits_turn for w in claimants)):
            unclaimed.append(rank)
            continue
        best = claimants[0]
        if len(claimants) > 1:
            # A survivor has the training's state, so it keeps its rank whoever else asks.
            best = next((w for w in claimants if w.stage.is_parked), best)
            if not best.stage.is_parked:
                contested.append((claimants[0], claimants[1]))
        workers.append(best)
    chosen = set(workers) if current else ()
    seats = current.seats if current else ()
    running = [seat for seat in seats if seat not in chosen and holds_its_rank(seat)]
    return RosterChoice(workers, unclaimed, contested, _split_nodes(workers), running)


def may_be_complete(launch: Launch, lobbies: Mapping[Launch, Lobby]) -> bool:
    """A quick test that spares a huge job the look at every rank after each arrival."""
    return len(lobbies[launch].claims) + len(_adoptable(launch, lobbies)) >= launch.world_size


def holds_its_rank(seat: Worker) -> bool:
    """Whether a worker of the current generation may be running, and so can't be replaced."""
    generation = seat.generation
    assert generation
    since = generation.disconnected.get(seat.claim.rank)
    if (
        since is None
        or generation.recovery is None
        or seat.stage.is_parked
        or not seat.has_said_hello
    ):
        return seat.alive
    # Its connection broke, and then its peers began to recover. A grace would only slow that.
    return since > generation.recovery.since + _SECONDS_TO_NOTICE_A_DEATH


def _adoptable(launch: Launch, lobbies: Mapping[Launch, Lobby]) -> Mapping[int, list[Worker]]:
    """A replacement that is started by hand can't know the launch's id, so survivors take it in."""
    without_id = lobbies.get(launch.without_id())
    if without_id is None or without_id is lobbies[launch] or not lobbies[launch].survivors:
        return {}
    return without_id.claims


def _split_nodes(workers: Sequence[Worker]) -> list[tuple[Worker, Worker]]:
    first_of_node: dict[int, Worker] = {}
    pairs = []
    for worker in workers:
        if node := worker.claim.node:
            first = first_of_node.setdefault(node.rank, worker)
            if first.claim.node is not node and first.claim.node != node:
                pairs.append((first, worker))
    return pairs
