"""Where a launch's time goes, and what its hosts are blamed for, in simulated time."""

import pytest

from meshkeeper_server.core.events import Event, EventKind
from meshkeeper_server.core.status import timeline
from tests.server.core.nodes.cluster import LINE, Cluster, terms
from tests.server.core.nodes.test_attempts import ElasticJob
from tests.support.accounts import by_cause


@pytest.fixture
def cluster():
    return Cluster()


def report(cluster):
    return cluster.core.goodput("job-42", cluster.now)


def faults(cluster, scope=None):
    hosts = cluster.core.view_hosts(cluster.now, scope).troubled()
    return {host.name: host.faults for host in hosts}


def about(seconds):
    return pytest.approx(seconds, abs=1.0, rel=0.02)


def kill_a_worker(cluster, agent):
    agent.workers[0].kill()
    return cluster.next_round()


def test_a_healthy_job_costs_no_writes_but_the_heartbeat(cluster):
    cluster.launch("ab", terms())
    cluster.wait(5)
    before = dict(cluster.disk)
    cluster.wait(60)
    assert [key for key in cluster.disk if cluster.disk[key] != before.get(key)] == [
        "_cluster/heartbeat/"
    ]
    cluster.training.finish()
    cluster.wait(1)
    finished, before = report(cluster), dict(cluster.disk)
    assert finished.seconds == about(66) and finished.useful_seconds > 63
    assert {loss.cause for loss in finished.lost} <= {"starting", "waiting"}
    cluster.wait(60)
    assert (report(cluster), cluster.disk) == (finished, before)


def test_a_stall_counts_from_its_start_and_is_no_fault_if_it_ends_by_itself(cluster):
    cluster.launch("ab", terms())
    cluster.wait(10)
    cluster.training.hang(1, seconds=20)
    cluster.wait(30)
    found = report(cluster)
    worst = found.lost[0]
    assert (worst.cause, worst.host, worst.site) == ("stalled", "b", LINE)
    assert (worst.seconds, worst.rank_seconds / 2) == (about(20), about(20))
    assert (found.longest_wait.seconds, found.longest_wait.site) == (about(20), LINE)
    assert faults(cluster) == {}
    resumed = timeline.entries(cluster.job().record)[-1]
    assert (resumed.kind, resumed.host, resumed.site) == ("resumed", "b", LINE)
    assert resumed.duration == about(20)


def test_a_hang_that_is_restarted_is_one_fault_of_its_host(cluster):
    cluster.launch("ab", terms(hang_timeout=15))
    cluster.wait(10)
    cluster.training.hang(1)
    cluster.next_round()
    cluster.wait(5)
    found = report(cluster)
    assert by_cause(found)["stalled"] == about(15) and not found.HasField("longest_wait")
    assert faults(cluster) == {"b": 1}
    (host,) = cluster.core.view_hosts(cluster.now).troubled()
    blamed = sum(loss.rank_seconds for loss in found.lost if loss.host == "b")
    assert host.lost_rank_seconds == pytest.approx(blamed) and host.latest[0].kind == "hang"


def test_only_deaths_and_lost_nodes_are_faults(cluster):
    a, b, c, *_ = cluster.launch("abcde", terms(3, max_restarts=9))
    cluster.wait(10)
    a.workers[0].fail("ValueError: bad shard")
    cluster.next_round()
    cluster.wait(3)
    cluster.drain("a")
    cluster.next_round()
    cluster.wait(3)
    assert faults(cluster) == {}
    kill_a_worker(cluster, b)
    cluster.wait(3)
    c.kill()
    cluster.next_round()
    assert faults(cluster) == {"b": 1, "c": 1}
    restarts = {(x.host, x.site) for x in report(cluster).lost if x.cause == "restarting"}
    assert restarts == {("a", LINE), ("a", ""), ("b", ""), ("c", "")}


def test_under_attempts_a_host_has_one_fault_for_each_generation_that_it_breaks(cluster):
    job = ElasticJob(cluster, max_restarts=9)
    job.kill(2)
    job.kill(3)
    cluster.wait(1)
    job.connect_spares()
    job.recover(2, 3)
    assert faults(cluster) == {"b": 1}
    job.replace(3)
    assert faults(cluster) == {"b": 2}


def test_a_frozen_node_is_one_fault(cluster):
    _, b, _ = cluster.launch("abc", terms(hang_timeout=6))
    cluster.wait(10)
    b.is_frozen = True
    assert cluster.next_round(200) == "ac" and faults(cluster) == {"b": 1}


def test_the_wait_for_a_node_is_charged_to_the_host_that_was_lost(cluster):
    _, b = cluster.launch("ab", terms())
    cluster.wait(10)
    b.kill()
    cluster.wait(40)
    cluster.add("c", terms())
    cluster.next_round()
    worst, seconds = report(cluster).lost[0], by_cause(report(cluster))
    assert (worst.cause, worst.host) == ("waiting", "b") and worst.seconds > 35
    assert seconds["waiting"] + seconds["restarting"] == pytest.approx(41, abs=2)
    started = timeline.entries(cluster.job().record)[-1]
    assert (started.kind, started.host, started.duration) == ("started", "b", about(40))


