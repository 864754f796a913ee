"""A leader and a standby on a three-member etcd, with real ranks."""

import grpc
import pytest

from meshkeeper_proto.errors import CoordinatorUnavailableError
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.support.calls import Operator, line, lone_worker, want
from tests.support.etcd import EtcdCluster, free_ports
from tests.support.servers import Server
from tests.support.waiting import wait_until


def total(group):
    import torch
    import torch.distributed as dist

    value = torch.ones(1)
    dist.all_reduce(value, group=group)
    return value.item()


def await_waiting(server):
    wait_until(lambda: server.metric("meshkeeper_requests_waiting"), what="a request to wait")


def test_a_request_outlives_its_leader_whether_stopped_or_killed(ranks, replicas):
    def work(me):
        from meshkeeper import MeshClient

        with MeshClient(job="job") as client:
            me.signal(f"joined-{me.rank}")
            groups = []
            for lane in ("stop", "kill"):
                me.wait_for(f"{lane}-{me.rank}")
                groups.append(client.new_group([0, 1], lane=lane))
                me.signal(f"{lane}-done-{me.rank}")
            assert client.get_mesh(template="t").mesh_dim_names == ("dp",)
            return {group.group_name: total(group) for group in groups}

    template = pb.ApplyRequest(templates=[codec.write_mesh(line("t"))])
    Operator(replicas.addresses).call("Apply", template)
    launch = ranks.start(work, 2, env={"MESHKEEPER_ADDRESS": replicas.addresses})
    ranks.wait_for("joined-0")
    for how in ("stop", "kill"):
        replicas.start()
        leader = replicas.leader()
        ranks.signal(f"{how}-0")
        await_waiting(leader)
        getattr(leader, how)()
        ranks.signal(f"{how}-1")
        ranks.wait_for(f"{how}-done-0")
    results = launch.results()
    operator = Operator(replicas.addresses)
    stored = {group.tag: 2 for group in operator.get("groups") if group.identity.lane}
    assert len(stored) == 2
    assert results == [stored, stored]
    assert [job.generation for job in operator.get("jobs")] == [1]


def test_a_frozen_leader_wakes_up_to_write_and_grant_nothing(ranks, replicas):
    def work(me):
        from meshkeeper import MeshClient

        with MeshClient(job="job") as client:
            client.release(client.new_group([0, 1], lane="known"))
            me.signal(f"released-{me.rank}")
            me.wait_for(f"ask-{me.rank}")
            known = client.new_group([0, 1], lane="known")
            me.signal("granted")
            me.wait_for("thawed")
            return total(known), total(client.new_group([0, 1], lane="new"))

    old = replicas.leader()
    launch = ranks.start(work, 2, env={"MESHKEEPER_ADDRESS": replicas.addresses})
    ranks.wait_for("released-0")
    ranks.wait_for("released-1")
    ranks.signal("ask-0")
    await_waiting(old)
    # Without keepalive, this channel waits for the old leader however long it takes.
    channel = grpc.insecure_channel(old.address, [("grpc.enable_http_proxy", 0)])
    stub = CoordinatorStub(channel)
    Operator(old.address).run_job("lone", "known")
    with channel, lone_worker(stub.Work, "lone") as straggler:
        stub.Apply(pb.ApplyRequest(meshes=[codec.write_mesh(line("other", 2))]))
        old.freeze()
        # Its tag is stored, so no fenced write stands between the old leader and a grant.
        straggler.send(acquire=want("known"))
        late = [
            stub.Apply.future(pb.ApplyRequest(meshes=[codec.write_mesh(line("other", 4))])),
            stub.GetMesh.future(pb.NameRequest(name="other")),
        ]
        ranks.signal("ask-1")
        new = replicas.leader(but=old)
        new.apply(line("other", 8))
        ranks.wait_for("granted")
        old.thaw()
        assert [call.code() for call in late] == [grpc.StatusCode.UNAVAILABLE] * 2
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(straggler.replies)
    ranks.signal("thawed")
    assert launch.results() == [(2, 2)] * 2

    redirected = Operator(old.address)
    assert redirected.jobs() == ["job", "lone", "other"]
    assert redirected.dialer.target == new.address
    new.stop()
    (stored,) = redirected.get("meshes", "other")
    assert (stored.version, stored.mesh.dims[0].size) == (2, 8)


@pytest.mark.slow
def test_one_lost_member_goes_unnoticed_and_a_lost_quorum_heals(ranks, etcd, replicas):
    def work(me):
        from meshkeeper import MeshClient

        with MeshClient(job="job") as client, MeshClient(job="job", timeout=2) as hasty:
            held = client.new_group([0, 1], lane="held")
            for stage in ("frozen", "killed"):
                me.signal(f"before-{stage}")
                me.wait_for(stage)
                assert total(client.new_group([0, 1], lane=stage)) == 2
            me.sync()
            me.signal("before-outage")
            me.wait_for("outage")
            with pytest.raises(CoordinatorUnavailableError, match="etcd at"):
                hasty.new_group([0, 1], lane="new")
            assert client.new_group([0, 1], lane="held") is held
            assert total(held) == 2
            me.signal("before-healing")
            return total(client.new_group([0, 1], lane="new"))

    leader = replicas.leader()
    launch = ranks.start(work, 2, env={"MESHKEEPER_ADDRESS": replicas.addresses})
    ranks.wait_for("before-frozen")
    # The first member is the one that the coordinators use. Losing etcd's leader is the worst.
    etcd.members[0].freeze()
    ranks.signal("frozen")
    ranks.wait_for("before-killed")
    # Not thawed: etcd 3.4's leader revokes every lease when it wakes from a long stall.
    etcd.members[0].kill()
    etcd.members[0].start()
    etcd.await_ready()
    first = etcd.leader()
    first.kill()
    ranks.signal("killed")
    ranks.wait_for("before-outage")
    assert "no longer lead" not in leader.log.read_text()
    assert leader.metric("meshkeeper_store_errors_total") == 0

    etcd.leader().kill()
    wait_until(lambda: all(server.http("/readyz")[0] == 503 for server in replicas.servers))
    ranks.signal("outage")
    ranks.wait_for("before-healing")
    first.start()
    assert launch.results() == [2, 2]
    assert [job.generation for job in Operator(replicas.addresses).get("jobs")] == [1]


def test_a_running_job_moves_from_sqlite_to_an_advertised_leader(ranks, server, tmp_path):
    def work(me):
        from meshkeeper import MeshClient

        with MeshClient(job="job") as client:
            client.new_group([0, 1], lane="before")
            me.signal(f"running-{me.rank}")
            me.wait_for("moved")
            return total(client.new_group([0, 1], lane="after"))

    with EtcdCluster(tmp_path) as etcd:
        (port,) = free_ports(1)
        flags = "--listen", f"127.0.0.1:{port}", "--advertise", f"localhost:{port}"
        with (
            Server(tmp_path / "leader", *flags, store=etcd.url()),
            Server(tmp_path / "standby", store=etcd.url()) as standby,
        ):
            addresses = f"{server.address},{standby.address}"
            launch = ranks.start(work, 2, env={"MESHKEEPER_ADDRESS": addresses})
            ranks.wait_for("running-0")
            ranks.wait_for("running-1")
            new = Operator(standby.address)
            new.load(Operator(server.address).export())
            assert new.dialer.target == f"localhost:{port}"
            server.stop()
            ranks.signal("moved")
            assert launch.results() == [2, 2]
            assert {"before", "after"} <= {group.identity.lane for group in new.get("groups")}
