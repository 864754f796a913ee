"""A launch outlives its coordinator, and its coordinator's store."""

import pytest

from meshkeeper_proto.v1 import stored_pb2 as stored
from meshkeeper_server.leader import records
from tests.server.core.nodes.cluster import terms
from tests.server.core.nodes.test_restarts import statuses

STAGES = {
    "starting": stored.LAUNCH_STAGE_RUNNING,
    "stopping": stored.LAUNCH_STAGE_STOPPING,
    "waiting": stored.LAUNCH_STAGE_WAITING,
}


def stage_of(cluster):
    return cluster.job().record.launch.stage


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_new_leader_leaves_a_running_launch_alone_and_restarts_it_later(cluster, is_wiped):
    _, b, _, spare = cluster.launch("abcd", terms(3))
    if is_wiped:
        cluster.disk.clear()
    cluster.agents.reverse()
    cluster.restart()
    cluster.wait(30)
    assert len(cluster.trainings) == 1 and cluster.training.seconds > 30 and not cluster.decisions
    b.kill()
    assert cluster.next_round(4) == "adc" and spare.orders.round.restarts == 1


@pytest.mark.parametrize("is_wiped", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_restart_goes_on_under_a_new_leader(cluster, stage, is_wiped):
    a, b = cluster.launch("ab", terms(2, hang_timeout=6), has_check=True)
    a.stop_seconds = 2
    cluster.training.hang(1)
    cluster.until(lambda: stage_of(cluster) == stored.LAUNCH_STAGE_STOPPING)
    cluster.wait(1)
    cluster.until(lambda: stage_of(cluster) == STAGES[stage])
    if is_wiped:
        cluster.disk.clear()
    cluster.restart()
    cluster.until(lambda: len(cluster.trainings) > 1 and cluster.training.seconds > 20, 60)
    assert cluster.training.hosts == "ab"
    if not is_wiped:
        assert len(cluster.decisions) == 1 and b.checks == 2
        assert cluster.job().record.launch.failures == 1


def test_a_new_leader_gives_spares_time_to_call_before_it_shrinks(cluster):
    _, b, spare = cluster.launch("abc", terms(1, 2))
    cluster.crash()
    b.kill()
    cluster.wait(20)
    spare.is_cut_off = True
    cluster.restart()
    cluster.wait(2)
    spare.is_cut_off = False
    assert cluster.next_round() == "ac"


def test_a_crash_loop_is_counted_across_leaders_and_its_end_is_told_by_any(cluster):
    a, b = cluster.launch("ab", terms(2))
    a.workers[0].fail("ValueError: bad shard")
    cluster.next_round()
    cluster.restart()
    a.workers[0].fail("ValueError: bad shard")
    cluster.until(lambda: stage_of(cluster) == stored.LAUNCH_STAGE_FAILED)
    cluster.restart()
    assert statuses(cluster) == [1, 1] and "bad shard" in b.heard[-1].text


def test_a_job_finishes_without_its_coordinator_and_can_then_be_run_again(cluster):
    cluster.launch("abc", terms(2))
    cluster.crash()
    cluster.training.finish()
    assert statuses(cluster) == [0, 0, 0]
    cluster.restart()
    again = [cluster.add(host, terms(2)) for host in "ab"]
    assert cluster.next_round() == "ab" and again[0].orders.round.restarts == 0
    (ending,) = (event for event in cluster.events if event.decision)
    assert "unseen" in ending.decision.text and not ending.ranks


def test_a_new_leader_drains_a_node_that_has_not_called_it_yet(cluster):
    _, b, _ = cluster.launch("abc", terms(2))
    cluster.restart()
    assert [node.state for node in cluster.drain("b")] == ["leaving"]
    assert cluster.next_round() == "ac" and b.status == 0


def test_a_write_that_failed_is_decided_again(cluster):
    a, _ = cluster.launch("ab", terms(2))
    before = dict(cluster.disk)
    a.workers[0].kill()
    cluster.until(lambda: stage_of(cluster) == stored.LAUNCH_STAGE_STOPPING)
    cluster.disk = before
    for agent in cluster.agents:
        agent.hang_up()
    cluster.core.restore(records.decode(before)["job-42"], cluster.now)
    assert cluster.next_round() == "ab"
