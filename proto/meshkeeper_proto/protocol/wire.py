"""The workers' messages to protobuf, and the coordinator's to protobuf and back."""

from __future__ import annotations

import functools
from dataclasses import asdict

from ..errors import MeshkeeperError, error_of_kind
from ..limits import MAX_BLAME_LENGTH
from ..model.ranks import Ranks
from ..v1 import meshkeeper_pb2 as pb
from . import codec, links, progress
from . import messages as m


def write_from_worker(worker: int, message: m.FromWorker, out: pb.WorkerMessage) -> None:
    out.worker = worker
    match message:
        case m.Hello():
            _write_hello(message, out.hello)
        case m.MeshRequest(request, name, definition, site, turn, wants, template):
            mesh = codec.write_mesh(definition) if definition else None
            out.mesh.CopyFrom(
                pb.MeshRequest(request=request, name=name, definition=mesh, site=site, turn=turn)
            )
            out.mesh.template = template
            _write_wants(wants, out.mesh)
        case m.Acquire(request, wants, mesh_name, site, turn):
            out.acquire.CopyFrom(pb.Acquire(request=request, mesh=mesh_name, site=site, turn=turn))
            _write_wants(wants, out.acquire)
        case m.Report():
            _write_report(message, out.report)
        case m.Inquire(request, withdraw):
            out.inquire.CopyFrom(pb.Inquire(request=request, withdraw=withdraw))
        case m.Goodbye(died):
            out.goodbye.CopyFrom(pb.Goodbye(died=died))
        case m.Confirm(generation, rank):
            out.confirm.CopyFrom(pb.Confirm(generation=generation, rank=rank))
        case m.Crash():
            progress.write_crash(message, out.crash)
        case m.Progress():
            progress.write_progress(message, out.progress)
        case links.LinkState():
            out.link.CopyFrom(links.write_state(message))


def _write_wants(wants: m.Wants, out: pb.MeshRequest | pb.Acquire) -> None:
    for identity, consumed in wants:
        out.wants.add(identity=codec.write_identity(identity), consumed=consumed)


def _write_hello(hello: m.Hello, out: pb.Hello) -> None:
    claim = hello.claim
    out.epoch, out.generation = hello.epoch, hello.generation
    out.parked, out.recovering = hello.parked, hello.recovering
    out.job, out.rank, out.world_size = claim.job, claim.rank, claim.world_size
    out.host, out.pid, out.run_id = claim.host, claim.pid, claim.run_id
    out.launch_id, out.release = claim.launch_id, claim.release
    out.generation_number, out.watched = hello.generation_number, hello.watched
    out.beacon, out.on_probation = hello.beacon, hello.on_probation
    _write_origin(hello.origin, out.origin)
    out.spare, out.watch_only, out.agent = claim.spare, claim.watch_only, claim.agent
    if claim.launch_rank is not None:
        out.launch_rank = claim.launch_rank
    if hello.terms:
        out.terms.CopyFrom(pb.Terms(**asdict(hello.terms)))
    if node := claim.node:
        out.node.rank, out.node.id = node.rank, node.id
    if join := hello.join:
        out.join.request, out.join.mesh = join.request, join.mesh
        out.join.store_address = join.store_address
    if hello.report:
        _write_report(hello.report, out.report)


def _write_origin(origin: m.Origin | None, out: pb.Origin) -> None:
    if origin:
        out.generation, out.world_size = origin.generation, origin.world_size
        out.run_id, out.launch_id = origin.run_id, origin.launch_id


def _read_origin(origin: pb.Origin) -> m.Origin | None:
    if not origin.generation:
        return None
    return m.Origin(origin.generation, origin.world_size, origin.run_id, origin.launch_id)


def _write_report(report: m.Report, out: pb.Report) -> None:
    out.standing, out.hits = report.standing, report.hits
    if report.restored_age is not None:
        out.restored_age = report.restored_age
    for state in report.groups:
        group = out.groups.add(
            identity=codec.write_identity(state.identity),
            consumed=state.consumed,
            phase=pb.Phase.ValueType(state.phase),
            reason=state.reason,
            connected=state.connected,
        )
        if state.culprits:
            group.culprits.CopyFrom(_write_culprits(state.culprits))
        if state.traffic:
            group.traffic.collectives = state.traffic.collectives
            group.traffic.balance = state.traffic.balance


