"""A rank that only the coordinator can't reach is still a good rank."""

import signal
from contextlib import ExitStack

import pytest

from meshkeeper import RankLostError
from tests.client.kit import before_builds, join, members
from tests.client.launchers import total
from tests.client.relay import Relay
from tests.support.servers import Server
from tests.support.waiting import wait_until

on_world_and_subgroup = pytest.mark.parametrize("outsiders", [0, 1], ids=["world", "subgroup"])


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server", "--reconnect-grace", "2s") as running:
        yield running


def lost(server):
    return sorted(worker.rank for worker in server.get("workers") if worker.state == "lost")


@on_world_and_subgroup
def test_a_group_whose_members_lost_the_coordinator_while_building_it_lives_on(
    server, ranks, outsiders
):
    def work(me):
        def lose_the_coordinator():
            me.signal(f"granted-{me.rank}")
            me.wait_for("cut")

        def step():
            mesh = client.get_mesh("job", mesh=[0, 1, 2], lane="own")
            assert total(1, mesh.get_group()) == 3
            return mesh.get_group()

        client = join()
        if me.rank == 3:
            me.wait_for("lost")
            return
        with before_builds(lose_the_coordinator):
            group = step()
        me.wait_for("lost")
        if me.rank == 0:  # The answer comes after all that the coordinator says of the loss.
            client.new_group([0])
        assert all(step() is group for _ in range(3))

    with ExitStack() as cut:
        relays = {rank: cut.enter_context(Relay(server.address)) for rank in (1, 2)}
        addresses = {rank: {"MESHKEEPER_ADDRESS": relay.address} for rank, relay in relays.items()}
        launch = ranks.start(work, 3 + outsiders, env=addresses.get)
        for rank in range(3):
            ranks.wait_for(f"granted-{rank}")
    ranks.signal("cut")
    wait_until(lambda: lost(server) == [1, 2])
    ranks.signal("lost")
    launch.results()


@pytest.mark.slow
@on_world_and_subgroup
def test_a_rank_that_was_paused_past_the_grace_gets_new_groups(server, ranks, outsiders):
    def work(me):
        client = join()
        me.signal(f"joined-{me.rank}")
        if me.rank == 1:
            me.wait_for("paused")
        assert total(1) == me.world_size
        if me.rank == 2:
            return None
        found = members(client.new_group([0, 1], lane="after"))
        me.sync([0, 1])
        if me.rank == 1:
            me.die()
        with pytest.raises(RankLostError) as caught:
            client.new_group([0, 1], lane="too late")
        return found, caught.value.ranks

    launch = ranks.start(work, 2 + outsiders)
    ranks.wait_for("joined-1")
    launch.send(1, signal.SIGSTOP)
    wait_until(lambda: lost(server) == [1])
    ranks.signal("paused")
    launch.send(1, signal.SIGCONT)
    assert launch.results(dead=[1])[0] == ([0, 1], (1,))
