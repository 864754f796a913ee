"""Nodes come and go, and so does their coordinator. These workers form no process group."""

import json
import signal
from pathlib import Path

import pytest

from tests.client.agent.kit import SCRIPTS, TORCHRUN, are_gone
from tests.support.etcd import EtcdCluster
from tests.support.replicas import Replicas
from tests.support.waiting import wait_until


def by_rank(starts):
    return sorted(starts, key=lambda start: start["RANK"])


def signal_of(cluster, start):
    path = cluster.folder / f"signal-{start['pid']}"
    return path.read_text() if path.exists() else None


def test_a_node_that_fails_its_check_is_kept_out_and_each_failure_is_reported(idle_cluster, server):
    cluster, folder = idle_cluster, idle_cluster.folder
    check = "echo $MESHKEEPER_NODE_NAME >> checks; test ! -e broken-$MESHKEEPER_NODE_NAME"
    flags = ("--check", check, "--on-failure", "cat >> failures", "--max-restarts", 2)
    (folder / "broken-a").touch()
    broken, first = (cluster.start(name, *flags) for name in "ab")
    assert broken.status() == 1
    assert "keeps the node a out, because its --check exited with status 1" in broken.output
    cluster.starts(1)
    spare = cluster.start("c", *flags)
    spare.says("keeps c as a spare")
    cluster.plant(0, "raise")
    cluster.starts(2)
    (folder / "broken-b").touch()
    cluster.plant(0, "kill")
    assert first.status() == 1
    assert [start["MESHKEEPER_NODE_NAME"] for start in cluster.starts(3)] == ["b", "b", "c"]
    cluster.plant(0, "kill")
    assert spare.status() == 1
    assert "it has used up --max-restarts 2" in spare.output.splitlines()[-1]
    assert sorted((folder / "checks").read_text().split()) == list("abbbc")
    failures = list(map(json.loads, (folder / "failures").read_text().splitlines()))
    assert [(f["decision"], f["host"], f["exception"], f["exit_code"]) for f in failures] == [
        ("restarted", "b", "ValueError: a bad batch", 1),
        ("restarted", "b", None, -9),
        ("ended", "c", None, -9),
    ]


def test_a_job_shrinks_at_a_signal_grows_again_and_ends_with_its_last_node(idle_cluster, server):
    cluster, flags = idle_cluster, ("--nnodes", "1:2")
    for name in "ab":
        cluster.start(name, *flags)
    first, second = by_rank(cluster.starts(2))
    cluster.node_of(first).signal(signal.SIGINT)
    assert cluster.node_of(first).status() == 1  # Although its worker has exited with 0.
    assert signal_of(cluster, first) == "SIGINT"
    assert cluster.starts(3)[-1]["WORLD_SIZE"] == "1"
    nodes = cluster.node_of(second), cluster.start("c", *flags)
    assert [start["WORLD_SIZE"] for start in cluster.starts(5)[3:]] == ["2", "2"]
    processes = [process for node in nodes for process in node.processes()]
    for node in nodes:
        node.signal(signal.SIGTERM)
    assert [node.status() for node in nodes] == [1, 1]
    assert are_gone(processes)
    wait_until(lambda: cluster.timeline()[-1].kind == "ended")


@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
def test_a_drained_node_exits_with_0_and_a_spare_takes_over(idle_cluster, server, launcher):
    cluster = idle_cluster
    how = {"launcher": (*TORCHRUN, "--rdzv-id", "job")} if launcher == "torchrun" else {}
    first = cluster.start("a", **how)
    (start,) = cluster.starts(1)
    spares = [cluster.start(name, **how) for name in "bc"]
    for spare in spares:
        spare.says("as a spare")
    assert cluster.meshkeeper("drain", "job", "a").stdout.endswith("a has left job\n")
    assert (first.status(), signal_of(cluster, start)) == (0, "SIGTERM")
    cluster.starts(2)
    cluster.finish()
    assert [spare.status() for spare in spares] == [0, 0]


def test_nothing_outlives_an_agent_that_is_killed(idle_cluster):
    node = idle_cluster.start("a", "--nproc-per-node", 2)
    idle_cluster.starts(2)
    node.standbys(2)
    processes = node.processes()
    (folder,) = (Path(p.cwd()) for p in processes if "meshkeeper_server" in p.cmdline())
    node.signal(signal.SIGKILL)
    assert are_gone(processes)
    assert not folder.exists()


@pytest.mark.slow
def test_a_restart_waits_for_the_coordinator_but_the_finish_does_not(idle_cluster, server):
    cluster = idle_cluster
    nodes = [cluster.start(name, "--nnodes", 2) for name in "abc"]
    cluster.starts(2)
    wait_until(lambda: any("as a spare" in node.output for node in nodes))
    server.kill()
    cluster.plant(1, "kill")
    nodes[0].says("can't reach its coordinator")
    assert len(cluster.starts(2)) == 2
    server.start()
    cluster.starts(4)
    for node in nodes:
        node.says("restarts its workers, because rank 1")
    server.kill()
    cluster.finish()
    assert [node.status() for node in nodes] == [0, 0, 0]


@pytest.mark.slow
def test_a_failure_at_a_failover_leads_to_one_restart(idle_cluster, tmp_path):
    cluster = idle_cluster
    with EtcdCluster(tmp_path) as etcd, Replicas(tmp_path, etcd.url(), count=2) as replicas:
        cluster.env["MESHKEEPER_ADDRESS"] = replicas.addresses
        nodes = [cluster.start(name, "--nnodes", 2) for name in "ab"]
        before = by_rank(cluster.starts(2))
        replicas.leader().kill()
        cluster.plant(0, "kill")
        after = by_rank(cluster.starts(4)[2:])
        cluster.finish()
        assert [node.status() for node in nodes] == [0, 0]
    assert list(map(cluster.node_of, after)) == list(map(cluster.node_of, before))
    assert [node.output.count("restarts its workers") for node in nodes] == [1, 1]


@pytest.mark.slow
def test_a_node_that_was_given_up_kills_its_workers_and_becomes_a_spare(idle_cluster, server):
    cluster = idle_cluster
    nodes = [cluster.start(name, "--nnodes", 2) for name in "abc"]
    stale = by_rank(cluster.starts(2))[0]
    frozen = cluster.node_of(stale)
    frozen.signal_all(signal.SIGSTOP)
    cluster.starts(4)
    frozen.signal_all(signal.SIGCONT)
    frozen.says("as a spare")
    cluster.finish()
    assert [node.status() for node in nodes] == [0, 0, 0]
    assert signal_of(cluster, stale) is None  # It had no chance to save its old state.
    assert len(cluster.starts(4)) == 4


def test_another_launch_of_the_same_name_is_refused_or_waits_its_turn(idle_cluster, server):
    cluster = idle_cluster
    first = cluster.start("a")
    cluster.starts(1)
    other = cluster.start("b", program=(SCRIPTS / "idle.py", cluster.folder, "--lr=2"))
    queued = cluster.start("c", MESHKEEPER_RUN_ID="second")
    assert other.status() != 0
    queued.says("waits")
    assert len(cluster.starts(1)) == 1
    cluster.finish()
    assert (first.status(), queued.status()) == (0, 0)
    assert [start["TORCHELASTIC_RESTART_COUNT"] for start in cluster.starts(2)] == ["0", "0"]
