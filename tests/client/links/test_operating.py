"""Links among tokens, sidecars, archives and earlier releases, and as operators see them."""

import json
import tempfile
from pathlib import Path

import pytest

from meshkeeper import AccessDeniedError, CoordinatorUnavailableError
from meshkeeper.cli.commands import diagnose
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.client.kit import refusal, total
from tests.client.links.kit import PAIR, as_job, share
from tests.compatibility.releases import extract
from tests.server.sidecar.sidecars import Sidecar
from tests.support.calls import Operator
from tests.support.servers import Server
from tests.support.waiting import wait_until

JOBS = ("trainer", "engine", "third")


@pytest.fixture
def guarded(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("for-all\n" + "".join(f"for-{job} jobs={job}\n" for job in JOBS))
    with Server(tmp_path / "server", "--token-file", tokens, "--stall-after", "1s") as running:
        yield running


@pytest.fixture
def sidecar(guarded):
    with tempfile.TemporaryDirectory() as folder:
        env = {"MESHKEEPER_TOKEN": "for-engine"}
        yield (started := Sidecar(Path(folder) / "engine.sock", guarded.address, env))
        started.kill()


def test_each_jobs_own_token_suffices_and_a_wait_is_followed_as_far_as_it_may_be_seen(
    guarded, sidecar, ranks, tmp_path
):
    mapping = {"trainer": [0], "engine": [0]}

    def load_a_slow_shard(me):
        me.wait_for("seen")

    def work(job):
        def run(me):
            client = as_job(job)
            group = client.link("weights", mapping)
            if me.rank == 0:
                share(group, 1)
            if (job, me.rank) == ("engine", 1):
                load_a_slow_shard(me)
            if (job, me.rank) == ("trainer", 0):
                share(group, 2, source=1)
            assert total(1) == 2
            if (job, me.rank) == ("engine", 0):
                share(group, 2, source=1)

        return run

    def diagnosis(operator):
        found = operator.call("Diagnose", pb.NameRequest(name="trainer"))
        return found if len(found.blocked.blocks) and found.culprits[0].job else None

    env = {"MESHKEEPER_ADDRESS": guarded.address, "MESHKEEPER_TOKEN": "for-trainer"}
    trainer = ranks.start(work("trainer"), 2, env=env)
    engine = ranks.start(work("engine"), 2, env={"MESHKEEPER_ADDRESS": sidecar.address})
    root, own, third = (Operator(guarded.address, token=f"for-{x}") for x in ("all", *JOBS[::2]))
    wait_until(lambda: [link.state for link in root.get("links")] == ["live"])
    assert own.get("links") == Operator(sidecar.address).get("links") == root.get("links")
    assert third.get("links") == []
    refusal(AccessDeniedError, third.get, "links", "trainer")

    whole = wait_until(lambda: (d := diagnosis(root)) and len(d.chain) == 3 and d)
    (culprit,) = whole.culprits
    assert (whole.verdict, culprit.job, culprit.rank) == ("stalled", "engine", 1)
    assert culprit.pid == engine.pid(1) and "load_a_slow_shard" in "".join(culprit.stack)
    assert list(codec.read_ranks(whole.blocked).sequence()) == [0, 1]
    assert not whole.culprit_ranks.blocks
    assert "broadcast #2 (int64[4]) on link weights" in diagnose.text(whole)

    limited = wait_until(lambda: diagnosis(own))
    (culprit,) = limited.culprits
    assert (limited.verdict, culprit.job, culprit.rank) == ("stalled", "engine", 0)
    assert not (culprit.host or culprit.pid or culprit.stack)
    assert "rank 1 of engine" not in diagnose.text(limited)
    ranks.signal("seen")
    trainer.results()
    engine.results()

    wait_until(lambda: [link.state for link in root.get("links")] == ["idle"])
    archive = root.export()
    assert sum("/link/" in json.loads(line).get("key", "") for line in archive.splitlines()) == 2
    with Server(tmp_path / "other", "--retention", "2s") as other:
        Operator(other.address).load(archive)
        assert other.get("links") == root.get("links")
        wait_until(lambda: not other.get("links"))


@pytest.mark.slow
def test_an_earlier_sidecar_carries_links_and_an_earlier_coordinator_is_named(
    server, ranks, tmp_path
):
    def too_old(me):
        assert "Upgrade coordinators first" in refusal(
            CoordinatorUnavailableError, as_job, "engine"
        )

    (tmp_path / "released").mkdir()
    released = extract(tmp_path / "released")
    with released.coordinator(tmp_path / "old.db") as old, released.sidecar(server) as sidecar:
        launches = [ranks.start(too_old, 1, env={"MESHKEEPER_ADDRESS": old.address})]
        for job in PAIR:
            launches.append(
                ranks.start(
                    lambda me, job=job: share(as_job(job).link("weights", PAIR), 1),
                    1,
                    env={"MESHKEEPER_ADDRESS": sidecar.address},
                )
            )
        for launch in launches:
            launch.results()
