"""The layout of the store: the core's writes as keys and values, and back.

Every key ends in a slash, so that dropping it as a prefix drops nothing else.

    JOB/account/          StoredAccount
    JOB/activity/         StoredActivity
    JOB/event/PLACE/      StoredEntry, one of a ring
    JOB/generation/       StoredGeneration, the latest
    JOB/launch/           StoredLaunch, the latest
    JOB/link/KEY/         StoredLink, for each link that names the job
    JOB/mesh/NAME/        MeshVersion, the latest; NAME is empty for the job's default mesh
    JOB/pin/NAME/         MeshVersion that the latest generation uses
    JOB/tags/KEY/         StoredTags, all that one write added, under the first one's key
    _cluster/cordon/HOST/        StoredTime; HOST is percent-encoded
    _cluster/heartbeat/          StoredTime
    _templates/template/NAME/    MeshVersion, the latest
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from sys import intern
from urllib.parse import quote

from google.protobuf.message import DecodeError

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.text import check_job_name, quoted
from meshkeeper_proto.protocol import codec, links
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored
from meshkeeper_proto.v1.goodput_pb2 import StoredAccount, StoredTime

from ..core.durable import (
    CLUSTER,
    TEMPLATES,
    Activity,
    Cordon,
    Drop,
    DropCordon,
    DropJob,
    DropLink,
    DropMesh,
    DropPins,
    DropTemplate,
    Entry,
    Heartbeat,
    JobRecord,
    LinkRecord,
    Pin,
    Put,
    PutAccount,
    PutLaunch,
    PutMesh,
    PutTemplate,
    Roster,
    Tag,
    Write,
)
from ..core.goodput.account import check_account
from ..store.base import Batch, StoreError

_OWNERS = {"template": TEMPLATES, "cordon": CLUSTER, "heartbeat": CLUSTER}
"""The kinds of keys that belong to no job."""


def encode(writes: Mapping[str, Iterable[Write]]) -> Batch:
    """One batch with the same result as each job's writes in their order."""
    drop: list[str] = []
    put: dict[str, bytes] = {}
    for job, job_writes in writes.items():
        values: dict[str, bytes] = {}
        tags: list[Tag] = []
        for write in job_writes:
            if isinstance(write, Tag):
                tags.append(write)
            elif isinstance(write, Drop):
                prefixes = _prefixes(job, write)
                drop += prefixes
                values = {key: v for key, v in values.items() if not key.startswith(prefixes)}
                tags = [] if isinstance(write, DropJob) else tags
            else:
                key, value = _key_and_value(job, write)
                values[key] = value
        if tags:
            values[f"{job}/tags/{tags[0].identity.key}/"] = _encode_tags(tags)
        put.update(values)
    return Batch(tuple(drop), put)


def decode(values: Mapping[str, bytes], own: bool = True) -> dict[str, JobRecord]:
    """Values that are not the store's `own`, such as an archive's, are checked in full."""
    records: dict[str, JobRecord] = {}
    for key, value in values.items():
        try:
            job, kind, _ = key.split("/", 2)
            if _OWNERS.get(kind) != (job if job in (TEMPLATES, CLUSTER) else None):
                raise ValueError("its kind is out of place")
            if job not in records:
                records[job] = JobRecord(job if kind in _OWNERS else check_job_name(job))
            for write in _read(kind, value, own):
                records[job].apply(write)
        except (DecodeError, InvalidMeshError, ValueError) as error:
            raise StoreError(f"the stored value {quoted(key)} is corrupt: {error}") from error
    return records


def _mesh_key(kind: str, mesh_name: str) -> str:
    job, _, name = mesh_name.partition("/")
    return f"{job}/{kind}/{name}/"


def _cordon_key(host: str) -> str:
    return f"{CLUSTER}/cordon/{quote(host, safe='')}/"


def _prefixes(job: str, write: Drop) -> tuple[str, ...]:
    if isinstance(write, DropCordon):
        return (_cordon_key(write.host),)
    if isinstance(write, DropLink):
        return (f"{job}/link/{write.key}/",)
    if isinstance(write, DropTemplate):
        return (f"{job}/template/{write.name}/",)
    if isinstance(write, DropMesh):
        return _mesh_key("mesh", write.name), _mesh_key("pin", write.name)
    return (f"{job}/pin/",) if isinstance(write, DropPins) else (f"{job}/",)


