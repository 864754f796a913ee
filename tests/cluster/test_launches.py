"""`meshkeeper launch` on several hosts, whose network fails in the ways that real ones do."""

import psutil
import pytest

from tests.client.agent.kit import are_gone
from tests.client.checkpoint.test_launched import SCRIPTS, lines
from tests.cluster.kit import NETWORKS
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def restarts(site):
    return [entry["text"] for entry in site.ask("events", "job") if entry["kind"] == "restarted"]


def finish(site, nodes):
    site.cluster.trains_on()
    site.cluster.finish()
    assert [node.status() for node in nodes] == [0] * len(nodes)
    assert site.cluster.has_the_weights_of_an_unbroken_run()


@pytest.mark.parametrize(
    "network", ["IPv6 only", *(pytest.param(n, marks=pytest.mark.long) for n in list(NETWORKS)[:3])]
)
def test_a_job_outlives_a_worker_and_being_cut_from_its_coordinator(make_site, network):
    site = make_site(**NETWORKS[network])
    nodes = [site.launch(name, "--nnodes", 2, "--no-warm") for name in "ab"]
    site.cluster.starts(2)
    site.cluster.plant(1, "kill")
    site.cluster.starts(4)
    site.network.cut([site.host("a")], [site.head])
    wait_until(lambda: site.node_states()["a"] == "disconnected", what="a node to be missed")
    site.cluster.trains_on()
    site.network.heal()
    finish(site, nodes)
    assert len(restarts(site)) == 1


@pytest.mark.long
def test_of_two_halves_only_the_coordinators_goes_on(make_site):
    site, flags = make_site(names="loopback"), ("--nnodes", "2:4", "--no-warm")
    nodes = [site.launch(name, *flags) for name in "abcd"]
    ranks = sorted(site.cluster.starts(4), key=lambda start: start["RANK"])
    names = [start["MESHKEEPER_NODE_NAME"] for start in ranks]
    site.cluster.trains_on()
    site.network.cut(list(map(site.host, names[:2])), [site.head, *map(site.host, names[2:])])
    second = site.cluster.starts(6)[4:]
    site.cluster.trains_on()
    assert {(s["MESHKEEPER_NODE_NAME"], s["WORLD_SIZE"]) for s in second} == {
        (name, "2") for name in names[2:]
    }
    assert len(site.cluster.starts(6)) == 6
    site.network.heal()
    wait_until(lambda: site.cluster.starts(1)[-1]["WORLD_SIZE"] == "4", 120, "the job to grow")
    finish(site, nodes)


def start_with_a_spare(site):
    """Returns a job's only node, its worker and its spare."""
    seated = site.launch("a", "--no-warm")
    worker = psutil.Process(site.cluster.starts(1)[0]["pid"])
    spare = site.launch("b", "--no-warm")
    spare.says("as a spare")
    site.cluster.trains_on()
    return seated, worker, spare


def test_a_job_whose_only_node_is_cut_off_never_runs_twice(make_site):
    site = make_site()
    seated, worker, spare = start_with_a_spare(site)
    site.network.isolate(site.host("a"))
    spare.says("the node a was lost")
    assert worker.status() == psutil.STATUS_STOPPED
    site.cluster.starts(2)
    site.network.heal()
    seated.says("as a spare")
    assert are_gone([worker])
    finish(site, [seated, spare])


@pytest.mark.long
def test_a_node_pauses_only_while_neither_the_coordinator_nor_its_spare_answers(make_site):
    site = make_site()
    seated, worker, spare = start_with_a_spare(site)
    site.coordinator.kill()
    seated.says("can't reach its coordinator")
    site.cluster.trains_on()
    site.network.isolate(site.host("a"))
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    assert "pauses the workers on a" in seated.output
    site.network.heal()
    site.start_coordinator()
    finish(site, [seated, spare])
    assert not restarts(site)


@pytest.mark.long
def test_a_job_finishes_although_a_fifth_of_all_packets_are_lost(make_site):
    site = make_site()
    nodes = [site.launch(name, "--nnodes", 2, "--no-warm") for name in "ab"]
    site.cluster.starts(2)
    for name in "ab":
        site.host(name).drop("numgen random mod 100 < 20")
    site.cluster.plant(0, "kill")
    site.cluster.starts(4)
    finish(site, nodes)


def test_hosts_that_cannot_reach_each_other_are_told_the_cure(make_site):
    site = make_site(interfaces=2)
    site.network.cut([site.host("a")], [site.host("b")], net=0)
    flags = ("--nnodes", 2, "--no-warm", "--rdzv-conf", "join_timeout=8")
    nodes = [site.launch(name, *flags, "--node-rank", rank) for rank, name in enumerate("ab")]
    assert nodes[1].status() == 1
    last_words = nodes[1].output.splitlines()[-1]
    assert f"b can't reach node 0 at {site.host('a').addresses[0]}:" in last_words
    assert "--local-addr" in last_words


def test_a_checkpoint_in_memory_outlives_a_host_that_vanishes(make_site):
    site = make_site(names="nothing")
    cluster, program = site.cluster, (SCRIPTS / "sharded.py", site.cluster.folder, "fsdp")
    nodes = [site.launch(name, "--nnodes", "1:2", "--no-warm", program=program) for name in "ab"]
    wait_until(lambda: len(lines(cluster)) >= 4, what="some saves")
    site.vanish(nodes[0])
    loaded = wait_until(lambda: [line for line in lines(cluster) if line["event"] == "loaded"])[0]
    (cluster.folder / "stop").touch()
    assert nodes[1].status() == 0
    saved = next(line for line in lines(cluster) if line["step"] == loaded["step"])
    assert (saved["world"], loaded["world"], loaded["digest"]) == (2, 1, saved["digest"])
    assert [e["source"] for e in site.ask("events", "job") if e["kind"] == "restored"] == ["memory"]
