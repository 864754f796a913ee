"""Nodes come and go, and so does their coordinator. These workers form no process group."""

import json
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.client.agent.kit import SCRIPTS, TORCHRUN, are_gone
from tests.support.etcd import EtcdCluster
from tests.support.ports import free_port
from tests.support.replicas import Replicas
from tests.support.waiting import wait_until


def by_rank(starts):
    return sorted(starts, key=lambda start: start["RANK"])


def signal_of(cluster, start):
    path = cluster.folder / f"signal-{start['pid']}"
    return path.read_text() if path.exists() else None


@contextmanager
def path_to(address):
    """Gives another address of a server, whose connections are cut as the block ends."""
    host, _, port = address.rpartition(":")
    sockets = [listener := socket.create_server(("127.0.0.1", 0))]

    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def accept():
        with suppress(OSError):
            while ends := (listener.accept()[0], socket.create_connection((host, port))):
                sockets.extend(ends)
                for way in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=way, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
    finally:
        for end in sockets:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
def test_a_drained_node_exits_as_asked_and_a_spare_takes_over(idle_cluster, server, launcher):
    cluster = idle_cluster
    how = {"launcher": (*TORCHRUN, "--rdzv-id", "job")} if launcher == "torchrun" else {}
    first = cluster.start("a", **how)
    (start,) = cluster.starts(1)
    flags = () if how else ("--drain-status", 75)
    spares = [cluster.start(name, *flags, **how) for name in "bc"]
    for spare in spares:
        spare.says("as a spare")
    assert cluster.meshkeeper("drain", "job", "a").stdout.endswith("a has left job\n")
    assert (first.status(), signal_of(cluster, start)) == (0, "SIGTERM")
    second = cluster.node_of(cluster.starts(2)[1])
    (last,) = set(spares) - {second}
    cluster.meshkeeper("drain", "job", second.name)
    assert second.status() == (75 if flags else 0)
    cluster.starts(3)
    cluster.finish()
    assert last.status() == 0


def test_a_hang_timeout_also_ends_a_job_whose_only_worker_is_stopped(idle_cluster):
    node = idle_cluster.start("a", "--hang-timeout", 0.5)
    idle_cluster.starts(1)
    idle_cluster.plant(0, "freeze")
    idle_cluster.starts(2)
    idle_cluster.finish()
    assert node.status() == 0
    assert "kills the workers on a, because a signal has stopped them" in node.output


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
def test_a_node_that_only_the_coordinator_misses_is_left_alone(idle_cluster, server):
    cluster = idle_cluster
    with path_to(server.address) as address:
        cut_off = cluster.start("a", "--nnodes", 2, MESHKEEPER_ADDRESS=address)
        cluster.start("b", "--nnodes", 2)
        cluster.starts(2)
        cluster.start("c", "--nnodes", 2).says("as a spare")
    cut_off.says("can't reach its coordinator")
    cluster.finish()
    assert [node.status() for node in cluster.nodes] == [0, 0, 0]
    assert len(cluster.starts(2)) == 2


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


@pytest.mark.slow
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


@pytest.mark.long
def test_accelerate_launch_gets_a_spare(idle_cluster, server):
    pytest.importorskip("accelerate")
    cluster, launcher = idle_cluster, (sys.executable, "-m", "accelerate.commands.launch")
    flags = ["--multi_gpu", "--num_processes=2", "--num_machines=2", "--rdzv_backend=meshkeeper"]
    flags += [
        "--machine_rank=0",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    for name in "abc":
        cluster.start(name, *flags, launcher=launcher, MESHKEEPER_JOB="job")
    lost = cluster.node_of(by_rank(cluster.starts(2))[0])
    lost.kill()
    starts = cluster.starts(4)[2:]
    cluster.finish()
    assert [cluster.node_of(start).status() for start in starts] == [0, 0]
    assert [start["RANK"] for start in by_rank(starts)] == ["0", "1"]
