"""Lobbies, where workers wait until every rank is claimed, and the generations that they form."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from meshkeeper_proto.protocol.messages import DISMISSED, Failure, Hello, Join, Joined, Recovering

from ..durable import Activity, DropPins, Roster
from ..events import Event, EventKind
from ..facts.job_status import SAMPLE_SIZE, JoinWait, Launch
from ..facts.lifecycle import Stage
from ..state import Generation, Job, Lobby, Worker
from ..wording import errors, seats
from . import late_start, launches, lobby_waits, roster


def enter(job: Job, worker: Worker, join: Join) -> None:
    worker.join, worker.since = join, job.now
    launch = worker.launch
    lobby = job.lobbies.get(launch) or job.lobbies.setdefault(launch, Lobby())
    lobby.claims.setdefault(worker.claim.rank, []).append(worker)
    lobby.survivors += worker.stage.is_parked
    lobby.gave_up.discard(worker.claim.rank)
    lobby.last_arrival = job.now
    launches.note_arrival(job, worker)
    job.unreviewed = True


def leave(job: Job, worker: Worker) -> None:
    if worker.join is None:
        return
    worker.join = None
    launch = worker.launch
    lobby = job.lobbies[launch]
    lobby.survivors -= worker.stage.is_parked
    claimants = lobby.claims[worker.claim.rank]
    claimants.remove(worker)
    if not claimants:
        del lobby.claims[worker.claim.rank]
    if not lobby.claims:
        del job.lobbies[launch]
    job.unreviewed = True


def withdraw(job: Job, worker: Worker) -> None:
    """End a join whose deadline has passed."""
    # Reviews are spaced out, so the roster may be complete. Then there is nobody to blame.
    launches.note_second_launch(job)
    launch = lobby_waits.lobby_of(job, worker)
    if (_form_if_complete(job, launch) or _start_late(job, launch, 0)) and worker.join is None:
        return
    assert worker.join
    wait = lobby_waits.of_joiner(job, worker)
    if isinstance(wait, JoinWait):
        job.lobbies[worker.launch].gave_up.add(worker.claim.rank)
    error = errors.join_timed_out(job.name, job.now - worker.since, wait)
    if isinstance(wait, JoinWait) and worker.awaits_turn and job.generation:
        holders = list(filter(roster.holds_its_rank, job.generation.seats))
        if holders:
            error = seats.second_launch(worker.claim, holders[0].claim, job.now - worker.since)
    worker.awaits_turn = worker.came_early = False  # If it joins again, it is judged anew.
    job.refuse(worker, worker.join.request, error)
    _remember_lobby(job, worker.launch)
    leave(job, worker)


def _remember_lobby(job: Job, theirs: Launch) -> None:
    """Keep a launch that is giving up in the errors of the launches that wait beside it.

    Ranks that were started with differing settings time out one after another. The last of them
    would otherwise hear only that the rest never came.
    """
    for ours, lobby in job.lobbies.items():
        seen = lobby.others_seen
        if ours != theirs and theirs not in seen and len(seen) < SAMPLE_SIZE:
            seen[theirs] = replace(lobby_waits.lobby_status(job, theirs), gave_up=True)


def review(job: Job) -> int:
    """Form a generation if one is complete. Returns how many ranks it had to look at."""
    launches.note_second_launch(job)
    looked = len(job.newcomers) if job.generation else 0
    for launch in job.lobbies:
        if _form_if_complete(job, launch) or _start_late(job, launch, job.timing.absence_grace):
            return 0
        looked += launch.world_size * roster.may_be_complete(launch, job.lobbies)
    return looked


def _form_if_complete(job: Job, launch: Launch) -> bool:
    is_elastic = job.generation and job.generation.elastic and job.lobbies[launch].survivors
    if is_elastic or not roster.may_be_complete(launch, job.lobbies):
        return False
    choice = roster.choose(launch, job.lobbies, job.generation)
    if choice.complete:
        form(job, launch, list(choice.workers))
    return choice.complete


def _start_late(job: Job, launch: Launch, grace: float) -> bool:
    """Start a launch without its absent ranks, if none has come for `grace` seconds."""
    if not late_start.is_possible(job, launch):
        return False
    job.unreviewed = True  # The end of the grace comes without any message.
    is_due = job.now >= job.lobbies[launch].last_arrival + grace
    if workers := late_start.choose(job, launch) if is_due else ():
        form(job, launch, list(workers))
    return bool(workers)


def announce(job: Job, worker: Worker, generation: Generation, request: int) -> None:
    stored, seat = generation.roster, (worker.claim.rank, worker.claim.world_size)
    head = request, stored.id, stored.number, stored.store_address, stored.recovered
    job.send(worker, Joined(*head, *seat, generation.elastic, stored.origin))


def dismiss(job: Job, worker: Worker, hello: Hello) -> None:
    """Tell a worker that it has no seat in the job's latest generation."""
    latest, is_parked = job.record.roster, worker.stage.is_parked
    was_evicted = latest is not None and latest.id == hello.generation
    was_replaced = latest is not None and _went_on_without(latest, hello)
    if (was_evicted or was_replaced) and not is_parked:
        # It may wake in an operation that nothing else would end before the group's timeout.
        states = hello.report.groups if hello.report else ()
        job.send(worker, Recovering(hello.generation, tuple(s.identity.key for s in states)))
    error = errors.dismissed(worker.claim, job.generation_number, is_parked or was_replaced)
    if was_evicted:
        error = errors.evicted(worker.claim)
    job.send(worker, Failure(DISMISSED, error))
    job.note(EventKind.REFUSED, worker=worker.claim, error=error)


