"""A job's diagnosis, as the operators' API has it."""

from __future__ import annotations

import asyncio
from collections.abc import Container

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.facts.diagnosis import Diagnosis, Verdict
from ..core.nodes.summaries import status_with_nodes
from ..core.state import Job
from ..core.status import timeline
from ..core.status.snapshot import diagnosis_of, join_notes
from ..core.watching.steps import TICK_BUDGET
from ..core.wording import diagnosis_messages, verdicts
from ..core.wording import nodes as node_wording
from ..leader.fairness import with_pauses
from ..leader.term import Term

_PAUSE_SECONDS = 0.05


async def diagnose(term: Term, name: str, scope: Container[str] | None) -> pb.Diagnosis:
    job, linked = term.core.view(name, term.now(), scope), None
    if _may_lead_across_a_link(job):
        steps = term.core.follow_links(job, term.now, scope)
        linked = await with_pauses(steps, TICK_BUDGET, _PAUSE_SECONDS)
        job = term.core.view(name, term.now(), scope)
    generation, diagnosis = job.generation, linked or diagnosis_of(job)
    if not (generation or job.lobbies or job.diagnosis):
        return _of_launch(job) or _of_idle(job)
    notes = () if diagnosis.verdict.is_hang else join_notes(job)
    absent = []
    if generation:
        absent = [
            *generation.disconnected,
            *(r for r, w in generation.gone.items() if not w.stream),
        ]
    # Folding a huge job's lists of ranks takes too long for the event loop.
    message = await asyncio.to_thread(_write, name, diagnosis, absent, job.now)
    message.notes.extend(notes)
    if diagnosis.verdict is Verdict.UNKNOWN:
        message.headline = verdicts.no_data(name) if generation else verdicts.joining(name)
    return message


def _may_lead_across_a_link(job: Job) -> bool:
    if job.diagnosis and job.diagnosis.verdict.is_hang:
        return bool(job.diagnosis.numbering.firsts)
    return bool(job.generation and job.record.links)


def _write(job: str, diagnosis: Diagnosis, absent: list[int], now: float) -> pb.Diagnosis:
    message = diagnosis_messages.of_running(job, diagnosis, now)
    if ranks := codec.write_some_ranks(sorted(absent)):
        message.absent.CopyFrom(ranks)
    return message


def _of_launch(job: Job) -> pb.Diagnosis | None:
    """Of a job that has nodes, but no workers that the coordinator knows of."""
    if not (nodes := status_with_nodes(job).nodes).state:
        return None
    headline = node_wording.headline(job.name, nodes)
    return pb.Diagnosis(
        verdict=Verdict.UNKNOWN.value, headline=headline, seconds=nodes.waiting_seconds
    )


def _of_idle(job: Job) -> pb.Diagnosis:
    ending = timeline.last_ending(job.record)
    if ending and ending.post_mortem:
        return pb.Diagnosis.FromString(ending.post_mortem)
    return pb.Diagnosis(
        verdict=Verdict.UNKNOWN.value,
        headline=verdicts.not_running(job.name, ending.text if ending else ""),
        ended_at=ending.at if ending else 0,
    )
