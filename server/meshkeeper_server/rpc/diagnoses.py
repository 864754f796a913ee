"""A job's diagnosis, as the operators' API has it."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Iterable

from meshkeeper_proto.model.link import Member
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.facts.diagnosis import Diagnosis, Verdict
from ..core.facts.link_status import LinkedCulprit, LinkedHang
from ..core.status.snapshot import diagnosis_of
from ..core.steps import TICK_BUDGET
from ..core.wording import linked_hangs, verdicts
from ..leader.fairness import with_pauses
from ..leader.term import Term

_PAUSE_SECONDS = 0.05


async def diagnose(term: Term, name: str, scope: Container[str] | None) -> pb.Diagnosis:
    job, linked = term.core.view(name, term.now(), scope), None
    if job.record.links and not diagnosis_of(job).verdict.is_hang:
        steps = term.core.follow_links(job, term.now, scope)
        linked = await with_pauses(steps, TICK_BUDGET, _PAUSE_SECONDS)
        job = term.core.view(name, term.now(), scope)
    generation, diagnosis = job.generation, diagnosis_of(job)
    absent = set()
    if generation:
        absent = {
            *generation.disconnected,
            *(r for r, w in generation.gone.items() if not w.stream),
        }
    if linked:
        return await asyncio.to_thread(_write_linked, name, linked, absent, job.now)
    # Folding a huge job's lists of ranks takes too long for the event loop.
    message = await asyncio.to_thread(_write, job.name, diagnosis, absent, job.now)
    if diagnosis.verdict is Verdict.UNKNOWN:
        message.headline = verdicts.no_data(job.name, is_running=generation is not None)
    return message


def _write(job: str, diagnosis: Diagnosis, absent: set[int], now: float) -> pb.Diagnosis:
    is_known = diagnosis.verdict is not Verdict.UNKNOWN
    return pb.Diagnosis(
        verdict=diagnosis.verdict.value,
        seconds=now - diagnosis.since if diagnosis.culprits or diagnosis.blocked else 0,
        headline=verdicts.headline(job, diagnosis, now) if is_known else "",
        culprits=[
            pb.Culprit(
                rank=culprit.worker.rank,
                host=culprit.worker.host,
                pid=culprit.worker.pid,
                reason=verdicts.reason(culprit),
                stack=culprit.stack,
            )
            for culprit in diagnosis.culprits
        ],
        culprit_ranks=codec.write_some_ranks(diagnosis.culprit_ranks),
        blocked=codec.write_some_ranks(diagnosis.blocked),
        absent=codec.write_some_ranks(sorted(absent)),
        chain=[
            pb.WaitStep(
                waiting=codec.write_some_ranks(wait.waiting),
                awaited=codec.write_some_ranks(wait.awaited),
                text=verdicts.wait(wait),
            )
            for wait in diagnosis.chain
        ],
    )


def _write_linked(job: str, hang: LinkedHang, absent: set[int], now: float) -> pb.Diagnosis:
    """Its lists of ranks have only the job's own."""

    def ours(members: Iterable[Member]) -> pb.RankList | None:
        return codec.write_some_ranks([rank for of, rank in members if of == job])

    def culprit(named: LinkedCulprit) -> pb.Culprit:
        of, rank = named.member
        message = pb.Culprit(job=of * (of != job), rank=rank, reason=linked_hangs.reason(named))
        if details := named.details:
            message.host, message.pid = details.worker.host, details.worker.pid
            message.stack.extend(details.stack)
        return message

    return pb.Diagnosis(
        verdict=hang.verdict.value,
        seconds=now - hang.since,
        headline=linked_hangs.headline(job, hang, now),
        culprits=map(culprit, hang.culprits),
        culprit_ranks=ours(hang.all_culprits),
        blocked=ours(hang.blocked),
        absent=codec.write_some_ranks(sorted(absent)),
        chain=[
            pb.WaitStep(waiting=ours(s.waiting), awaited=ours(s.awaited), text=linked_hangs.wait(s))
            for s in hang.chain
        ],
    )
