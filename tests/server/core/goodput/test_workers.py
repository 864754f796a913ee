"""Accounts and faults of jobs under any other launcher, and which spares attempts() prefers."""

from dataclasses import replace

import pytest

from meshkeeper_proto.errors import MeshNotFoundError
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.goodput.bookkeeper import LONGEST_RESTART
from meshkeeper_server.core.hosts import RECENT_SECONDS
from meshkeeper_server.security.rights import Names
from tests.server.core.elastic.test_elastic import Elastic, launch
from tests.server.core.watching.test_watch import Watched
from tests.support.accounts import by_cause

EVEN, ONE_SLOW = (0.9, 0.9, 0.9, 0.9), (0.3, 0.3, 0.9, 0.3)
TEAM_A, TEAM_B = Names(["a-*"]), Names(["job-*"])


def report(story):
    return story.core.goodput("job-42", story.now)


def faults(story, scope=None):
    return {host.name: host.faults for host in story.core.view_hosts(story.now, scope).troubled()}


def lose_a_worker(story, job, host, scope=None):
    """Rank 1 is killed, and rank 0 fails for that."""
    workers = [story.worker(rank, 2, job) for rank in range(2)]
    workers[1].claim = replace(workers[1].claim, host=host)
    for worker in workers:
        worker.stream.scope = scope
        worker.join(watched=True)
    story.wait(0.1)
    for worker in workers:
        worker.joined()
        worker.send(m.Progress(worker.generation, has_operated=True))
    story.wait(2)
    workers[1].send(m.Goodbye(died=True))
    workers[0].send(m.Crash("RuntimeError: Connection closed by peer", secondary=True))
    workers[0].leave()
    story.wait(0.1)


def seat_one_of(story, *hosts, scope=None):
    """Returns the host whose spare gets a lost rank, if any does."""
    workers = launch(story)
    spares = [Elastic(story, None, 1, m.Terms()) for _ in hosts]
    for spare, host in zip(spares, hosts, strict=True):
        spare.claim, spare.stream.scope = replace(spare.claim, host=host), scope
        spare.offer()
    workers[3].send(m.Goodbye(died=True))
    for worker in workers[:3]:
        worker.stream.scope = scope
        worker.recover()
    story.wait(1)
    return next((spare.claim.host for spare in spares if spare.told(m.Joined)), None)


def test_a_slow_rank_costs_what_it_works_more_than_its_peers(story):
    job = Watched(story)
    job.train(30, EVEN)
    job.train(60, ONE_SLOW)
    job.train(40, EVEN)
    assert job.kinds == ["slow", "resumed"]
    worst = report(story).lost[0]
    assert (worst.cause, worst.host) == ("slow", "node-2")
    assert worst.seconds == pytest.approx(60 * 0.6, rel=0.03) and faults(story) == {"node-2": 1}


def test_a_slow_spell_is_one_fault_under_any_number_of_leaders(story):
    job = Watched(story)
    job.train(60, ONE_SLOW)
    story.restart()
    for worker in job.workers:
        worker.reconnect(watched=True)
    job.train(60, ONE_SLOW)
    assert job.verdict == ("slow", 2) and faults(story) == {"node-2": 1}
    job.train(40, EVEN)
    job.train(60, ONE_SLOW)
    assert faults(story) == {"node-2": 2}


def test_a_job_that_is_not_watched_has_no_useful_time(story):
    story.join(2)
    story.wait(30)
    assert by_cause(report(story))["unknown"] == pytest.approx(30, abs=0.2)
    assert report(story).useful_seconds == 0 and "_cluster/heartbeat/" not in story.disk


def test_the_time_between_runs_counts_only_soon_after_a_failure(story):
    lose_a_worker(story, "job-42", "bad")
    story.wait(30)
    lose_a_worker(story, "job-42", "bad")
    restarting = report(story).lost[0]
    assert (restarting.cause, restarting.host) == ("restarting", "bad")
    assert restarting.seconds == pytest.approx(30, abs=1)
    story.now += 2 * LONGEST_RESTART
    for _ in range(2):
        for worker in story.join(2):
            worker.leave()
        story.wait(30)
    assert report(story).seconds == pytest.approx(34, abs=1) and faults(story) == {"bad": 2}


@pytest.mark.parametrize("is_saving", [False, True])
def test_a_hang_that_ends_the_job_is_a_fault_unless_it_is_a_save(story, is_saving):
    job = Watched(story)
    frame = "lib/torch/serialization.py:9 in save" if is_saving else "data.py:31 in read_shard"
    job.answer = lambda rank, told: (
        isinstance(told, m.Probe) and job.report(rank, probe=told.id, stack=(frame,))
    )
    job.train(10, EVEN)
    job.hang({0: []})
    job.wait(19)
    for worker in job.workers:
        worker.disconnect()
    story.wait(10)
    assert by_cause(report(story))["stalled"] == pytest.approx(20, abs=0.5)
    assert faults(story) == ({} if is_saving else {"node-0": 1})


