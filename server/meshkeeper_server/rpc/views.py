"""A job's status and lists, as the operators' API has them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from meshkeeper_proto.model.mesh import MeshVersion
from meshkeeper_proto.protocol import codec, links
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..core.durable import Tag
from ..core.facts.job_status import JobStatus
from ..core.facts.lifecycle import Presence
from ..core.facts.link_status import LinkStatus
from ..core.nodes.summaries import status_with_nodes
from ..core.state import Job, Worker
from ..core.status.snapshot import workers_of
from ..core.wording import diagnosis_messages, lines
from ..core.wording import links as link_wording

_BLOCKS_COMPARED = 8


def summaries(job: Job) -> list[pb.JobSummary]:
    return [summary(status_with_nodes(job))]


def summary(status: JobStatus) -> pb.JobSummary:
    trouble = _trouble(status)
    culprit = next(iter(trouble.culprits), None)
    if culprit:
        culprit.ClearField("stack")
        culprit.ClearField("child")
    return pb.JobSummary(
        name=status.name,
        state=status.state.value,
        failed=status.failed,
        generation=status.generation,
        world_size=status.world_size,
        workers_connected=status.workers_connected,
        meshes=len(status.meshes),
        groups_live=sum(status.groups_live.values()),
        groups_connected=sum(status.groups_connected.values()),
        requests_waiting=status.requests_waiting,
        active_at=status.active_at,
        spares=status.spares,
        launch_size=status.launch_size,
        verdict=status.diagnosis.verdict.value,
        culprit_ranks=trouble.culprit_ranks if trouble.HasField("culprit_ranks") else None,
        culprit=culprit,
        verdict_seconds=trouble.seconds or status.nodes.waiting_seconds,
        nodes=status.nodes.seated,
        spare_nodes=status.nodes.spares,
        restarts=status.nodes.restarts,
    )


def _trouble(status: JobStatus) -> pb.Diagnosis:
    """As much of the job's diagnosis as a list of jobs shows."""
    if status.post_mortem:
        return pb.Diagnosis.FromString(status.post_mortem)
    diagnosis = status.diagnosis
    return pb.Diagnosis(
        seconds=status.trouble_seconds,
        culprits=[diagnosis_messages.culprit(named, diagnosis) for named in diagnosis.culprits[:1]],
        culprit_ranks=diagnosis_messages.own_ranks(diagnosis.culprit_ranks, diagnosis.numbering),
    )


def description(status: JobStatus, job_links: Sequence[LinkStatus] = ()) -> pb.JobDescription:
    awaited = (each.wait for each in job_links if each.wait and status.name in each.waiting_jobs)
    of_nodes = [f"{status.name} {status.nodes.waiting}."] if status.nodes.waiting else []
    return pb.JobDescription(
        summary=summary(status),
        meshes=map(codec.write_mesh_version, status.meshes),
        pins=status.pins,
        watched_meshes=map(codec.write_mesh, status.watched_meshes),
        nodes=status.nodes.listed,
        checkpoints=status.nodes.checkpoints,
        waits=[*of_nodes, *lines.waits(status), *map(link_wording.progress, awaited)],
        links=map(link, job_links),
        errors=[pb.Event(at=at, text=lines.with_kind(error)) for at, error in status.errors],
        lost=[pb.Event(at=loss.at, text=lines.loss(loss)) for loss in status.losses],
        recovery=lines.recovery(status),
    )


def link(status: LinkStatus) -> pb.LinkSummary:
    return pb.LinkSummary(
        definition=links.write_definition(status.definition),
        tag=status.tag,
        state=status.condition.value,
        instances=status.instances,
        size=status.size,
        waiting=link_wording.progress(status.wait) if status.wait else "",
        waiting_seconds=status.wait.seconds if status.wait else 0,
    )


def meshes(job: Job) -> Iterator[pb.MeshVersion]:
    return _by_name(job.record.meshes)


def pins(job: Job) -> Iterator[pb.MeshVersion]:
    return _by_name(job.record.pins)


def _by_name(versions: Mapping[str, MeshVersion]) -> Iterator[pb.MeshVersion]:
    listed = sorted(versions.values(), key=lambda version: version.mesh.name)
    return map(codec.write_mesh_version, listed)


def groups(job: Job) -> Iterator[pb.GroupSummary]:
    tags = sorted(job.record.tags.values(), key=_by_ranks)
    return (_group(job, tag) for tag in tags)


def _by_ranks(tag: Tag) -> tuple[object, ...]:
    return tuple(islice(tag.identity.ranks.blocks, _BLOCKS_COMPARED)), tag.name


def _group(job: Job, tag: Tag) -> pb.GroupSummary:
    group = job.generation.groups.get(tag.identity.key) if job.generation else None
    asked = group if group and group.site else tag
    return pb.GroupSummary(
        job=job.name,
        tag=tag.name,
        identity=codec.write_identity(tag.identity),
        live=bool(group and group.live),
        connected=bool(group and group.is_connected),
        mesh=asked.mesh,
        site=asked.site,
    )


def workers(job: Job) -> Iterator[pb.WorkerSummary]:
    return map(worker_summary, workers_of(job))


def worker_summary(worker: Worker) -> pb.WorkerSummary:
    c = worker.claim
    return pb.WorkerSummary(job=c.job, rank=c.rank, host=c.host, pid=c.pid, state=_state(worker))


def _state(worker: Worker) -> str:
    if worker.presence is not Presence.CONNECTED:
        return str(worker.presence.value)
    if worker.claim.spare:
        return "spare"
    if worker.generation is None:
        return "joining"
    if worker.stage.is_parked:
        return "parked"
    return "waiting" if worker.request else "connected"
