"""Export, import and retention, on real coordinators."""

import json
import random

import pytest

from meshkeeper_proto.errors import InvalidConfigError, MeshConflictError, QuotaExceededError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Dim, Mesh, MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_server.core.durable import Activity, Pin, PutMesh, Roster, Tag
from meshkeeper_server.leader import archive, records
from tests.support.calls import Operator, line, lone_worker
from tests.support.servers import Server
from tests.support.streams import Raw, identity
from tests.support.waiting import wait_until


def archive_of(**writes):
    return archive.write(records.encode(writes).put)


def contents(data):
    """Each job's durable state, but for the time of its last activity."""
    jobs = records.decode(archive.read(data))
    return {name: (job.meshes, job.pins, job.tags, job.roster) for name, job in jobs.items()}


def test_state_moves_from_sqlite_to_etcd(server, etcd, tmp_path):
    old = Operator(server.address)
    old.apply(line("a", 2), line("b/x"))
    old.apply(line("a", 4))
    tag = old.run_job("b", "lane")
    data = old.export()
    with Server(tmp_path / "new", store=etcd.url(tmp_path.name)) as target:
        new = Operator(target.address)
        assert new.load(data) == new.load(data) == ["a", "b"]
        target.stop()
        target.start()
        assert contents(new.export()) == contents(data)
        assert new.get("meshes") == old.get("meshes")
        assert [group.tag for group in new.get("groups")] == [tag]
        assert [applied.version for applied in new.apply(line("a", 8))] == [3]


