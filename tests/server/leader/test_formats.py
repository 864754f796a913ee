"""What any release stored must open, whole, in every later one."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from meshkeeper_proto.model.mesh import Dim, Mesh, MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.nodes_pb2 import DUTY_RUN
from meshkeeper_server.store.base import FORMAT_VERSION
from tests.support.nodes import node_state
from tests.support.servers import Server

FORMATS = Path(__file__).with_name("formats")
every_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def check_contents(server, version):
    experts = Mesh(
        "job-42/experts",
        (Dim("a", 1), Dim("ep", 2, "nccl", '{"max_ctas":4}', "experts", 600.0)),
        Ranks.of([1, 0]),
        (("all", ("a", "ep")),),
    )
    assert [codec.read_mesh_version(stored) for stored in server.get("meshes")] == [
        MeshVersion(Mesh("job-42", (Dim("dp", -1), Dim("tp", 1))), 2, applied=True),
        MeshVersion(experts, 1, applied=False),
    ]
    assert {
        group.tag: str(codec.read_identity(group.identity))
        for group in server.get("groups", "job-42")
    } == {
        "mk-d516e41619377e79cc24d6fa": "the group of ranks 0-1 (gloo)",
        "mk-b3413b1fc44336a745d0462f": (
            "the group of ranks 1,0 (nccl, options {\"max_ctas\":4}, lane 'experts')"
        ),
    }
    job = server.describe("job-42")
    assert (job.summary.generation, job.summary.world_size) == (1, 2)
    assert dict(job.pins) == {"job-42": 1, "job-42/experts": 1}
    if version < 3:
        assert server.call("GetGoodput", pb.NameRequest(name="job-42")).ByteSize() == 0
        assert not any(host.faults for host in server.get("hosts"))
    if version >= 2:
        started, failed, ended = server.call("GetTimeline", pb.NameRequest(name="crashed")).entries
        assert (started.kind, failed.kind, ended.kind) == ("started", "failed", "ended")
        assert "ValueError: bad shard" in failed.text
        assert list(codec.read_ranks(failed.ranks).sequence()) == [1]
        assert failed.stack == ["data.py:31 in read_shard"]
    if version >= 3:
        orders = server.call("Attend", node_state("launched", node=7))
        assert (orders.duty, orders.round.restarts, orders.seat.workers) == (DUTY_RUN, 1, 2)
        assert orders.decisions[0].cause.exception == "ValueError: bad shard"


@every_format
def test_a_store_opens(tmp_path, version):
    with closing(sqlite3.connect(tmp_path / "meshkeeper.db")) as db:
        db.executescript((FORMATS / f"{version}.sql").read_text())
    with Server(tmp_path, "--reconnect-grace", "10m") as server:
        check_contents(server, version)
        workers = [
            (worker.rank, worker.host, worker.pid) for worker in server.get("workers", "job-42")
        ]
        assert workers == [(0, "node-0", 7), (1, "node-0", 7)]


@every_format
def test_an_archive_imports(server, version):
    server.call(
        "Import", iter([pb.ArchivePiece(data=(FORMATS / f"{version}.archive").read_bytes())])
    )
    check_contents(server, version)
