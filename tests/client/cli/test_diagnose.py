"""`diagnose` and `events`, and the verdict elsewhere, with a real coordinator and sidecar."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from meshkeeper_proto.protocol import messages as m
from tests.client.cli.commands import Cli
from tests.server.sidecar.sidecars import Sidecar
from tests.support.servers import Server
from tests.support.waiting import wait_until
from tests.support.watched import STACK, ScriptedJob


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server", "--stall-after", "1s") as running:
        yield running


@pytest.fixture
def socket(server):
    with tempfile.TemporaryDirectory() as folder:
        sidecar = Sidecar(Path(folder, "sidecar.sock"), server.address)
        yield sidecar.address
        sidecar.kill()


def test_a_stall_behind_a_sidecar_shows_everywhere_until_the_job_moves(server, socket):
    cli = Cli(MESHKEEPER_ADDRESS=socket)
    with ScriptedJob(socket) as job:
        job.stall(3)
        wait_until(lambda: sorted(job.blames) == [0, 1, 2])

        found = cli.json("diagnose", "job-42")
        assert (found["verdict"], found["blocked"], found["absent"]) == ("stalled", [0, 1, 2], [])
        reason = "is in no operation"
        assert found["culprits"] == [
            {
                "job": "job-42",
                "rank": 3,
                "host": "node-3",
                "pid": 103,
                "reason": reason,
                "stack": list(STACK),
            }
        ]
        assert [(s["waiting"], s["awaited"]) for s in found["chain"]] == [([0], [2]), ([2], [3])]
        headline, _, _, *culprit = cli.ok("diagnose", "job-42").splitlines()
        assert re.sub(r"\d+ s", "N s", headline) == (
            "job-42 has been stalled for N s. Ranks 0-2 wait for rank 3 (node-3, pid 103):"
        )
        assert culprit == [
            "  rank 3 (node-3, pid 103) is in no operation, and is at data.py:31 in read_shard",
            "    called from train.py:84 in main",
        ]
        assert re.search(r"job-42 +running +stalled ", cli.ok("get", "jobs"))
        assert re.search(r"Verdict: +stalled; ", cli.ok("describe", "job-42"))
        assert server.metric("meshkeeper_verdict", verdict="stalled") == 1
        assert server.metric("meshkeeper_verdict") == server.metric("meshkeeper_culprits") == 1
        assert server.metric("meshkeeper_ranks_blocked") == 3
        assert server.metric("meshkeeper_hung_seconds") >= 1

        job.move_on()
        wait_until(lambda: server.get("jobs")[0].verdict == "healthy")
        assert server.metric("meshkeeper_hung_seconds") == 0
        events = [(event["kind"], event["ranks"]) for event in cli.json("events", "job-42")]
        assert events == [("started", [0, 1, 2, 3]), ("stalled", [3]), ("resumed", [3])]
    assert re.search(r"job-42 has been stalled.*\n.*job-42 resumed", server.log.read_text())
    assert sorted(job.blames) == [0, 1, 2]


def test_events_show_the_first_exception_and_are_followed_across_a_restart(server, cli):
    with ScriptedJob(server.address) as job:
        following = cli.start("events", "job-42", "--follow", "-o", "json")
        with following:
            try:
                kinds = (json.loads(line)["kind"] for line in following.stdout)
                assert next(kinds) == "started"
                server.stop()
                server.start()
                job.reconnect(server.address)
                job.send(2, m.Crash("ValueError: \x1b[2Jthe loss is NaN", STACK))
                for rank in (0, 1, 3):
                    job.send(rank, m.Crash("RuntimeError: connection closed by peer"))
                job.leave()
                assert [next(kinds) for _ in range(3)] == ["failed", "failed", "ended"]
            finally:
                following.kill()
    _, first, innermost, _, others, _ = cli.ok("events", "job-42").splitlines()
    assert first.endswith(r"rank 2 (node-2, pid 102): ValueError: \x1b[2Jthe loss is NaN")
    assert innermost == "    at data.py:31 in read_shard" and "ranks 0-1,3" in others
    post_mortem = cli.ok("diagnose", "job-42")
    assert post_mortem.startswith("job-42 ended with an exception. Rank 2 (node-2, pid 102)")
    assert "raised ValueError, and was at data.py:31 in read_shard" in post_mortem
    assert "job-42" in cli.fails("diagnose", "job-43")
