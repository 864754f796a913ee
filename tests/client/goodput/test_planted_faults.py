"""Real ranks lose known lengths of time, and real hosts are to blame."""

import os
import threading
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from meshkeeper import MeshClient
from tests.client.agent.kit import Cluster
from tests.client.cli.commands import Cli
from tests.client.elastic.kit import await_death, start_spares
from tests.support.servers import Server
from tests.support.waiting import wait_until


@pytest.fixture
def server(tmp_path):
    flags = "--stall-after", "2s", "--slow-after", "6s", "--quiet-after", "3s"
    with Server(tmp_path / "server", *flags) as running:
        yield running


@pytest.fixture
def cli(server):
    return Cli(MESHKEEPER_ADDRESS=server.address)


def on_host(rank):
    return {"MESHKEEPER_NODE_NAME": f"host-{rank}"}


def lost(report, host=...):
    assert report["useful_seconds"] + sum(x["seconds"] for x in report["lost"]) == pytest.approx(
        report["seconds"]
    )
    seconds = Counter()
    for loss in report["lost"]:
        seconds[loss["cause"]] += loss["seconds"] * (host in (..., loss["host"]))
    return seconds


def about(seconds):
    return pytest.approx(seconds, abs=1, rel=0.05)


def train(seconds, work=0.02):
    """All ranks stop at the same step. Returns the number of steps."""
    until, steps = time.monotonic() + seconds, 0
    while True:
        time.sleep(work)
        is_over, steps = torch.tensor(int(time.monotonic() >= until)), steps + 1
        dist.all_reduce(is_over)
        if is_over:
            return steps


def signal_once_it_asks(me, client):
    """A spare that is connected may still be warming up, and gets no rank until it asks."""
    wait_until(lambda: (call := client._membership.session.call) and call.join)
    client._membership.driver.connection.let_send()
    me.signal(f"known-{os.getpid()}")


def read_a_stuck_shard():
    time.sleep(4)


@pytest.mark.long
def test_a_start_stalls_slowness_and_an_outage_are_each_measured(server, ranks, cli):
    def work(me):
        with MeshClient(job="job", device="cpu"):
            time.sleep(2)
            began = time.time()
            train(5)
            steps = train(9, work=0.3 if me.rank == 1 else 0.1)
            train(7)
            if me.rank == 1:
                read_a_stuck_shard()
            train(1)
            time.sleep(5)
            train(2)
            me.signal("outage")
            train(8)
            return began, steps, time.time()

    launch = ranks.start(work, 2, env=on_host)
    wait_until(lambda: server.get("jobs"))
    first_seen = time.time()
    ranks.wait_for("outage")
    server.kill()
    killed_at = time.time()
    time.sleep(3)  # This is the length of the planted outage.
    server.start()
    outage = time.time() - killed_at
    (began, steps, ended), _ = launch.results()

    report = cli.json("goodput", "job")
    print(cli.ok("goodput", "job"), cli.ok("events", "job"), outage, steps, began - first_seen)
    assert report["seconds"] == about(ended - first_seen)
    assert lost(report)["starting"] == about(began - first_seen)
    assert lost(report, "host-1")["stalled"] == about(4)
    assert lost(report, None)["stalled"] == about(5)
    # Slowness is worked out from 20 samples a second, and so is off by about half a second.
    assert lost(report, "host-1")["slow"] == pytest.approx(0.2 * steps, abs=2)
    assert lost(report)["unknown"] == about(outage)
    assert report["longest_wait"]["seconds"] == about(5)
    (stall,) = [x for x in report["lost"] if (x["cause"], x["host"]) == ("stalled", "host-1")]
    assert stall["site"].endswith(" in read_a_stuck_shard")
    assert {h["name"]: h["faults"] for h in cli.json("get", "hosts")} == {"host-0": 0, "host-1": 1}


