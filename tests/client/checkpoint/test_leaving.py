"""What real agents do with their files as they leave."""

from pathlib import Path

import pytest

from meshkeeper_proto.v1.meshkeeper_pb2 import NameRequest
from meshkeeper_proto.v1.nodes_pb2 import DrainRequest
from tests.client.agent.kit import Cluster
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("scripts") / "one_file.py"

pytestmark = pytest.mark.slow


def test_a_job_whose_files_cannot_be_written_names_them_and_fails(tmp_path, server):
    with Cluster(tmp_path, server) as cluster:
        flags = "--no-warm", "--checkpoint-memory", "1MiB"
        node = cluster.start("a", *flags, program=(SCRIPT, tmp_path, "exit"))
        assert node.status() == 1
        assert f"has not written {tmp_path}/run/state.pt, because" in node.output.splitlines()[-1]


def test_a_drained_node_hands_over_what_storage_does_not_have_yet(tmp_path, server):
    with Cluster(tmp_path, server) as cluster:
        flags, program = ("--nnodes", "1:2", "--no-warm"), (SCRIPT, tmp_path, "wait")
        nodes = {name: cluster.start(name, *flags, program=program) for name in "ab"}
        wait_until((tmp_path / "saved").exists)
        first = server.call("DescribeJob", NameRequest(name="job")).nodes[0].host
        server.call("Drain", DrainRequest(job="job", host=first))
        wait_until(lambda: any(entry.source == "memory" for entry in cluster.timeline()))
        (tmp_path / "run").unlink()
        assert [node.status() for node in nodes.values()] == [0, 0]
    assert (tmp_path / "run/state.pt").read_bytes() == b"state"
    assert not list(tmp_path.glob(".meshkeeper-*"))
