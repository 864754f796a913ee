"""A job that waits outside its collectives, or after they have timed out, is not healthy."""

import itertools
import time

import pytest
from torch.distributed.device_mesh import init_device_mesh

import meshkeeper
from meshkeeper import MeshkeeperError
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.client import kit
from tests.client.links.kit import as_job, share
from tests.client.watching.jobs import await_verdict, verdict
from tests.support.servers import Server
from tests.support.waiting import wait_until


@pytest.fixture
def server(tmp_path):
    flags = ["--stall-after", "1s", "--slow-after", "4s", "--quiet-after", "3s"]
    flags += ["--start-exit-after", "2s", "--reconnect-grace", "1s"]
    with Server(tmp_path / "server", *flags) as running:
        yield running


def diagnosis(server, job="job"):
    return server.call("Diagnose", pb.NameRequest(name=job))


def kinds(server, job="job"):
    return [entry.kind for entry in server.call("GetTimeline", pb.NameRequest(name=job)).entries]


def await_wait(server, text, job="job"):
    """The job's diagnosis, once its chain of waits has this text."""

    def found():
        time.sleep(0.1)
        if job in [known.name for known in server.get("jobs")]:
            now = diagnosis(server, job)
            return now if any(text in step.text for step in now.chain) else None
        return None

    return wait_until(found, 20, f"a wait with {text!r}")


@pytest.mark.slow
def test_a_hung_rank_stays_the_culprit_after_the_timeout_and_then_its_absence(server, ranks):
    def read_shard(me):
        me.wait_for("never")

    def on_rank(me):
        client = kit.join(group_timeout=3)
        for attempt in client.attempts(shrink_after=0, min_world_size=2):
            with attempt:
                client.get_mesh("job", (-1,), ("dp",))
                kit.total(1)
                if me.rank == 1:
                    read_shard(me)
                kit.total(1)

    launch = ranks.start(on_rank, 2)
    await_verdict(server, "stalled", [1], timeout=20)
    found = await_wait(server, "in a recovery")
    assert verdict(server) == ("stalled", [1]) and found.seconds > 2.5
    assert found.culprits[0].stack and server.describe("job").waits
    (listed,) = server.get("jobs")
    assert listed.culprit.pid == launch.pid(1) and listed.verdict_seconds >= found.seconds

    launch.kill(1)  # The survivor is now below its least size, and waits for a replacement.
    await_verdict(server, "lost", [1], timeout=20)
    assert server.metric("meshkeeper_hung_seconds") > found.seconds
    assert "resumed" not in kinds(server)


def test_a_rank_that_never_joins_and_one_that_never_asks_for_a_group(server, ranks):
    def on_rank(me):
        if me.rank == 1:
            me.wait_for("join")
        client = kit.join()
        if me.rank == 0:
            me.wait_for("ask")
        kit.total(1, client.new_group([0, 1], lane="second"))

    launch = ranks.start(on_rank, 2)
    await_wait(server, "rank 0 is in the join; rank 1 has not joined")
    assert verdict(server) == ("stalled", [1])
    ranks.signal("join")
    await_wait(server, "rank 0 has not asked for it")
    assert verdict(server) == ("stalled", [0])
    ranks.signal("ask")
    launch.results()
    wait_until(lambda: kinds(server)[-2:] == ["resumed", "finished"], 10, "the end")


@pytest.mark.slow
def test_waits_for_links_lead_to_the_member_or_the_cycle(server, ranks):
    both = {"a": [0], "b": [0]}

    def engine(job, order):
        def run(me):
            client = as_job(job)
            if job == "b":
                me.wait_for("ask")
            weights = client.link("weights", both)
            if job == "b":
                me.wait_for("publish")
            share(weights, 1, source=1)
            me.wait_for("cross")
            try:
                client.link(order, both, timeout=30)
            except MeshkeeperError:
                me.wait_for("never")

        return run

    ranks.start(engine("a", "first"), 1)
    ranks.start(engine("b", "second"), 1)
    wait_until(lambda: len(server.get("workers")) == 2, 20, "both jobs")
    found = await_wait(server, "rank 0 of b has not asked for it", job="a")
    assert (found.verdict, found.culprits[0].job) == ("stalled", "b")
    assert server.metric("meshkeeper_verdict", training_job="a", verdict="stalled") == 1
    ranks.signal("ask")
    wait_until(lambda: "resumed" in kinds(server, "a"), 10, "the link")

    # Waiting for its next weights is no trouble, though `diagnose` says for whom it waits.
    await_wait(server, "is in broadcast", job="a")
    assert server.metric("meshkeeper_verdict", training_job="a", verdict="healthy") == 1
    ranks.signal("publish")

    ranks.signal("cross")
    found = await_wait(server, "a request for link second", job="a")
    assert found.verdict == "mismatch"
    assert {culprit.job for culprit in found.culprits} == {"", "b"}


def test_a_member_that_timed_out_on_a_link_is_not_said_to_have_never_asked(server, ranks):
    def member(job):
        def run(me):
            client = as_job(job)
            if job == "b":
                me.wait_for("a gave up")
            with pytest.raises(MeshkeeperError) as caught:
                client.link("weights", {"a": [0], "b": [0]}, timeout=0.5)
            me.signal(f"{job} gave up")
            me.wait_for("b gave up")
            return str(caught.value)

        return run

    ranks.start(member("a"), 1)
    (error,) = ranks.run(member("b"), 1)
    assert "rank 0 of a asked for it, and timed out" in error and "did not ask" not in error


@pytest.mark.slow
def test_the_chain_ends_on_the_nearest_group_of_a_mesh_that_is_only_watched(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for step in range(3):
            if (step, me.rank) == (1, 1):
                me.wait_for("mend")
            if step == 2:
                me.wait_for("storage")
            for group in (mesh.get_group("tp"), None, mesh.get_group("dp")):
                kit.total(1, group)
        me.wait_for("the end")

    ranks.start(on_rank)
    await_verdict(server, "stalled", [1], timeout=20)
    found = await_wait(server, "ranks 2-3 are in")
    last = found.chain[-1]
    ends = [list(codec.read_some_ranks(some)) for some in (last.waiting, last.awaited)]
    assert ends == [[0], [1]] and "tp" in last.text
    assert found.culprits[0].user_frame in found.headline and "is at" in found.headline
    meshes = wait_until(lambda: server.describe("job").watched_meshes, 10, "the mesh")
    assert [dim.name for dim in codec.read_mesh(meshes[0]).dims] == ["dp", "tp"]

    ranks.signal("mend")  # Then every rank stops outside its operations.
    await_verdict(server, "quiet", timeout=20)
    (shared,) = diagnosis(server).stacks
    assert list(codec.read_some_ranks(shared.ranks)) == [0, 1, 2, 3] and shared.user_frame
    assert server.metric("meshkeeper_quiet_seconds") >= 3
    assert server.metric("meshkeeper_verdict", verdict="quiet") == 1
    ranks.signal("storage")
    wait_until(lambda: kinds(server)[1:5] == ["stalled", "resumed", "quiet", "resumed"], 10)


@pytest.mark.slow
def test_a_straggler_that_changes_from_step_to_step(server, ranks):
    def on_rank(me):
        kit.join()
        for step in itertools.count():
            time.sleep(0.2 + 0.4 * (step % me.world_size == me.rank))
            kit.total(1)

    ranks.start(on_rank)
    wait_until(lambda: time.sleep(0.2) or verdict(server)[0] == "slow", 25, "the verdict")
    assert "the straggler changes" in diagnosis(server).headline
