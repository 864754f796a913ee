"""What `diagnose` and the timeline say of a job that has ended."""

import signal
import sys

import pytest

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.client import kit
from tests.client.watching.jobs import await_verdict
from tests.support.servers import Server
from tests.support.waiting import wait_until


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server", "--stall-after", "1s", "--reconnect-grace", "1s") as running:
        yield running


def post_mortem(server):
    def found():
        diagnosis = server.call("Diagnose", pb.NameRequest(name="job"))
        return diagnosis if diagnosis.ended_at else None

    diagnosis = wait_until(found, 30, "the end of the job")
    return diagnosis, server.call("GetTimeline", pb.NameRequest(name="job")).entries


@pytest.mark.parametrize("end", ["timeout", "SIGTERM"])
def test_a_job_that_dies_in_a_hang_ended_while_stalled_on_its_culprit(server, ranks, end):
    def on_rank(me):
        kit.join(group_timeout=3 if end == "timeout" else 60)
        kit.total(1)
        if me.rank == 1:
            me.wait_for("never")
        try:
            kit.total(1)
        except RuntimeError:
            sys.excepthook(*sys.exc_info())  # A forked rank doesn't call it, as a script would.
            raise

    launch = ranks.start(on_rank, 2)
    await_verdict(server, "stalled", [1], timeout=20)
    line = server.call("Diagnose", pb.NameRequest(name="job")).culprits[0].user_frame
    if end == "SIGTERM":
        launch.send(0, signal.SIGTERM)
    launch.processes[0].join(20)
    launch.send(1, signal.SIGTERM)  # As a launcher does once a rank has ended.

    found, timeline = post_mortem(server)
    assert found.verdict == "unknown" and list(codec.read_some_ranks(found.culprit_ranks)) == [1]
    assert "ended while stalled" in found.headline and line and line in found.headline
    assert "resumed" not in [entry.kind for entry in timeline]
    assert (timeline[-1].kind, timeline[-1].user_frame) == ("ended", line)
    assert server.get("jobs")[0].culprit.rank == 1
    if end == "timeout":
        server.kill()
        server.start()
        assert post_mortem(server)[0] == found


@pytest.mark.slow
def test_a_job_that_finishes_while_the_coordinator_is_down_ended_unseen(server, ranks):
    def on_rank(me):
        kit.join()
        kit.total(1)
        me.signal(f"running {me.rank}")
        me.wait_for("finish")

    launch = ranks.start(on_rank, 2)
    for rank in range(2):
        ranks.wait_for(f"running {rank}")
    server.kill()
    ranks.signal("finish")
    launch.results()
    server.start()

    found, timeline = post_mortem(server)
    assert "ended unseen" in found.headline and "rank" not in found.headline and not found.culprits
    assert [entry.kind for entry in timeline] == ["started", "ended"]
    assert not server.get("jobs")[0].failed and not timeline[-1].HasField("ranks")