def test_work_is_in_doubt_after_a_restart_until_its_checkpoint_is_known(cluster):
    _, b = cluster.launch("ab", terms())
    cluster.wait(50)
    saved_at = cluster.now
    cluster.wait(30)
    kill_a_worker(cluster, b)
    cluster.wait(3)
    assert report(cluster).maybe_redone_seconds == pytest.approx(80, abs=2)
    restored = Event(cluster.now, EventKind.RESTORED, 2, source="memory", saved_at=saved_at)
    cluster.job().journal.add(restored)
    cluster.wait(10)
    found = report(cluster)
    assert (found.lost[0].cause, found.lost[0].host) == ("redone", "b")
    assert found.lost[0].seconds == about(30) and found.maybe_redone_seconds == 0
    assert found.useful_seconds == pytest.approx(60, abs=2)
    assert cluster.core.view_hosts(cluster.now).troubled()[0].lost_rank_seconds > 60
    assert timeline.entries(cluster.job().record)[-1].source == "memory"


def test_time_without_a_coordinator_is_unknown_unless_a_stall_is_known_to_span_it(cluster):
    cluster.launch("ab", terms())
    cluster.wait(20)
    for _ in range(2):
        cluster.crash()
        cluster.wait(15)
        cluster.restart()
        cluster.wait(10)
    assert by_cause(report(cluster))["unknown"] == pytest.approx(31, abs=1)
    cluster.training.hang(1, seconds=30)
    cluster.wait(3)
    cluster.crash()
    cluster.wait(10)
    cluster.restart()
    cluster.wait(30)
    seconds = by_cause(report(cluster))
    assert (seconds["stalled"], seconds["unknown"]) == (about(30), pytest.approx(31, abs=1))
    assert seconds.total() == about(1 + 20 + 50 + 43)


def test_a_coordinator_that_stood_still_did_not_see_that_time(cluster):
    cluster.launch("ab", terms())
    cluster.wait(10)
    cluster.now += 4
    cluster.wait(10)
    assert by_cause(report(cluster))["unknown"] == about(4)


def test_a_job_that_ends_unseen_is_useful_only_for_as_long_as_it_was_seen(cluster):
    agents = cluster.launch("ab", terms())
    cluster.wait(20)
    cluster.crash()
    for agent in agents:
        agent.kill()
    cluster.wait(100)
    cluster.restart()
    cluster.wait(60)
    seconds = by_cause(report(cluster))
    assert seconds["useful"] < 21 and seconds["unknown"] == about(100) and faults(cluster) == {}


def test_a_repeat_offender_gives_its_seat_to_a_spare_but_is_never_waited_for(cluster):
    launch = terms(max_restarts=9)
    _, b = cluster.launch("ab", launch)
    cluster.wait(10)
    assert [kill_a_worker(cluster, b) for _ in range(3)] == ["ab"] * 3
    cluster.add("c", launch)
    before = cluster.training
    cluster.wait(20)
    assert cluster.training is before
    assert kill_a_worker(cluster, b) == "ac"


def test_a_host_gives_way_at_the_restart_that_its_second_fault_causes(cluster):
    """A third failure in a row would end the job."""
    _, b, _ = cluster.launch("abc", terms())
    cluster.wait(10)
    assert [kill_a_worker(cluster, b) for _ in range(2)] == ["ab", "ac"]


def test_a_spare_that_comes_as_a_launch_starts_takes_the_offenders_seat(cluster):
    _, b = cluster.launch("ab", terms(max_restarts=9))
    for _ in range(2):
        kill_a_worker(cluster, b)
    cluster.training.finish()
    cluster.wait(20)
    first = [cluster.add(host, terms(id="next")) for host in "ba"]
    assert cluster.until(lambda: all(agent.workers for agent in first)) < 1
    cluster.add("c", terms(id="next"))
    assert cluster.next_round() == "ac" and cluster.training.round.restarts == 0


def test_a_cordon_outlives_the_coordinator_and_keeps_a_host_out_from_the_next_restart(cluster):
    a, _ = cluster.launch("ab", terms())
    cluster.core.cordon("b", True, cluster.now)
    before = cluster.training
    cluster.wait(5)
    cluster.restart()
    cluster.wait(10)
    assert cluster.training is before and before.seconds > 14
    a.workers[0].kill()
    cluster.wait(20)
    nodes = cluster.status().nodes
    assert nodes.state == "waiting" and [n.state for n in nodes.listed] == ["ready", "cordoned"]
    cluster.core.cordon("b", False, cluster.now)
    assert cluster.next_round() == "ab"