@pytest.mark.slow
def test_attempts_waits_for_a_spare_and_redoes_the_work_since_its_commit(server, ranks, cli):
    def work(me):
        with MeshClient(job="job", device="cpu") as client:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts():
                with attempt:
                    mesh = client.get_mesh("job", (-1,), ("dp",))
                    if attempt.restore(mesh, replicated="dp"):
                        restored_at = time.time()
                        train(1)
                        continue
                    train(1)
                    attempt.commit({"step": 1})
                    train(4)
                    if me.rank == 1:
                        me.die()
                    train(60)
        return restored_at

    first = ranks.start(work, 2, env=on_host)
    await_death(first, 1)
    died_at = time.time()
    time.sleep(3)  # This is the length of the planted wait.
    spare = start_spares(ranks, work, env=on_host(2))
    waited = time.time() - died_at
    (restored_at,) = spare.results()
    first.results(dead=[1])

    report = cli.json("goodput", "job")
    print(cli.ok("goodput", "job"), cli.ok("events", "job"), waited, restored_at - died_at)
    seconds = lost(report, "host-1")
    assert (seconds["redone"], seconds["waiting"]) == (about(4), about(waited))
    assert seconds["waiting"] + seconds["restarting"] == about(restored_at - died_at)
    assert report["useful_seconds"] == about(2) and report["maybe_redone_seconds"] == 0
    (recovered,) = [e for e in cli.json("events", "job") if e["kind"] == "recovered"]
    assert (recovered["host"], recovered["duration"]) == ("host-1", about(waited))


@pytest.mark.slow
def test_a_host_that_fails_in_two_jobs_is_passed_over_by_the_third(server, ranks, cli):
    def run(job, second_host, spare_hosts):
        """Rank 1 dies. Returns the hosts whose spares got a rank."""

        def work(me):
            with MeshClient(job=job, device="cpu") as client:
                if "MESHKEEPER_SPARE" in os.environ:
                    threading.Thread(target=signal_once_it_asks, args=(me, client)).start()
                was_seated = False
                for attempt in client.attempts():
                    with attempt:
                        was_seated = True
                        attempt.commit({"step": 1})
                        if me.rank == 1:
                            me.wait_for(f"go-{job}")
                            me.die()
            return was_seated

        hosts = f"{job}-host", second_host
        first = ranks.start(work, 2, env=lambda rank: {"MESHKEEPER_NODE_NAME": hosts[rank]})
        spares = [start_spares(ranks, work, env={"MESHKEEPER_NODE_NAME": h}) for h in spare_hosts]
        ranks.signal(f"go-{job}")
        first.results(dead=[1])
        return [h for h, spare in zip(spare_hosts, spares, strict=True) if spare.results()[0]]

    assert run("first", "bad", ["bad", "good"]) == ["bad"]
    assert run("second", "bad", ["bad"]) == ["bad"]
    hosts = {host["name"]: (host["faults"], host["state"]) for host in cli.json("get", "hosts")}
    assert hosts == {"bad": (2, "suspect"), "first-host": (0, "ok"), "second-host": (0, "ok")}
    assert run("third", "unlucky", ["bad", "good"]) == ["good"]


@pytest.mark.slow
def test_launch_prints_what_a_death_and_a_hang_have_cost(server, cores, tmp_path, cli):
    with Cluster(tmp_path, server) as cluster:
        nodes = [cluster.start(name, "--nnodes", 2, "--hang-timeout", 4) for name in "ab"]
        cluster.starts(2)
        cluster.trains_on()
        cluster.plant(1, "kill")
        wait_until(lambda: not (tmp_path / "fault-1").exists())
        killed_at = time.time()
        cluster.starts(4)
        restart = time.time() - killed_at
        cluster.trains_on()
        cluster.plant(1, "hang")
        cluster.starts(6)
        cluster.trains_on()
        cluster.finish()
        assert [node.status() for node in nodes] == [0, 0]
        assert "job has a goodput of" in nodes[0].output and "misbehave" in nodes[0].output
    report = cli.json("goodput", "job")
    print(cli.ok("events", "job"), report, restart)
    (death,) = [x for x in report["lost"] if x["cause"] == "restarting" and not x["site"]]
    assert (death["host"], death["seconds"]) == ("b", about(restart))
    assert lost(report, "b")["stalled"] == about(4) and report["maybe_redone_seconds"] > 0
    host = cli.json("describe", "host", "b")
    assert [fault["kind"] for fault in host["latest"]] == ["hang", "death"]
    assert cli.json("describe", "host", "a")["faults"] == 0
