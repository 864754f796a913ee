"""Under `meshkeeper launch`, a slow, failing or cordoned host gives way to a spare."""

import json

import pytest

from tests.client.agent.kit import Cluster
from tests.support.servers import Server

pytestmark = pytest.mark.long


def hosts_of(starts):
    return "".join(s["MESHKEEPER_NODE_NAME"] for s in sorted(starts, key=lambda s: s["RANK"]))


def start_with_a_spare(cluster, *flags):
    for rank, name in enumerate("ab"):
        cluster.start(name, "--nnodes", 2, "--node-rank", rank, "--no-warm", *flags)
    cluster.starts(2)
    cluster.start("c", "--nnodes", 2, "--no-warm", *flags).says("as a spare")


def finish(cluster):
    cluster.trains_on()
    cluster.finish()
    assert [node.status() for node in cluster.nodes] == [0, 0, 0]
    assert cluster.has_the_weights_of_an_unbroken_run(2)


def test_a_spare_replaces_a_slow_node(cores, tmp_path):
    with (
        Server(tmp_path / "server", "--slow-after", "6s") as server,
        Cluster(tmp_path, server) as cluster,
    ):
        start_with_a_spare(cluster, "--replace-slow", 8)
        (tmp_path / "slow-b").touch()
        assert hosts_of(cluster.starts(4)[2:]) == "ac"
        finish(cluster)
        assert "restarts its workers, because it has been slow" in cluster.nodes[0].output
        assert len(cluster.starts(4)) == 4


def test_a_host_gives_way_at_its_second_fault_and_is_back_when_the_other_is_cordoned(
    cluster, server
):
    def restart(rank, count):
        cluster.trains_on()
        cluster.plant(rank, "kill")
        return hosts_of(cluster.starts(count)[-2:])

    start_with_a_spare(cluster, "--max-restarts", 3)
    assert (restart(1, 4), restart(1, 6)) == ("ab", "ac")
    hosts = json.loads(cluster.meshkeeper("get", "hosts", "-o", "json").stdout)
    assert {h["name"]: h["state"] for h in hosts if h["faults"]} == {"b": "suspect"}
    assert cluster.meshkeeper("cordon", "c").returncode == 0
    assert restart(0, 8) == "ab"
    finish(cluster)
