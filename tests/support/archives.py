"""The store of a cluster that has run for long, as an archive."""

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.durable import Activity, PutMesh, Roster, Tag
from meshkeeper_server.leader import archive, records
from tests.support.calls import line


def large_archive(idle_jobs, ranks):
    """Besides small jobs, it has `large`, which runs, and `ended`. Each has a tag for a rank."""

    def writes(name, size, is_running):
        identities = (Identity(Ranks.of([rank]), "nccl") for rank in range(size))
        numbers = tuple(range(1, size + 1))
        return [
            PutMesh(MeshVersion(line(name), 1, True)),
            *(Tag(identity, identity.key, name, "train.py:1") for identity in identities),
            Roster(f"{name}-1", 1, "", False, numbers, ("host",) * size, numbers),
            Activity(is_running, 0),
        ]

    jobs = {f"job-{number}": writes(f"job-{number}", 2, False) for number in range(idle_jobs)}
    jobs |= {"large": writes("large", ranks, True), "ended": writes("ended", ranks, False)}
    return archive.write(records.encode(jobs).put)


def operators_calls(operator, data):
    """By name, in an order that works on an empty store."""
    yield "import", lambda: operator.load(data)
    yield "import, repeated", lambda: operator.load(data)
    yield "export", operator.export
    for kind in ("jobs", "meshes", "groups", "workers", "links"):
        yield f"get {kind}", lambda kind=kind: operator.get(kind)
    yield "describe", lambda: operator.call("DescribeJob", pb.NameRequest(name="large"))
    yield "delete", lambda: operator.call("DeleteJob", pb.NameRequest(name="ended"))
