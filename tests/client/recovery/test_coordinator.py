"""What the coordinator shows of a recovery, and its own restart during one."""

import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.client.recovery.kit import JOB, await_deaths, killing, replacement, survivor
from tests.support.waiting import wait_until

KEPT_WITHOUT_RANK_3 = [{"dp", "tp"}, {"tp"}, {"dp"}]


def stay(job):
    job.me.wait_for("seen")


def test_describe_and_the_metrics_show_a_recovery(server, ranks):
    def mishap(job):
        if job.rank == 2:
            job.me.wait_for("described")
        if job.rank == 3:
            job.me.die()
        # An all_reduce could wait for rank 2 before it meets rank 3. Gloo's barrier meets both.
        dist.barrier()

    first = ranks.start(survivor(mishap, stay))
    await_deaths(first, [3])
    wait_until(lambda: "parked: ranks 0-1" in server.describe(JOB).recovery)
    command = [sys.executable, "-m", "meshkeeper", "describe", JOB]
    env = {"MESHKEEPER_ADDRESS": server.address}
    text = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "recovering" in text
    assert "parked: ranks 0-1; still running: rank 2; to be replaced: rank 3" in text
    second = ranks.start(replacement(stay), only=[3])
    wait_until(lambda: "replacements waiting: rank 3" in server.describe(JOB).recovery)
    ranks.signal("described")

    def counts():
        names = ("groups_kept_total", "groups_rebuilt_total", "groups_live", "generations_total")
        return [server.metric(f"meshkeeper_{name}", training_job=JOB) for name in names]

    # The default group is among the rebuilt.
    wait_until(lambda: counts() == [2, 3, 5, 2], what="the metrics")
    described = server.describe(JOB)
    assert (described.summary.state, described.recovery) == ("running", "")
    ranks.signal("seen")
    assert [outcome.kept for outcome in first.results(dead=[3])[:3]] == KEPT_WITHOUT_RANK_3
    second.results()


@pytest.mark.slow
def test_a_coordinator_restart_during_a_recovery(server, ranks):
    first = ranks.start(survivor(killing(3)))
    wait_until(lambda: server.get("jobs") and "ranks 0-2" in server.describe(JOB).recovery)
    server.kill()
    second = ranks.start(replacement(), only=[3])
    server.start()
    assert [outcome.kept for outcome in first.results(dead=[3])[:3]] == KEPT_WITHOUT_RANK_3
    second.results()
