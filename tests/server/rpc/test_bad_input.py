"""Whatever one client sends, it gets an error, and another job goes on."""

import grpc
import psutil
import pytest

from meshkeeper_proto import limits
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.servers import Server
from tests.support.streams import Raw, identity
from tests.support.waiting import wait_until

ALONE = (0, [], [])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def server(shared, request):
    """Checks afterwards that a bystander is still served, and that memory didn't balloon."""
    memory = psutil.Process(shared.process.pid).memory_info
    before = memory().rss
    with Raw(shared) as bystander:
        bystander.join(f"bystander-{abs(hash(request.node.name))}")
        yield shared
        bystander.acquire(identity(ALONE, lane="after"))
        assert bystander.read().HasField("grants")
    assert memory().rss - before < 200 << 20
    assert "Traceback" not in shared.log.read_text()


@pytest.fixture
def job(request):
    return f"job-{abs(hash(request.node.name))}"


@pytest.mark.parametrize(
    ("wants", "cause"),
    [
        ([identity((0, [2**32 - 1] * 3, [1] * 3))], f"the limit is {limits.MAX_WORLD_SIZE}"),
        ([identity((0, [1] * 100, [1] * 100))], "nested too deeply"),
        ([identity((0, [3], [0]))], "rank 0 appears more than once"),
        ([identity((0, [3], [-1]))], "rank -2 is negative"),
        ([identity((0, [2], []))], "one stride for each count"),
        ([identity((0, [2], [1]))], "doesn't fit a world of 1"),
        ([identity()], "must not be empty"),
        ([identity(ALONE, backend='x"} 1\n')], "unprintable"),
        ([identity(ALONE, options="[" * 2000)], "not flat JSON"),
        ([identity(ALONE, lane="x" * 10_000)], "the limit is 128"),
        ([identity(ALONE, lane=str(i)) for i in range(65)], "the limit is 64"),
        (
            [identity((0, [limits.MAX_WORLD_SIZE], [1]), lane=str(i)) for i in range(64)],
            f"limit of {limits.MAX_RANKS_PER_MESSAGE}",
        ),
    ],
)
def test_a_bad_request_fails_alone(server, job, wants, cause):
    with Raw(server) as raw:
        raw.join(job).acquire(*wants)
        failure = raw.read().failure
        assert (failure.request, failure.error.kind) == (2, "InvalidMeshError")
        assert cause in failure.error.message
        assert len(failure.error.message) < 500
        assert server.get("groups", job) == []
        raw.acquire(identity(ALONE), request=3)
        assert raw.read().HasField("grants")


@pytest.mark.parametrize(
    ("name", "rank", "world_size", "cause"),
    [
        ("fine", 0, 2**32 - 1, str(limits.MAX_WORLD_SIZE)),
        ("fine", 4, 4, "rank 4 can't be part of a world of 4"),
        ("../other", 0, 1, "is no job name"),
        ("x" * 129, 0, 1, "the limit is 128"),
    ],
)
def test_a_bad_hello_is_refused(server, name, rank, world_size, cause):
    with Raw(server) as raw:
        raw.hello(name, rank, world_size)
        assert cause in raw.read().failure.error.message
    assert name not in [summary.name for summary in server.get("jobs")]


def test_a_workers_text_cannot_drive_a_terminal(server, job):
    with Raw(server) as raw:
        raw.join(job, 2, host="evil\x1b[2J\nhost")
        raw.acquire(identity((0, [2], [1])), site="train.py\x07:1")
        (wait,) = wait_until(lambda: server.describe(job).waits)
    assert r"evil\x1b[2J\nhost" in wait
    assert r"train.py\x07:1" in wait


@pytest.mark.parametrize("size", [10, limits.MAX_MESSAGE_BYTES + 1])
def test_bytes_that_are_no_message_end_their_stream(server, size):
    with Raw(server) as raw:
        raw.send_bytes(b"\xff" * size)
        with pytest.raises(grpc.RpcError) as ended:
            raw.read()
    assert ended.value.code() in (
        grpc.StatusCode.INVALID_ARGUMENT,
        grpc.StatusCode.RESOURCE_EXHAUSTED,
    )


def test_a_client_that_stops_reading_is_dropped(server, job):
    with Raw(server, ("grpc.http2.bdp_probe", 0)) as raw:
        raw.join(job, 2).acquire(identity((0, [2], [1])))
        inquiry = pb.WorkerMessage(worker=1, inquire=pb.Inquire(request=2))

        def flood():
            raw.send(*[inquiry] * 500)
            return server.describe(job).summary.workers_connected == 0

        wait_until(flood)


def test_an_apply_past_the_limits_stores_nothing(server, job):
    whole = pb.RankList(blocks=[pb.RankBlock(counts=[limits.MAX_WORLD_SIZE], strides=[1])])
    meshes = [pb.Mesh(name=f"{job}/{i}", dims=[pb.Dim(size=-1)], ranks=whole) for i in range(40)]
    with pytest.raises(grpc.RpcError, match=str(limits.MAX_RANKS_PER_MESSAGE)):
        server.call("Apply", pb.ApplyRequest(meshes=meshes))
    assert job not in [summary.name for summary in server.get("jobs")]


def test_a_report_with_an_unknown_phase_harms_no_later_request(server):
    with Raw(server) as raw:
        raw.join("job")
        alone = identity((0, [], []))
        report = pb.Report(groups=[pb.GroupState(identity=alone, consumed=1, phase=99)])
        raw.send(pb.WorkerMessage(worker=1, report=report))
        raw.acquire(alone)
        assert len(raw.read().grants.grants) == 1