def _went_on_without(latest: Roster, hello: Hello) -> bool:
    """Whether an elastic worker's peers have recovered since, and so have closed its groups."""
    return (
        hello.terms is not None
        and latest.recovered
        and latest.number > hello.generation_number
        and hello.claim.run_id in ("", latest.run_id)
        and hello.claim.launch_id in ("", latest.launch_id)
    )


def form(job: Job, launch: Launch, workers: list[Worker], left_over: Sequence[Worker] = ()) -> None:
    """Start the next generation. `workers` are in the order of their new ranks."""
    old = job.generation
    continued = old if any(worker.generation for worker in workers) else None
    formed = _roster(job, launch, workers, left_over, continued)
    for worker in left_over:
        leave(job, worker)
    if old:
        chosen = set(workers)
        for seat in old.seats:
            if seat not in chosen:
                _unseat(job, old, seat)
    if not formed.recovered:
        job.write(DropPins())
    job.write(formed)
    job.write(Activity(True, job.now))
    _note_formed(job, formed, workers, len(continued.seats if continued else workers))
    generation = job.generation = Generation(formed, workers, release=launch.release)
    generation.elastic = continued.elastic if continued else any(w.terms for w in workers)
    job.diagnosis = None
    job.unreviewed = True  # Spares may adopt it.
    # Usually the whole lobby gets a seat, and then a huge one is not emptied claim by claim.
    lobby = job.lobbies.get(launch)
    all_seated = lobby is not None and _seats_all(lobby, workers)
    if all_seated:
        del job.lobbies[launch]
    for rank, worker in enumerate(workers):
        join = worker.join or worker.offer
        assert join
        if all_seated:
            worker.join = None
        if job.spares.pop(worker.id, None):
            job.history.spares_used += 1
        else:
            job.effects.latencies["join"].append(job.now - worker.since)
        leave(job, worker)
        job.newcomers.pop(worker.id, None)
        worker.claim = worker.claim.seated(rank, len(workers))
        worker.generation, worker.groups, worker.failed = generation, {}, None
        if not worker.stage.is_parked:
            worker.on_probation, worker.since = formed.recovered, job.now
        worker.stage, worker.offer = Stage.STARTING, None
        announce(job, worker, generation, join.request)
    job.newcomers = dict(job.newcomers)  # An emptied table keeps its size.
    if old and formed.recovered:
        held = [group for group in old.groups.values() if group.live or group.orphaned]
        keys = chain(old.inherited, (group.identity.key for group in held))
        generation.inherited = set(keys)


def _seats_all(lobby: Lobby, workers: Sequence[Worker]) -> bool:
    return len(lobby.claims) == len(workers) and all(
        lobby.claims.get(rank) == [worker] for rank, worker in enumerate(workers)
    )


def _roster(
    job: Job,
    launch: Launch,
    workers: Sequence[Worker],
    left_over: Sequence[Worker],
    continued: Generation | None,
) -> Roster:
    """`continued` is the generation that some of the workers come from, if any do."""
    number = job.generation_number + 1
    ids = tuple(worker.id for worker in workers)
    hosts = tuple(worker.claim.host for worker in workers)
    agents = tuple(worker.claim.agent for worker in workers)
    pids = tuple(worker.claim.pid for worker in workers)
    recovering = tuple(worker.stage.is_recovering for worker in workers)
    # Workers' ids are random, so this is too, and the core needs no randomness of its own.
    digest = hashlib.sha256(struct.pack(f"<dQ{len(ids)}Q", job.now, number, *ids))
    first = workers[0].join or workers[0].offer
    assert first
    size = continued.roster.launch_size if continued else launch.world_size
    formed = Roster(
        digest.hexdigest()[:16],
        number,
        first.store_address,
        any(recovering),
        ids,
        hosts,
        pids,
        launch.run_id,
        launch.launch_id,
        shrunk_from=size if len(workers) < size else 0,
        first_generation=continued.roster.origin.generation if continued else "",
        agents=agents if any(agents) else (),
    )
    if continued is None or not continued.elastic:
        return formed
    seated = set(ids)
    earlier = [id_ for id_ in continued.roster.left_over if id_ not in seated]
    return replace(
        formed,
        recovered=True,
        left_over=(*earlier, *(worker.id for worker in left_over))[-size:],
    )


def _note_formed(job: Job, formed: Roster, workers: Sequence[Worker], old_size: int) -> None:
    if not formed.recovered:
        job.note(EventKind.FORMED, range(len(workers)))
        return
    new_ranks = [r for r in range(len(workers)) if not workers[r].stage.is_parked]
    if old_size != len(workers):
        job.history.resizes += 1
        sizes = old_size, len(workers)
        ranks = tuple(new_ranks)
        job.journal.add(Event(job.now, EventKind.RESIZED, formed.number, ranks, sizes=sizes))
    else:
        job.note(EventKind.RECOVERED, new_ranks)


def _unseat(job: Job, old: Generation, seat: Worker) -> None:
    seat.leave_generation()
    if seat.alive and not seat.stream:
        job.note_loss(seat, old.disconnected[seat.claim.rank], replaced_at_once=True)
