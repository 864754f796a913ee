"""An unchanged script under `meshkeeper launch` outlives its workers and its nodes."""

import signal

import pytest

from tests.client.agent.kit import TORCHRUN, are_gone

pytestmark = pytest.mark.slow


def test_one_node_needs_nothing_else_and_outlives_a_kill_and_a_hang(cluster):
    node = cluster.start("a", "--nproc-per-node", 2, "--hang-timeout", 6)
    cluster.starts(2)
    cluster.trains_on()
    cluster.plant(1, "kill")
    node.says("job restarts its workers, because rank 1 on a was killed by SIGKILL")
    cluster.starts(4)
    cluster.plant(0, "hang")
    starts = cluster.starts(6)
    node.says("job restarts its workers, because it has been stalled")
    processes = node.processes()
    cluster.finish()
    assert node.status() == 0
    assert [start["TORCHELASTIC_RESTART_COUNT"] for start in starts] == list("001122")
    assert "in misbehave" in node.output
    assert cluster.has_the_weights_of_an_unbroken_run(2)
    assert are_gone(processes)


@pytest.mark.parametrize("is_torchrun", [False, True], ids=["launch", "torchrun"])
def test_a_spare_takes_the_rank_of_the_first_node(cluster, server, is_torchrun):
    how = {"launcher": (*TORCHRUN, "--rdzv-id", "job", "--max-restarts", 3)} if is_torchrun else {}
    first, second = (cluster.start(name, "--nnodes", 2, **how) for name in "ab")
    cluster.starts(2)
    spare = cluster.start("c", "--nnodes", 2, **how)
    spare.says("keeps c as a spare")
    first.signal_all(signal.SIGKILL)
    starts = cluster.starts(4)
    cluster.finish()
    assert (second.status(), spare.status()) == (0, 0)
    assert {(s["MESHKEEPER_NODE_NAME"], s["RANK"]) for s in starts[2:]} == {("c", "0"), ("b", "1")}
    assert cluster.has_the_weights_of_an_unbroken_run(2)
    texts = [entry.text for entry in cluster.timeline()]
    assert "restarts its workers, because the node a was lost" in texts
    assert cluster.timeline()[-1].kind == "finished"


def test_the_same_exception_twice_ends_the_job_with_that_as_its_last_words(cluster, server):
    cluster.plant(1, "always raise")
    node = cluster.start("a", "--nproc-per-node", 2)
    assert node.status() == 1
    assert len(cluster.starts(4)) == 4
    last_words = node.output.splitlines()[-1]
    assert "the same exception came from the same line twice" in last_words
    assert last_words.endswith("in misbehave: ValueError: a bad batch")
