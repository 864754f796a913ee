"""Launches of one name follow each other, and never mix."""

import pytest

from meshkeeper_proto.errors import MeshConflictError, QuotaExceededError
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_server.core.state import Quota
from tests.server.core.nodes.cluster import terms
from tests.server.core.nodes.test_restarts import statuses


def test_nodes_of_two_launches_that_come_in_turns_form_one_launch_after_the_other(cluster):
    for host, id_ in zip("abcd", "1212", strict=True):
        cluster.add(host, terms(2, id=id_))
        cluster.wait(4)
        if host == "b":
            assert "b is not one of them" in cluster.agents[0].orders.waiting
    a, b, c, d = cluster.agents
    assert cluster.training.hosts == "ac" and "has another launch, on a, c" in b.orders.waiting
    c.kill()
    cluster.wait(20)
    assert not (b.starts or d.starts), "another launch's nodes are no spares"
    a.is_signalled = True
    assert cluster.next_round() == "bd" and b.orders.round.restarts == 0 and not b.heard


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"command": "eval.py"}, "another script"),
        ({"most": 3}, "--nnodes 2:3"),
        ({"hang_timeout": 5}, "--hang-timeout"),
    ],
)
def test_another_command_under_the_same_id_is_refused(cluster, other, why):
    cluster.launch("ab", terms(2))
    strays = [cluster.add(host, terms(2, **other)) for host in "xy"]
    cluster.wait(5)
    assert all(isinstance(s.refusal, MeshConflictError) and why in str(s.refusal) for s in strays)
    assert len(cluster.trainings) == 1 and not cluster.decisions


def test_a_second_complete_set_is_spare(cluster):
    cluster.launch("ab", terms(2))
    second = [cluster.add(host, terms(2)) for host in "xy"]
    cluster.wait(10)
    cluster.training.finish()
    assert statuses(cluster) == [0] * 4 and not any(agent.starts for agent in second)


@pytest.mark.parametrize("status", [0, 1])
def test_a_spare_that_calls_after_the_end_shares_it_and_a_new_command_runs(cluster, status):
    (a,) = cluster.launch("a", terms(1, max_restarts=0))
    cluster.wait(5)
    a.workers[0].end(status)
    cluster.until(lambda: a.status is not None)
    late = cluster.add("late", terms(1, max_restarts=0), age=4)
    cluster.until(lambda: late.status is not None)
    assert late.status == status and not late.starts
    again = cluster.add("a", terms(1, max_restarts=0))
    cluster.next_round(3)
    assert (again.orders.round.restarts, again.orders.round.number, again.heard) == (0, 2, [])


@pytest.mark.parametrize("pause", [0, 5, 60, "a new leader"])
@pytest.mark.parametrize("stage", ["running", "waiting"])
def test_the_same_command_after_all_nodes_were_killed_is_a_new_launch(cluster, stage, pause):
    old = cluster.launch("ab", terms(2))
    old[0].workers[0].fail("ValueError: bad shard")
    cluster.next_round()
    for agent in old:
        agent.kill()
        cluster.wait(3 * (stage == "waiting"))
    cluster.restart() if pause == "a new leader" else cluster.wait(pause)
    if pause == 60:
        assert cluster.status().failed and "lost touch" in cluster.decisions[-1]
    a, _ = (cluster.add(host, terms(2), age=2) for host in "ab")
    assert cluster.next_round(6) == "ab" and a.orders.round.restarts == 0
    a.workers[0].fail("ValueError: bad shard")
    cluster.next_round()


def test_a_command_that_waited_for_the_coordinator_is_no_spare_of_a_job_that_is_over(cluster):
    (a,) = cluster.launch("a", terms(1))
    cluster.crash()
    cluster.training.finish()
    cluster.wait(2)
    cluster.restart()
    cluster.agents.insert(0, again := cluster.add("a", terms(1), age=2))
    cluster.next_round()
    assert (a.status, again.status) == (0, None) and again.workers


def test_a_node_of_an_earlier_launch_that_returns_stops_its_workers_and_fails(cluster):
    (a,) = cluster.launch("a", terms(1))
    a.is_frozen = True
    cluster.add("b", terms(1, id="second"))
    assert cluster.next_round() == "b"
    a.is_frozen = False
    cluster.wait(2)
    assert a.status == 1 and "launched again" in a.heard[-1].text and cluster.agents[1].workers


def test_a_quota_counts_a_launch_at_its_largest_from_its_first_node_on(cluster):
    cluster.quota = quota = Quota(frozenset({"job-42", "other"}), ranks=8)

    def call_as_another_job(workers, **fields):
        state = pb.NodeState(job="other", node=1, serial=1, terms=terms(1), **fields)
        state.workers = workers
        cluster.core.on_node_call(state, quota, cluster.now)

    too_large = cluster.add("x", terms(1, 3), workers=3)
    a = cluster.add("a", terms(2, 3), workers=2)
    cluster.wait(1)
    assert isinstance(too_large.refusal, QuotaExceededError)
    for fields in ({}, {"round": pb.Round(launch="forged", number=1)}):
        with pytest.raises(QuotaExceededError, match="ranks"):
            call_as_another_job(3, **fields)

    cluster.add("b", terms(2, 3), workers=2)
    cluster.until(lambda: a.workers)
    cluster.quota = Quota(quota.scope, ranks=1)  # Only growth is refused.
    cluster.restart()
    cluster.wait(2)
    a.workers[0].kill()
    cluster.next_round()
    cluster.training.finish()
    assert statuses(cluster) == [1, 0, 0]
    call_as_another_job(8)
