"""An operator's calls on the store of a cluster that has run for long."""

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.durable import Activity, PutMesh, Roster, Tag
from meshkeeper_server.leader import archive, records
from tests.support.calls import line


def _writes(name, size, is_running, lane=""):
    identities = (Identity(Ranks.of([rank]), "nccl", "", lane) for rank in range(size))
    numbers = tuple(range(1, size + 1))
    return [
        PutMesh(MeshVersion(line(name), 1, True)),
        *(Tag(identity, identity.key, name, "train.py:1") for identity in identities),
        Roster(f"{name}-1", 1, "", False, numbers, ("host",) * size, numbers),
        Activity(is_running, 0),
    ]


def operators_calls(operator, idle_jobs, ranks):
    """By name, in an order that works on an empty store.

    Besides small jobs, they store `large`, which runs, and `ended`. Each has a tag for a rank.
    """
    jobs = {f"job-{number}": _writes(f"job-{number}", 2, False) for number in range(idle_jobs)}
    jobs |= {"large": _writes("large", ranks, True), "ended": _writes("ended", ranks, False)}
    data = archive.write(records.encode(jobs).put)
    more = archive.write(records.encode({"large": _writes("large", ranks, True, "more")}).put)
    del jobs
    yield "import", lambda: operator.load(data)
    yield "import, repeated", lambda: operator.load(data)
    yield "import, into a running job", lambda: operator.load(more)
    yield "export", operator.export
    for kind in ("jobs", "meshes", "groups", "workers", "links"):
        yield f"get {kind}", lambda kind=kind: operator.get(kind)
    yield "describe", lambda: operator.call("DescribeJob", pb.NameRequest(name="large"))
    yield "delete", lambda: operator.call("DeleteJob", pb.NameRequest(name="ended"))
