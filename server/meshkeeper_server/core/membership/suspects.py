"""Gives up on a rank that is gone, although no survivor has called recover().

NCCL may never notice a dead peer, nor Gloo a frozen one, so the survivors just wait. But silence
proves nothing: a rank that only the coordinator can't reach is still a good rank. So the
coordinator only suspects it, and asks a few of its peers. One confirmation starts a recovery.
"""

from __future__ import annotations

import itertools

from meshkeeper_proto.protocol.messages import Confirm, Suspect

from ..facts.lifecycle import Presence, Stage
from ..state import Generation, Job, Worker
from . import presence, recovery

_ROUND_SECONDS = 0.5
_SUSPECTS_PER_ROUND = 4
_WITNESSES_PER_ROUND = 4
_LOOPBACK = ("127.", "::1:")


def wanted(job: Job, generation: Generation, seat: Worker) -> bool:
    """Whether giving the rank up would help. Otherwise a debugger's pause could end a job."""
    ids = generation.roster.run_id, generation.roster.launch_id
    return (generation.elastic and not generation.finished) or any(
        any(not worker.awaits_turn for worker in lobby.claims.get(seat.claim.rank, ()))
        and launch.world_size == len(generation.seats)
        and (launch.run_id, launch.launch_id) in (ids, ("", ""))
        for launch, lobby in job.lobbies.items()
    )


def give_up(job: Job, generation: Generation, seat: Worker) -> None:
    """Count a worker as lost from now on, and have the others recover."""
    presence.lose(job, generation, seat)
    recovery.begin(job, generation)
    job.unreviewed = True


def on_confirm(job: Job, generation: Generation, confirm: Confirm) -> None:
    if confirm.generation == generation.roster.id and confirm.rank < len(generation.seats):
        seat = generation.seats[confirm.rank]
        if _is_suspect(job, generation, seat):  # It may have come back meanwhile.
            give_up(job, generation, seat)


def review(job: Job, generation: Generation) -> int:
    """Ask the next round of witnesses. Returns how many ranks it had to look at."""
    if generation.recovery or not recovery.is_possible(generation):
        return 0
    if _has_left_early(generation):
        recovery.begin(job, generation)
        return 0
    suspects: list[Worker] = []
    for rank in itertools.chain(generation.disconnected, generation.gone):
        if _is_suspect(job, generation, seat := generation.seats[rank]):
            suspects.append(seat)
            if len(suspects) == _SUSPECTS_PER_ROUND:
                break
    if suspects:
        job.unreviewed = True
        if job.now >= generation.next_round:
            generation.next_round = job.now + _ROUND_SECONDS
            for witness in _next_witnesses(generation):
                for seat in suspects:
                    job.send(witness, _question(generation, seat, witness))
    return len(generation.disconnected) + len(generation.gone)


def _has_left_early(generation: Generation) -> bool:
    """An attempt can't end without a rank that has left, so that needs no witness."""
    return (
        generation.elastic
        and not generation.finished
        and any(seat.presence is Presence.LEFT for seat in generation.gone.values())
        and any(seat.alive for seat in generation.seats)
    )


def _is_suspect(job: Job, generation: Generation, seat: Worker) -> bool:
    return seat.presence is not Presence.CONNECTED and wanted(job, generation, seat)


def _next_witnesses(generation: Generation) -> list[Worker]:
    """They take turns, since only some may be blocked, or able to reach the suspect."""
    seats, witnesses = generation.seats, list[Worker]()
    for _ in seats:
        generation.last_witness = (generation.last_witness + 1) % len(seats)
        seat = seats[generation.last_witness]
        if seat.stream and seat.stage is Stage.RUNNING:
            witnesses.append(seat)
            if len(witnesses) == _WITNESSES_PER_ROUND:
                break
    return witnesses


def _question(generation: Generation, seat: Worker, witness: Worker) -> Suspect:
    rank = seat.claim.rank
    # A closed beacon means nothing if its worker has finished before the others, or if the witness
    # would dial its own host in place of the worker's.
    finished = seat.presence is Presence.LEFT and rank not in generation.crashed
    elsewhere = seat.beacon.startswith(_LOOPBACK) and seat.claim.host != witness.claim.host
    beacon = "" if finished or elsewhere else seat.beacon
    return Suspect(generation.roster.id, rank, beacon, lost=not seat.alive)
