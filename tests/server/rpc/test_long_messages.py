"""A message of many megabytes is refused with its cause, and leaves nothing behind."""

import grpc
import psutil
import pytest

from meshkeeper_proto.limits import MAX_MESSAGE_BYTES, MAX_QUERY_BYTES
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.servers import Server
from tests.support.streams import Raw, channel_to, identity
from tests.support.waiting import wait_until

OWN = "meshkeeper.v1.Coordinator"
SIZE = MAX_MESSAGE_BYTES - 1000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def refusal(server, method, data):
    with channel_to(server) as channel, pytest.raises(grpc.RpcError) as refused:
        list(channel.stream_stream(f"/{method}")(iter([data])))
    assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    return refused.value.details()


@pytest.mark.parametrize(
    "method",
    [
        f"{OWN}/DescribeJob",
        f"{OWN}/ListJobs",
        "grpc.health.v1.Health/Check",
        "grpc.health.v1.Health/Watch",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_query_that_is_too_long_or_no_message_is_refused(server, method):
    too_long = pb.NameRequest(name="a" * MAX_QUERY_BYTES).SerializeToString()
    assert f"the limit is {MAX_QUERY_BYTES}" in refusal(server, method, too_long)
    assert "not the message" in refusal(server, method, b"\xff")


def refuse_an_apply(server):
    meshes = [pb.Mesh(name="no name", dims=[{"lane": "a" * 60_000}])] * (SIZE // 60_100)
    data = pb.ApplyRequest(meshes=meshes).SerializeToString()
    assert "is no mesh name" in refusal(server, f"{OWN}/Apply", data)


def refuse_a_request(server):
    with Raw(server).join("job") as raw:
        wanted = identity((0, [], []), lane="a" * 60_000)
        states = [pb.GroupState(identity=wanted, phase=pb.PHASE_LIVE)] * (SIZE // 60_100)
        raw.send(pb.WorkerMessage(worker=1, report=pb.Report(groups=states)))
        assert "the lane" in raw.read().failure.error.message
        raw.send(pb.WorkerMessage(worker=1, goodbye={}))
        wait_until(lambda: not server.describe("job").summary.workers_connected)


def refuse_a_batch(server):
    assert "not a WorkerBatch" in refusal(server, f"{OWN}/Work", b"\xff" * SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("refuse", [refuse_an_apply, refuse_a_request, refuse_a_batch])
def test_refused_messages_are_freed(server, refuse):
    memory = psutil.Process(server.process.pid).memory_info
    before = memory().rss
    for _ in range(40):
        refuse(server)
    wait_until(lambda: memory().rss < before + 12 * MAX_MESSAGE_BYTES, timeout=10)