def write_to_worker(
    worker: int, message: m.ToWorker | m.ToSampler, out: pb.CoordinatorMessage
) -> None:
    out.worker = worker
    match message:
        case m.Grants(request, grants):
            body = out.grants
            body.request, add = request, body.grants.add
            for grant in grants:
                add(key=grant.key, tag=grant.tag, n=grant.n)
        case m.Joined():
            joined = out.joined
            joined.request, joined.generation = message.request, message.generation
            joined.number, joined.recovered = message.number, message.recovered
            joined.store_address, joined.elastic = message.store_address, message.elastic
            joined.rank, joined.world_size = message.rank, message.world_size
            joined.knows_links = joined.knows_templates = True
            joined.release = message.release
            _write_origin(message.origin, joined.origin)
        case links.LinkNews():
            out.link.CopyFrom(links.write_news(message))
        case m.Standby(outlook, origin, release):
            out.standby.outlook, out.standby.release = pb.Outlook.ValueType(outlook), release
            _write_origin(origin, out.standby.origin)
        case m.Growth(generation, offered):
            out.growth.CopyFrom(pb.Growth(generation=generation, offered=offered))
        case m.MeshReply(request, mesh):
            out.mesh.request = request
            out.mesh.mesh.CopyFrom(_write_mesh_version(mesh))
        case m.Waiting(request, explanation):
            out.waiting.CopyFrom(pb.Waiting(request=request, explanation=explanation))
        case m.Failure(request, error):
            out.failure.CopyFrom(pb.Failure(request=request, error=_write_error(error)))
        case m.Spoiled(generation, key, n, error, presumed):
            out.spoiled.CopyFrom(
                pb.Spoiled(
                    generation=generation,
                    key=key,
                    n=n,
                    error=_write_error(error),
                    presumed=presumed,
                )
            )
        case m.Broken(generation, error):
            out.broken.CopyFrom(pb.Broken(generation=generation, error=_write_error(error)))
        case m.Suspect(generation, rank, beacon, lost):
            out.suspect.CopyFrom(
                pb.Suspect(generation=generation, rank=rank, beacon=beacon, lost=lost)
            )
        case m.Recovering(generation, close):
            out.recovering.CopyFrom(pb.Recovering(generation=generation, close=close))
        case m.Probe(generation, probe, stack, pid):
            out.probe.CopyFrom(pb.Probe(generation=generation, id=probe, stack=stack, pid=pid))
        case m.Blame(generation, text):
            out.blame.CopyFrom(pb.Blame(generation=generation, text=text[:MAX_BLAME_LENGTH]))


# Every rank of a job is sent the same one.
_write_mesh_version = functools.lru_cache(maxsize=16)(codec.write_mesh_version)


def read_to_worker(message: pb.CoordinatorMessage) -> m.ToWorker | m.ToSampler | None:
    """None for a kind of message that only a newer release knows."""
    match message.WhichOneof("body"):
        case "grants":
            grants = tuple(m.Grant(g.key, g.tag, g.n) for g in message.grants.grants)
            return m.Grants(message.grants.request, grants)
        case "joined":
            j = message.joined
            seat = j.rank, j.world_size, j.elastic, _read_origin(j.origin), j.release
            return m.Joined(j.request, j.generation, j.number, j.store_address, j.recovered, *seat)
        case "standby" if message.standby.outlook in map(int, m.Outlook):
            standby = message.standby
            origin = _read_origin(standby.origin)
            return m.Standby(m.Outlook(standby.outlook), origin, standby.release)
        case "link":
            return links.read_news(message.link)
        case "growth":
            return m.Growth(message.growth.generation, message.growth.offered)
        case "mesh":
            return m.MeshReply(message.mesh.request, codec.read_mesh_version(message.mesh.mesh))
        case "waiting":
            return m.Waiting(message.waiting.request, message.waiting.explanation)
        case "failure":
            return m.Failure(message.failure.request, _read_error(message.failure.error))
        case "spoiled":
            s = message.spoiled
            return m.Spoiled(s.generation, s.key, s.n, _read_error(s.error), s.presumed)
        case "broken":
            return m.Broken(message.broken.generation, _read_error(message.broken.error))
        case "suspect":
            suspect = message.suspect
            return m.Suspect(suspect.generation, suspect.rank, suspect.beacon, suspect.lost)
        case "recovering":
            return m.Recovering(message.recovering.generation, tuple(message.recovering.close))
        case "probe":
            p = message.probe
            return m.Probe(p.generation, p.id, p.stack, p.pid)
        case "blame":
            return m.Blame(message.blame.generation, message.blame.text[:MAX_BLAME_LENGTH])
    return None


def _write_error(error: MeshkeeperError) -> pb.Error:
    ranks = _write_culprits(error.ranks) if error.ranks else None
    return pb.Error(kind=type(error).__name__, message=str(error), ranks=ranks)


@functools.lru_cache(maxsize=16)  # Every waiter of a huge job is sent the same ones.
def _write_culprits(ranks: tuple[int, ...]) -> pb.RankList:
    return codec.write_ranks(Ranks.of(ranks))


def _read_error(error: pb.Error) -> MeshkeeperError:
    ranks = codec.read_some_ranks(error.ranks)
    return error_of_kind(error.kind, error.message, ranks)