def test_a_job_that_is_cancelled_or_out_of_reach_blames_no_host(story):
    job = Watched(story)
    job.train(10, EVEN)
    for worker in job.workers:
        worker.disconnect()
        story.wait(0.6)
    story.wait(20)
    for worker in job.workers:
        worker.reconnect(watched=True)
    job.train(10, EVEN)
    seconds = by_cause(report(story))
    assert faults(story) == {} and seconds["unknown"] > 19 and seconds["useful"] < 21
    assert report(story).maybe_redone_seconds == 0


def test_a_recovery_waits_for_a_replacement_and_redoes_the_work_since_the_commit(story):
    workers = launch(story)

    def operate(ranks):
        ranks[0].hello(watched=True)
        ranks[0].send(m.Progress(ranks[0].generation, has_operated=True))

    operate(workers)
    story.wait(20)
    workers[3].disconnect()
    for worker in workers[:3]:
        worker.recover()
    story.wait(12)
    workers[3] = Elastic(story, None, 1, m.Terms())
    workers[3].offer()
    story.wait(0.1)
    for worker in workers:
        worker.seat()
    operate(workers)
    story.wait(2)
    for worker in workers[:3]:
        worker.send(m.Report(restored_age=7 + 12 + 2))
    story.wait(5)
    expected = {"useful": 18, "redone": 7, "waiting": 12, "restarting": 2}
    assert {c: by_cause(report(story))[c] for c in expected} == pytest.approx(expected, abs=0.4)
    assert faults(story) == {"node-3": 1} and report(story).maybe_redone_seconds == 0


@pytest.mark.parametrize(
    ("failures", "age", "hosts", "seated"),
    [
        (1, 0, ("bad", "good"), "bad"),
        (2, 0, ("bad", "good"), "good"),
        (2, 0, ("bad",), "bad"),
        (2, RECENT_SECONDS, ("bad", "good"), "bad"),
    ],
)
def test_only_repeated_recent_faults_put_a_spare_last(story, failures, age, hosts, seated):
    for number in range(failures):
        lose_a_worker(story, f"earlier-{number}", "bad")
    story.now += age
    story.restart()
    assert seat_one_of(story, *hosts) == seated


def test_a_cordoned_spare_gets_no_rank(story):
    story.core.cordon("bad", True, story.now)
    assert seat_one_of(story, "bad") is None
    story.core.cordon("bad", False, story.now)
    story.wait(0.5)
    assert story.job().record.roster.hosts[3] == "bad"


@pytest.mark.parametrize(
    ("earlier", "team", "scope", "seated"),
    [
        ("a-1", TEAM_A, TEAM_B, "bad"),
        ("a-1", TEAM_A, None, "bad"),
        ("job-1", TEAM_B, TEAM_B, "good"),
    ],
)
def test_a_teams_faults_sway_only_its_own_jobs(story, earlier, team, scope, seated):
    for _ in range(2):
        lose_a_worker(story, earlier, "bad", team)
    assert faults(story) == faults(story, team) == {"bad": 2}
    if team is TEAM_A:
        assert list(story.core.view_hosts(story.now, TEAM_B).all()) == []
        with pytest.raises(MeshNotFoundError, match=r"named 'bad'\.$"):
            story.core.view_hosts(story.now, TEAM_B).describe("bad", 1)
    assert seat_one_of(story, "bad", "good", scope=scope) == seated


def test_a_jobs_faults_are_deleted_with_it(story):
    lose_a_worker(story, "job-42", "bad")
    story.core.delete_job("job-42", story.now)
    story.settle()
    assert faults(story) == {} and not any(key.startswith("job-42/") for key in story.disk)


def test_a_worker_that_is_restarted_on_a_bad_host_gives_way_to_a_spare(story):
    for number in range(2):
        lose_a_worker(story, f"earlier-{number}", "node-3")
    workers, spare = launch(story), Elastic(story, None, 1, m.Terms())
    spare.offer()
    workers[3].send(m.Goodbye(died=True))
    restarted = Elastic(story, 3, 4, m.Terms())
    restarted.join()
    for worker in workers[:3]:
        worker.recover()
    story.wait(1)
    assert spare.seat() == (3, 4) and not restarted.told(m.Joined)


def test_slowness_that_moves_to_another_rank_is_charged_to_each_host_in_turn(story):
    job = Watched(story)
    job.train(30, EVEN)
    job.train(100, ONE_SLOW)
    job.train(100, ONE_SLOW[::-1])
    slow = {loss.host: loss.seconds for loss in report(story).lost if loss.cause == "slow"}
    assert slow == pytest.approx({"node-2": 60, "node-1": 60}, abs=8)
