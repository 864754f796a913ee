"""Meshes, `attempts()` and links between hosts, with no address set by hand."""

import pytest

from tests.client.elastic.kit import start_spares, trainer
from tests.client.kit import GRID, join, members
from tests.client.links.kit import PAIR, as_job, share
from tests.cluster.kit import NETWORKS


@pytest.mark.parametrize("network", NETWORKS)
def test_meshes_and_links_through_sidecars(make_site, network):
    site = make_site(**NETWORKS[network])
    sidecars = {name: site.start_sidecar(name) for name in "ab"}

    def on(name):
        return {**site.host(name).env, "MESHKEEPER_ADDRESS": sidecars[name]}

    def train(me):
        client = as_job("trainer")
        mesh = client.get_mesh("trainer", **GRID)
        if me.rank == 0:
            share(client.link("weights", PAIR), 7)
        me.sync()
        return members(mesh.get_group("dp"))

    def serve(me):
        share(as_job("engine").link("weights", PAIR), 7)

    engine = site.ranks.start(serve, 1, env=on("b"))
    found = site.ranks.run(train, 4, env=lambda rank: on("aabb"[rank]))
    assert found == [[0, 2], [1, 3]] * 2
    engine.results()


def test_a_host_name_that_does_not_resolve_needs_no_sidecar(make_site):
    site = make_site(names="nothing")

    def work(me):
        with join() as client:
            return members(client.new_group([0, 1], lane="second"))

    assert site.ranks.run(work, 2, env=lambda rank: site.host("ab"[rank]).env) == [[0, 1]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, pytest.param(1, marks=pytest.mark.long)])
def test_attempts_outlive_a_host_that_vanishes(make_site, lost):
    site = make_site(names="loopback")
    hosts = [site.host(name) for name in "abc"]

    def at(job, point, step):
        if job.is_original and (point, step) == ("step", 3):
            job.me.signal(f"at-3-{job.rank}")
            job.me.wait_for("gone")

    launch = site.ranks.start(trainer(at), 4, env=lambda rank: hosts[rank // 2].env)
    for rank in range(4):
        site.ranks.wait_for(f"at-3-{rank}")
    spares = start_spares(site.ranks, trainer(), 2, hosts[2].env)
    site.network.isolate(hosts[lost])
    dead = (2 * lost, 2 * lost + 1)
    for rank in dead:
        launch.kill(rank)
    site.ranks.signal("gone")
    results = [*filter(None, launch.results(dead)), *spares.results()]
    assert [result.history for result in results] == [[2] * 6] * 4
    assert [result.starts[-1][2] for result in results] == [2] * 4
