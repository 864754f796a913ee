"""Attend and Drain on a real coordinator, and what operators then see of a launch."""

import math

import pytest

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError, MeshNotFoundError
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2 import NameRequest
from tests.client.cli.commands import Cli
from tests.support.calls import Operator
from tests.support.nodes import RawNode, node_state
from tests.support.servers import Server
from tests.support.waiting import wait_until

JOB = NameRequest(name="job-42")


def one_to(most, **fields):
    return pb.LaunchTerms(min_nodes=1, max_nodes=most, **fields)


def in_round(**fields):
    return pb.Round(**{"launch": "a", "id": "a", "number": 1, "nodes": 1, **fields})


BAD_STATES = [
    ({"job": "../job"}, "is no job name"),
    ({"host": "a\x1b[2J"}, "unprintable"),
    ({"role": "r" * 129}, "the limit is 128"),
    ({"farewell": "one\ntwo"}, "unprintable"),
    ({"beacon": "b" * 301}, "no host and port"),
    ({"store_address": "a\nb:1"}, "no host and port"),
    ({"workers": 0}, "lacks"),
    ({"terms": pb.LaunchTerms(min_nodes=2, max_nodes=1)}, "lacks"),
    ({"terms": one_to(2**32 - 1)}, "the limit is 524288"),
    ({"terms": one_to(1, command="c" * 129)}, "the limit is 128"),
    ({"terms": one_to(1, hang_timeout=math.nan)}, "no length of time"),
    ({"age": -math.inf}, "no length of time"),
    ({"failures": [pb.WorkerFailure(rank=2**32 - 1)]}, "the limit is 524288"),
    ({"failures": [pb.WorkerFailure()] * 65}, "the limit is 64"),
    ({"failures": [pb.WorkerFailure(exception="e" * 70_000)]}, "the limit is 65536"),
    ({"round": in_round(number=2**64 - 1)}, "no coordinator has begun"),
    ({"round": in_round(nodes=500_000)}, "no coordinator has begun"),
    ({"round": in_round(), "seat": pb.Seat(node=2**60, workers=2)}, "not its own"),
    ({"node": 7, "round": in_round(), "seat": pb.Seat(node=7, workers=2, node_rank=1)}, "its own"),
]


def test_bad_input_is_refused_and_leaves_nothing_behind(server):
    operator = Operator(server.address)
    for fields, message in BAD_STATES:
        with pytest.raises((InvalidConfigError, InvalidMeshError), match=message):
            operator.call("Attend", node_state(**fields))
    with pytest.raises(MeshNotFoundError):
        operator.call("Drain", pb.DrainRequest(job="job-42", host="node-0"))
    assert operator.jobs() == []

    with RawNode(server) as node:
        node.start()
        with pytest.raises(MeshNotFoundError) as caught:
            operator.call("Drain", pb.DrainRequest(job="job-42", host="\x1b[2J" * 10_000))
        assert str(caught.value).isprintable() and len(str(caught.value)) < 200
        text = "Error: \x1b[2J" + "x" * 20_000
        node.update(failures=[pb.WorkerFailure(rank=1, exception=text, user_frame="\n" * 20_000)])
        node.stop()
        (decision,) = node.start(2).decisions
    assert decision.text.isprintable() and decision.ByteSize() < 4000
    assert "\x1b" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def test_operators_see_each_stage_of_a_launch(server):
    cli = Cli(MESHKEEPER_ADDRESS=server.address)

    def await_state(state, awaited):
        def headline():
            found = server.call("Diagnose", JOB) if server.get("jobs") else None
            return found if found and awaited in found.headline else None

        diagnosis, (job,) = wait_until(headline, 20, awaited), server.get("jobs")
        assert (job.state, job.failed, diagnosis.verdict) == (state, False, "unknown")
        assert not diagnosis.ended_at
        assert bool(server.metric("meshkeeper_node_wait_seconds")) == (state != "running")
        return job

    with RawNode(server, host="a", nodes=2) as a:
        await_state("waiting", "has 1 of 2 nodes so far (a)")
        with RawNode(server, host="b", nodes=2) as b:
            a.start(), b.start()
            with RawNode(server, host="c", nodes=2) as c:
                c.hear(pb.DUTY_WAIT)
                job = await_state("running", "runs on 2 nodes")
                assert (job.nodes, job.spare_nodes, job.world_size) == (2, 1, 4)
                assert server.metric("meshkeeper_spare_nodes") == 1
                b.leave()
                await_state("restarting", "the workers on a to end; it stopped because the node b")
                a.stop()
                a.start(2), c.start(2)
                c.leave("was drained")
                a.stop()
        job = await_state("waiting", "it has 1 and needs 2; it stopped because the node c was dr")
        assert job.restarts == server.metric("meshkeeper_restarts_total") == 1
        assert server.metric("meshkeeper_nodes") == 1

        row = dict(zip(*map(str.split, cli.ok("get", "jobs").splitlines()), strict=False))
        assert (row["STATE"], row["WORKERS"]) == ("waiting", "0/4")
        text = " ".join(cli.ok("describe", "job-42").split())
        for part in ("1 seated, 0 spare", "Restarts: 1", "a 0 2 ready c 1 2 left", "needs 2"):
            assert part in text
        described = cli.json("describe", "job-42")["job"]
        assert described["node_list"][0] == {
            "host": "a",
            "node_rank": 0,
            "workers": 2,
            "state": "ready",
        }
        a.leave()
    wait_until(lambda: server.get("jobs")[0].failed)
    assert "no node left" in server.call("Diagnose", JOB).headline


def test_a_jobs_token_suffices_and_a_launch_moves_with_an_archive(tmp_path):
    (tokens := tmp_path / "tokens").write_text("for-all operator\nfor-one jobs=job-42\n")
    with Server(tmp_path / "old", "--token-file", tokens) as old, Server(tmp_path / "new") as new:
        with RawNode(old, token="for-one") as node:
            node.start()
            node.update(failures=[pb.WorkerFailure(rank=0, exit_code=1)])
            node.stop()
            before, drain = node.start(2), pb.DrainRequest(job="job-42", host="node-0")
            assert Operator(old.address, token="for-one").call("Drain", drain).nodes
            archive = Operator(old.address, token="for-all").export()
        Operator(new.address).load(archive)
        after = Operator(new.address).call("Attend", node_state(node=node.state.node))
    assert (after.duty, after.round, after.seat) == (pb.DUTY_RUN, before.round, before.seat)
    assert after.decisions == before.decisions and after.round.restarts == 1