def _key_and_value(job: str, write: Put) -> tuple[str, bytes]:
    if isinstance(write, PutAccount):
        return f"{job}/account/", write.account.SerializeToString(deterministic=True)
    if isinstance(write, Heartbeat):
        return f"{job}/heartbeat/", StoredTime(at=write.at).SerializeToString()
    if isinstance(write, Cordon):
        return _cordon_key(write.host), StoredTime(at=write.at, host=write.host).SerializeToString()
    if isinstance(write, PutLaunch):
        return f"{job}/launch/", write.launch.SerializeToString()
    if isinstance(write, PutTemplate):
        template = codec.write_mesh_version(write.template)
        return f"{job}/template/{template.mesh.name}/", template.SerializeToString()
    if isinstance(write, LinkRecord):
        definition = links.write_definition(write.definition)
        link = stored.StoredLink(definition=definition, tag=write.tag, instances=write.instances)
        return f"{job}/link/{write.definition.key}/", link.SerializeToString()
    if isinstance(write, Entry):
        entry = stored.StoredEntry(number=write.number, entry=write_entry(write))
        if write.post_mortem:
            entry.post_mortem.ParseFromString(write.post_mortem)
        return f"{job}/event/{write.place}/", entry.SerializeToString()
    if isinstance(write, Activity):
        activity = stored.StoredActivity(running=write.running, at=write.at)
        return f"{job}/activity/", activity.SerializeToString()
    if isinstance(write, Roster):
        generation = stored.StoredGeneration(
            id=write.id,
            number=write.number,
            store_address=write.store_address,
            recovered=write.recovered,
            workers=write.workers,
            hosts=write.hosts,
            pids=write.pids,
            run_id=write.run_id,
            launch_id=write.launch_id,
            shrunk_from=write.shrunk_from,
            left_over=write.left_over,
            first_generation=write.first_generation,
            agents=write.agents,
        )
        return f"{job}/generation/", generation.SerializeToString()
    key = _mesh_key("pin" if isinstance(write, Pin) else "mesh", write.mesh.mesh.name)
    return key, codec.write_mesh_version(write.mesh).SerializeToString()


def write_entry(entry: Entry) -> pb.TimelineEntry:
    return pb.TimelineEntry(
        at=entry.at,
        kind=entry.kind,
        ranks=codec.write_ranks(entry.ranks) if entry.ranks else None,
        text=entry.text,
        serial=entry.serial,
        count=entry.count,
        last_at=entry.last_at,
        stack=entry.stack,
        user_frame=entry.user_frame,
        host=entry.host,
        site=entry.site,
        duration=entry.duration,
        source=entry.source,
    )


def _read_entry(message: stored.StoredEntry) -> Entry:
    e = message.entry
    ranks = codec.read_ranks(e.ranks) if e.HasField("ranks") else None
    fields = e.serial, e.at, e.kind, ranks, e.text, tuple(e.stack), e.count, e.last_at, e.user_frame
    origin = e.host, e.site, e.duration if e.HasField("duration") else None, e.source
    return Entry(message.number, *fields, message.post_mortem.SerializeToString(), *origin)


def _encode_tags(tags: Iterable[Tag]) -> bytes:
    page = stored.StoredTags()
    for tag in tags:
        identity = codec.write_identity(tag.identity)
        page.tags.add(identity=identity, tag=tag.name, mesh=tag.mesh, site=tag.site)
    return page.SerializeToString()


def _read(kind: str, value: bytes, own: bool) -> list[Write]:
    match kind:
        case "account":
            return [PutAccount(check_account(StoredAccount.FromString(value)))]
        case "heartbeat":
            return [Heartbeat(StoredTime.FromString(value).at)]
        case "cordon":
            cordon = StoredTime.FromString(value)
            return [Cordon(cordon.host, cordon.at)]
        case "activity":
            activity = stored.StoredActivity.FromString(value)
            return [Activity(activity.running, activity.at)]
        case "event":
            return [_read_entry(stored.StoredEntry.FromString(value))]
        case "generation":
            g = stored.StoredGeneration.FromString(value)
            if not 0 < len(g.workers) == len(g.hosts) == len(g.pids) == len(g.agents or g.pids):
                raise ValueError("its roster is incomplete")
            roster = tuple(g.workers), tuple(g.hosts), tuple(g.pids), g.run_id, g.launch_id
            elastic = g.shrunk_from, tuple(g.left_over), g.first_generation, tuple(g.agents)
            return [Roster(g.id, g.number, g.store_address, g.recovered, *roster, *elastic)]
        case "launch":
            launch = stored.StoredLaunch.FromString(value)
            if not (launch.stage and 0 < launch.round.nodes == len(launch.seats)):
                raise ValueError("its seats are incomplete")
            return [PutLaunch(launch)]
        case "link":
            link = stored.StoredLink.FromString(value)
            return [LinkRecord(links.read_definition(link.definition), link.tag, link.instances)]
        case "mesh":
            return [PutMesh(codec.read_mesh_version(pb.MeshVersion.FromString(value), own))]
        case "pin":
            return [Pin(codec.read_mesh_version(pb.MeshVersion.FromString(value), own))]
        case "template":
            return [PutTemplate(codec.read_template_version(pb.MeshVersion.FromString(value), own))]
        case "tags":
            page = stored.StoredTags.FromString(value)
            return [
                Tag(codec.read_identity(t.identity, own), t.tag, intern(t.mesh), intern(t.site))
                for t in page.tags
            ]
    raise ValueError("its kind is unknown")
