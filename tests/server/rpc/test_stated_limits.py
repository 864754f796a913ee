"""What is at the limits on sizes passes, and what is past them is refused by name."""

import random

import grpc
import pytest

from meshkeeper_proto import limits
from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.identity import encode_options
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.calls import Operator, lone_worker
from tests.support.servers import Server
from tests.support.streams import Raw

TOO_LONG = "a" * limits.MAX_MESSAGE_BYTES


def test_a_message_past_the_limit_is_refused_at_once_and_by_name(server):
    operator = Operator(server.address)

    def ask_too_much(rpc):
        with lone_worker(rpc, "job") as worker:
            worker.ask(acquire=pb.Acquire(request=2, site=TOO_LONG))

    with pytest.raises(InvalidMeshError, match="the limit is 4 MiB"):
        operator.call("Apply", pb.ApplyRequest(meshes=[{"name": TOO_LONG}]))
    with pytest.raises(InvalidMeshError, match="the limit is 4 MiB"):
        operator.retrying("Work", ask_too_much)


def test_the_coordinator_enforces_the_limit_on_a_client_that_does_not(server):
    with Raw(server).join("job") as raw:
        raw.acquire(site=TOO_LONG)
        with pytest.raises(grpc.RpcError, match=str(limits.MAX_MESSAGE_BYTES)) as ended:
            raw.read()
    assert "the limit is 4 MiB" in str(Operator(server.address).dialer.refusal(ended.value))


def test_the_log_says_once_that_a_large_job_should_have_its_own_coordinator(server):
    with Raw(server) as raw:
        raw.hello("largest-shared", 0, limits.MAX_SHARED_WORLD_SIZE)
        for rank in (1, 2):
            raw.hello("larger", rank, limits.MAX_SHARED_WORLD_SIZE + 1)
        raw.acquire(rank=3)  # Its refusal shows that the Hellos were handled.
        assert raw.read().worker == 4
    [line] = [line for line in server.log.read_text().splitlines() if "of its own" in line]
    assert "WARNING larger has 16385 ranks" in line


def largest_mesh(name):
    """Every list and every text is as long as it may be."""
    size, word = limits.MAX_WORLD_SIZE, "x" * (limits.MAX_NAME_LENGTH - 2)
    options = encode_options({"o": "x" * (limits.MAX_OPTIONS_LENGTH - 8)})
    sizes = [size >> limits.MAX_DIMS - 1] + [2] * (limits.MAX_DIMS - 1)
    dims = tuple(Dim(f"{word}{at}", n, word, options, word) for at, n in enumerate(sizes))
    names = tuple(dim.name for dim in dims)
    flatten = tuple((f"{word[1:]}f{at}", names) for at in range(limits.MAX_FLATTENED))
    ranks = Ranks.of(random.Random(0).sample(range(size), size))
    return codec.write_mesh(Mesh(name, dims, ranks, flatten))


@pytest.mark.slow
def test_the_largest_meshes_are_applied_described_exported_and_imported(server, tmp_path):
    operator, mesh = Operator(server.address, timeout=200), largest_mesh("job/a")
    operator.call("Apply", pb.ApplyRequest(meshes=[mesh]))
    mesh.name = "job/b"
    operator.call("Apply", pb.ApplyRequest(meshes=[mesh]))
    archive = operator.export()
    with Server(tmp_path / "other") as other:
        operator = Operator(other.address, timeout=200)
        assert operator.load(archive) == ["job"]
        described = operator.call("DescribeJob", pb.NameRequest(name="job"))
    assert described.ByteSize() > limits.MAX_MESSAGE_BYTES
    assert described.meshes[1].mesh == mesh
