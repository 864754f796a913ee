"""Where a trouble began, and whether it is a host's fault.

A wrong accusation sends a good host to the back of every queue, so in doubt no host has a fault.
"""

from __future__ import annotations

import signal
from collections.abc import Container
from typing import NamedTuple

from meshkeeper_proto.v1 import nodes_pb2

from ..durable import EVICTED_WORKER
from ..events import Event
from ..facts.diagnosis import EXIT, Cause, Culprit, Diagnosis, Verdict
from ..facts.lifecycle import Presence
from ..nodes import causes
from ..state import Generation, Worker

DEATH, HANG, SLOW = "death", "hang", "slow"

_HUNG = (Cause.IDLE, Cause.SILENT)
_SAVING = ("torch/serialization.py", "torch/distributed/checkpoint/")
_REQUESTS_TO_END = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_MOST_HOSTS = 8
_AT_ONCE_SECONDS = 1.0
_NOTICED_SECONDS = 10.0
"""A silent worker is disconnected within this time. A later death did not cause a recovery."""


class TroubleOrigin(NamedTuple):
    host: str = ""
    site: str = ""
    fault: str = ""
    """The kind of fault that `faulty_hosts` have."""
    faulty_hosts: tuple[str, ...] = ()


def of_verdict(diagnosis: Diagnosis) -> TroubleOrigin:
    """A hang is a fault only if it doesn't end by itself, which is for the caller to find out."""
    diagnosis = diagnosis.original or diagnosis
    own = [culprit for culprit in diagnosis.culprits if diagnosis.numbering.is_own(culprit.rank)]
    if not own:
        return TroubleOrigin(site=diagnosis.stacks[0][1].user_frame if diagnosis.stacks else "")
    first = own[0]
    hosts = tuple(dict.fromkeys(culprit.worker.host for culprit in own if culprit.worker))
    if diagnosis.verdict is Verdict.SLOW and first.cause is Cause.SLOW:
        return TroubleOrigin(hosts[0], first.location.user_frame, SLOW, hosts)
    if diagnosis.verdict is Verdict.SLOW:  # Its ranks take turns at being late.
        return TroubleOrigin()
    # Ranks that hang together on several hosts have a cause in common, such as their storage.
    origin = TroubleOrigin(hosts[0] if len(hosts) == 1 else "", first.location.user_frame)
    is_stall = diagnosis.verdict is Verdict.STALLED and diagnosis.last_wait != EXIT
    if is_stall and origin.host and first.cause in _HUNG and not _is_saving(first):
        return origin._replace(fault=HANG, faulty_hosts=hosts)
    return origin


def _is_saving(culprit: Culprit) -> bool:
    return any(path in frame for frame in culprit.location.stack for path in _SAVING)


def of_generation(generation: Generation, hang: Diagnosis | None) -> TroubleOrigin:
    """Of a generation that has failed, after `hang` if there was one."""
    # Until a dead worker's grace is over, a job that waits for it is only stalled.
    awaits_the_dead = hang is not None and (
        hang.verdict is Verdict.LOST or any(c.cause is Cause.DISCONNECTED for c in hang.culprits)
    )
    if hang and hang.verdict.is_hang and not awaits_the_dead:
        return of_verdict(hang)
    failure, dead = generation.first_failure, _dead(generation)
    if failure and not any(_died_at(seat) < failure.at - _AT_ONCE_SECONDS for seat in dead):
        return TroubleOrigin(failure.worker.host, failure.crash.user_frame)
    if recovery := generation.recovery:
        dead = [seat for seat in dead if seat.changed_at < recovery.since + _NOTICED_SECONDS]
    if len(dead) == len(generation.seats):
        # With no witness, the job was cancelled or is out of reach, unless a rank was waited for.
        waited_for = hang.culprit_ranks if hang and awaits_the_dead else ()
        dead = [seat for seat in dead if seat.claim.rank in waited_for]
    elif not recovery and len(dead) > 1:  # The launcher has killed all but the first.
        dead = [min(dead, key=_died_at)] if all(seat.has_said_hello for seat in dead) else []
    hosts = tuple(dict.fromkeys(seat.claim.host for seat in dead))
    if hosts and len(hosts) <= _MOST_HOSTS:
        return TroubleOrigin(hosts[0], "", DEATH, hosts)
    return of_verdict(hang) if hang and hang.verdict is Verdict.QUIET else TroubleOrigin()


def failed_at(generation: Generation, now: float) -> float:
    """The first sign that a generation had failed."""
    times = [now, *map(_died_at, _dead(generation))]
    times += (failure.at for failure in generation.crashed.values())
    return min([*times, generation.recovery.since] if generation.recovery else times)


def _dead(generation: Generation) -> list[Worker]:
    """The workers that have vanished without an exception, and were not evicted."""
    ranks = sorted({*generation.disconnected, *generation.gone})
    ranks = [rank for rank in ranks if generation.roster.workers[rank] != EVICTED_WORKER]
    return [
        seat
        for rank in ranks
        if (seat := generation.seats[rank]).presence in (Presence.DISCONNECTED, Presence.LOST)
        and not (rank in generation.crashed or rank in generation.handling)
    ]


def _died_at(seat: Worker) -> float:
    return seat.changed_at if seat.has_said_hello else float("inf")


def of_cause(cause: nodes_pb2.Cause, left_in_order: Container[int] | None) -> TroubleOrigin:
    """Of a launch's decision. `left_in_order` has the ranks that said goodbye, if any ran."""
    if cause.secondary:
        return TroubleOrigin()
    is_death = cause.kind == causes.NODE_LOST
    if cause.kind == causes.EXIT and cause.exit_code < 0:
        is_death = cause.exit_code not in _REQUESTS_TO_END
    elif cause.kind == causes.EXIT and cause.exit_code:  # `sys.exit(1)` says goodbye first.
        is_death = left_in_order is not None and cause.rank not in left_in_order
    if is_death and cause.host:
        return TroubleOrigin(cause.host, cause.site, DEATH, (cause.host,))
    return TroubleOrigin(cause.host, cause.site)


def of_event(event: Event) -> TroubleOrigin:
    """Only its host and site mean anything."""
    if event.decision:
        return of_cause(event.decision.cause, None)
    if event.diagnosis:
        return of_verdict(event.diagnosis)
    if event.post_mortem:
        return of_verdict(event.post_mortem.diagnosis)
    site = event.crash.user_frame if event.crash else ""
    return TroubleOrigin(event.worker.host if event.worker else "", site)
