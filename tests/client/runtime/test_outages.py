"""A coordinator that dies or freezes costs a running job nothing."""

import ctypes
import os

import pytest
from torch.utils.data import DataLoader

from meshkeeper import CoordinatorUnavailableError, MeshClient, MeshkeeperError
from meshkeeper_proto.model.mesh import Dim, Mesh
from tests.client.kit import (
    GRID,
    check_grid,
    join,
    members,
    noise,
    on_both_backends,
    refusal,
    waiting,
)
from tests.client.relay import Relay
from tests.support.waiting import wait_until


@pytest.mark.parametrize(("stop", "resume"), [("kill", "start"), ("freeze", "thaw")])
@on_both_backends
def test_training_goes_on_without_the_coordinator(server, ranks, stop, resume):
    def work(me):
        client = join()
        mesh = client.get_mesh("job", **GRID)
        client.release(client.get_mesh("job/again", (2, 2)))
        spare = client.new_group(lane="spare")
        me.signal(f"ready-{me.rank}")
        me.wait_for("stopped")
        for _ in range(10):
            check_grid(client.get_mesh("job"))
        assert MeshClient(job="job").get_mesh("job", **GRID) is mesh
        assert client.new_group(members(mesh.get_group("tp"))) is mesh.get_group("tp")
        check_grid(client.get_mesh("job/again"))
        client.release(spare)
        hasty = MeshClient(timeout=0.2)
        assert "127.0.0.1" in refusal(CoordinatorUnavailableError, hasty.new_group, lane="new")
        me.signal(f"trained-{me.rank}")
        assert members(client.new_group(lane="new")) == [0, 1, 2, 3]
        assert members(client.new_group(lane="spare")) == [0, 1, 2, 3]

    launch = ranks.start(work)
    for rank in range(4):
        ranks.wait_for(f"ready-{rank}")
    getattr(server, stop)()
    ranks.signal("stopped")
    for rank in range(4):
        ranks.wait_for(f"trained-{rank}")
    getattr(server, resume)()
    launch.results()
    assert server.get("jobs")[0].generation == 1


@on_both_backends
def test_a_waiting_request_outlives_the_coordinator(server, ranks):
    def work(me):
        client = join()
        if me.rank == 3:
            me.wait_for("killed")
        check_grid(client.get_mesh("job", **GRID))

    launch = ranks.start(work)
    wait_until(lambda: server.get("meshes") and waiting(server) == [0, 1, 2])
    server.kill()
    ranks.signal("killed")
    server.start()
    launch.results()


def through(relay):
    return lambda rank: {"MESHKEEPER_ADDRESS": relay.address} if rank == 1 else {}


def test_a_defined_mesh_takes_one_request(server, ranks):
    with Relay(server.address) as relay:
        ranks.run(lambda me: check_grid(join().get_mesh("job", **GRID)), env=through(relay))
    assert [kind for kind in relay.requests if kind in ("mesh", "acquire")] == ["mesh"]
    assert [stored.mesh.name for stored in server.get("meshes")] == ["job"]


@pytest.mark.parametrize(
    ("lost", "by_name"), [("joined", False), ("mesh", True), ("grants", True), ("grants", False)]
)
def test_the_coordinator_dies_having_told_only_some_members(server, ranks, lost, by_name):
    def work(me):
        definition = {} if by_name else {"mesh_shape": (3,), "lane": "x"}
        return members(join().get_mesh("job", **definition).get_group())

    if by_name:
        server.apply(Mesh("job", (Dim("dp", 3, lane="x"),)))
    with Relay(server.address, holding=lost) as relay:
        launch = ranks.start(work, 3, env=through(relay))
        wait_until(lambda: relay.held)
        server.kill()
        relay.holding = None
        server.start()
        assert launch.results() == [[0, 1, 2]] * 3
    assert server.get("jobs")[0].generation == 1
    assert not server.describe("job").errors


@pytest.mark.parametrize("grant", ["late", "lost"])
@on_both_backends
def test_a_member_times_out_just_as_the_others_are_granted(server, ranks, grant):
    def work(me):
        client = join()
        if me.rank == 1:
            me.wait_for("others wait")
            hasty = MeshClient(timeout=1)
            if grant == "late":
                return members(hasty.new_group(lane="x"))
            refusal(CoordinatorUnavailableError, hasty.new_group, lane="x")
        return members(client.new_group(lane="x"))

    with Relay(server.address, holding="grants") as relay:
        launch = ranks.start(work, 3, env=through(relay))
        wait_until(
            lambda: [w.rank for w in server.get("workers") if w.state == "waiting"] == [0, 2]
        )
        ranks.signal("others wait")
        wait_until(lambda: relay.held and relay.withdrawn.is_set())
        if grant == "late":
            relay.deliver()
        relay.holding = None
        assert launch.results() == [[0, 1, 2]] * 3
    assert not server.describe("job").errors


@pytest.mark.slow
def test_forked_loaders_and_a_busy_interpreter_lose_no_worker(server, ranks):
    def work(me):
        client = join()
        group = client.new_group(lane="x")

        def in_child(batch):
            assert "forked" in refusal(MeshkeeperError, client.new_group, lane="x")
            assert "forked" in refusal(MeshkeeperError, client.recover)
            assert "forked" in refusal(MeshkeeperError, MeshClient.get_mesh, "job")
            client.close()
            return os.getpid()

        loader = DataLoader(
            range(4), num_workers=1, collate_fn=in_child, multiprocessing_context="fork"
        )
        for _ in range(3):
            assert os.getpid() not in list(loader)
        if me.rank == 0:
            ctypes.PyDLL(None).sleep(20)  # Unlike CDLL, this keeps the GIL.
        assert members(client.new_group(lane="y")) == members(group) == [0, 1]

    launch = ranks.start(work, 2)
    launch.results()
    assert not noise(launch.output(0))
    assert "is connected but has not asked" in launch.output(1)
    assert "disconnected" not in launch.output(1)
    description = server.describe("job")
    assert not description.lost
    assert not description.errors