@pytest.mark.long
def test_a_job_of_131072_ranks_fits_in_a_default_etcd(etcd, tmp_path):
    size, rng = 131_072, random.Random(0)
    layout = rng.sample(range(size), size)
    mesh = MeshVersion(Mesh("big", (Dim("dp", size // 8), Dim("tp", 8)), Ranks.of(layout)), 1, True)
    groups = [layout[i : i + 8] for i in range(0, size, 8)] + [layout[i::8] for i in range(8)]
    identities = [Identity(Ranks.of(group), "nccl", "", "") for group in groups]
    hosts = tuple(f"trainer-{rank // 8}.training.svc.cluster.local" for rank in range(size))
    workers = tuple(rng.getrandbits(64) for _ in range(size))
    roster = Roster("id", 1, "", False, workers, hosts, tuple(range(size)))
    tags = [Tag(identity, identity.key) for identity in identities]
    data = archive_of(big=[PutMesh(mesh), Pin(mesh), roster, *tags, Activity(False, 0)])
    with Server(tmp_path, store=etcd.url(tmp_path.name)) as server:
        operator = Operator(server.address, timeout=200)
        operator.load(data)
        stored = operator.export()
    assert len(archive.read(data)["big/generation/"]) > 4 << 20
    assert archive.read(stored)["big/activity/"] != archive.read(data)["big/activity/"]
    assert contents(stored) == contents(data)


def test_an_import_never_overwrites_and_is_all_or_nothing(server):
    operator = Operator(server.address)
    operator.apply(line("b", 2))
    before = operator.export()
    data = archive_of(**{job: [PutMesh(MeshVersion(line(job, 4), 1, True))] for job in "ab"})
    with pytest.raises(MeshConflictError, match=r"nothing was imported.* for b\."):
        operator.load(data)
    assert operator.export() == before


def test_an_import_opens_a_running_job_and_counts_against_quotas(tmp_path):
    (tmp_path / "tokens").write_text(f"{'o' * 20}\n{'t' * 20} jobs=team-* max-meshes=2\n")
    roster = Roster("id", 1, "", False, (1, 2), ("host", "host"), (1, 2))
    stored = [PutMesh(MeshVersion(line("team-old"), 1, True)), Activity(False, 0)]
    data = archive_of(running=[roster, Activity(True, 0)], **{"team-old": stored})
    with Server(tmp_path, "--token-file", tmp_path / "tokens") as server:
        operator, team = (Operator(server.address, token=letter * 20) for letter in "ot")
        team.apply(line("team-new"))
        operator.load(data)
        wait_until(lambda: len(operator.get("workers", "running")) == 2)
        with pytest.raises(QuotaExceededError, match="max-meshes"):
            team.apply(line("team-more"))


def test_an_import_adds_to_a_running_job_whose_workers_stay_connected(server):
    operator = Operator(server.address)
    old = Identity(Ranks.of([0]), "gloo", "", "old")
    data = archive_of(job=[PutMesh(MeshVersion(line("job/old"), 3, True)), Tag(old, "kept")])
    other_tag = archive_of(job=[Tag(old, "other")])
    other_mesh = archive_of(job=[PutMesh(MeshVersion(line("job/new", 4), 1, True))])
    with Raw(server).join("job") as worker:
        operator.apply(line("job/new"))
        assert operator.load(data) == operator.load(data) == ["job"]
        for other in (other_tag, other_mesh):
            with pytest.raises(MeshConflictError, match="nothing was imported"):
                operator.load(other)
        worker.acquire(identity((0, [], []), lane="old"))
        assert [grant.tag for grant in worker.read().grants.grants] == ["kept"]
    server.stop()
    server.start()
    meshes, _, tags, _ = contents(operator.export())["job"]
    assert {name: stored.version for name, stored in meshes.items()} == {"job/new": 1, "job/old": 3}
    assert [tag.name for tag in tags.values()] == ["kept"]


@pytest.mark.parametrize("is_same_generation", [True, False])
def test_a_running_job_gets_only_its_own_generations_pins(server, is_same_generation):
    operator, mesh = Operator(server.address), MeshVersion(line("job"), 1, True)
    with Raw(server).join("job") as worker:
        id_ = worker.generation if is_same_generation else "earlier"
        roster = Roster(id_, 1, "", False, (1,), ("host",), (1,))
        operator.load(archive_of(job=[roster, PutMesh(mesh), Pin(mesh)]))
        assert dict(server.describe("job").pins) == ({"job": 1} if is_same_generation else {})


def test_a_damaged_archive_is_refused(server):
    operator = Operator(server.address)
    mesh = [PutMesh(MeshVersion(line("a"), 1, True)), Activity(False, 0)]
    good = archive_of(a=mesh)
    header, first, second, end = good.splitlines(keepends=True)
    misplaced = {key.replace("a/", "b/", 1): value for key, value in archive.read(good).items()}
    for data, message in [
        (b"", "no archive"),
        (b"name: job-42\n", "no archive"),
        (json.dumps({"meshkeeper_archive": 99}).encode(), "format 99.*upgrade"),
        (header + first + second, "cut short"),
        (good[:-10], "cut short"),
        (header + second + end, "damaged"),
        (good + good, "damaged"),
        (header + b"[" * 100_000, "damaged"),
        (header + b'{"key": 1, "value": ""}\n' + end, "damaged"),
        (archive.write({"a/mesh//": b"\xff"}), "damaged.*a/mesh//"),
        (archive.write({"../activity/": b""}), "no job name"),
        (archive.write(misplaced), "another job's mesh"),
    ]:
        with pytest.raises(InvalidConfigError, match=message):
            operator.load(data)
    assert operator.jobs() == []
    assert operator.load(good.replace(b"\n", b"\r\n")) == ["a"]


def test_retention_deletes_only_idle_jobs_that_no_file_declares(tmp_path):
    (tmp_path / "meshes.yaml").write_text("{name: declared, dims: [{name: dp, size: -1}]}")
    with Server(tmp_path, "--retention", "1s", "--meshes", tmp_path / "meshes.yaml") as server:
        operator = Operator(server.address)

        def while_one_runs(rpc):
            with lone_worker(rpc, "running"):
                operator.apply(line("idle"))
                wait_until(lambda: operator.jobs() == ["declared", "running"])

        Operator(server.address).retrying("Work", while_one_runs)
        wait_until(lambda: list(contents(operator.export())) == ["declared"])
