"""What a launch does about deaths, hangs, slow nodes and crash loops."""

from dataclasses import replace

import pytest

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.facts.diagnosis import Cause, Culprit, Diagnosis, Verdict
from meshkeeper_server.core.nodes import round_workers
from tests.server.core.nodes.cluster import LINE, terms


def statuses(cluster):
    cluster.until(lambda: all(agent.status is not None for agent in cluster.agents))
    return [agent.status for agent in cluster.agents]


def test_a_death_restarts_all_workers_on_the_same_nodes_and_all_exit_well(cluster):
    a, b, spare = cluster.launch("abc", terms(2), workers=2)
    b.workers[1].kill()
    assert cluster.next_round(seconds=3) == "ab"
    assert cluster.decisions == ["restarts its workers, because rank 3 on b was killed by SIGKILL"]
    (first, seat), (second, same_seat) = b.starts
    assert (first.restarts, second.restarts) == (0, 1) and first.id != second.id
    assert seat == same_seat and (seat.first_rank, second.world_size) == (2, 4)
    assert [decision.reporter for decision in spare.heard] == [a.id]
    cluster.training.finish()
    assert statuses(cluster) == [0, 0, 0] and not spare.starts
    kinds = [event.kind.value for event in cluster.events]
    assert kinds.count("finished") == 1 and "ended" not in kinds and not cluster.status().failed


def test_the_cause_is_not_the_broken_connection_that_is_reported_first(cluster):
    a, b = cluster.launch("ab", terms(2))
    b.is_cut_off = True
    b.workers[0].fail("ValueError: bad shard\nmore")
    cluster.wait(3)
    assert a.state.failures[0].secondary and not cluster.decisions
    b.is_cut_off = False
    cluster.next_round()
    assert cluster.decisions == [
        f"restarts its workers, because rank 1 on b raised at {LINE}: ValueError: bad shard"
    ]


@pytest.mark.parametrize(("ranks", "verdict"), [((1,), "stalled"), ((0, 1), "quiet")])
def test_a_hang_gets_one_piece_of_advice_and_no_restart(cluster, ranks, verdict):
    cluster.launch("abc", terms(2))
    for _ in range(2):
        cluster.training.hang(*ranks, seconds=60)
        cluster.wait(70)
    (advice,) = cluster.decisions
    assert f"although it has been {verdict}" in advice and "--hang-timeout" in advice
    assert len(cluster.trainings) == 1


@pytest.mark.parametrize("ranks", [(1,), (0, 1)])
def test_a_hang_timeout_counts_from_the_start_of_the_wait(cluster, ranks):
    cluster.launch("ab", terms(2, hang_timeout=40))
    cluster.training.hang(*ranks, seconds=37)
    cluster.wait(45)
    assert not cluster.decisions
    cluster.training.hang(*ranks)
    assert 39 < cluster.until(lambda: cluster.decisions, 60) < 42
    assert cluster.next_round() == "ab" and LINE in cluster.decisions[0]


def test_a_cycle_of_waits_is_given_30_seconds(cluster):
    cluster.launch("abc", terms(3))
    cluster.training.hang(2, calls="broadcast")
    assert 29 < cluster.until(lambda: cluster.decisions, 60) < 32
    assert cluster.decisions[0].startswith("restarts") and cluster.next_round() == "abc"


def test_an_operation_that_times_out_is_blamed_on_the_hang(cluster):
    cluster.group_timeout = 20
    a, _ = cluster.launch("ab", terms(2))
    cluster.training.hang(1)
    cluster.next_round()
    cause = a.heard[-1].cause
    assert (cause.kind, cause.rank, cause.host, cause.site) == ("hang", 1, "b", LINE)


@pytest.mark.parametrize("has_timed_out", [True, False])
def test_a_job_that_lingers_restarts_only_after_a_timeout(cluster, monkeypatch, has_timed_out):
    cluster.launch("ab", terms(2))
    hang = Diagnosis(Verdict.STALLED, cluster.now, wait_is_over=True, timed_out=has_timed_out)
    hang = blaming_rank_1(cluster, hang, Cause.IDLE)
    monkeypatch.setattr(round_workers, "diagnosis_of", lambda *_: hang)
    cluster.wait(32)
    assert any(text.startswith("restarts") for text in cluster.decisions) == has_timed_out


def blaming_rank_1(cluster, diagnosis, cause):
    culprit = Culprit(1, cause, cluster.agents[1].workers[0].claim, slowdown=2)

    return replace(diagnosis, culprit_ranks=(1,), culprits=(culprit,))


@pytest.mark.parametrize(
    ("hosts", "flags", "then"),
    [("abc", {}, "ab"), ("ab", {"replace_slow": 10}, "ab"), ("abc", {"replace_slow": 10}, "ac")],
)
def test_a_slow_node_is_replaced_only_with_the_flag_and_a_spare(
    cluster, monkeypatch, hosts, flags, then
):
    cluster.launch(hosts, terms(2, **flags))
    # Whichever node has rank 1 is slow, but two slow nodes must not take turns.
    slow = blaming_rank_1(cluster, Diagnosis(Verdict.SLOW, cluster.now), Cause.SLOW)
    monkeypatch.setattr(round_workers, "diagnosis_of", lambda *_: slow)
    cluster.wait(9)
    assert not cluster.decisions
    cluster.wait(20)
    assert cluster.training.hosts == then and len(cluster.trainings) == 1 + (then == "ac")


def test_the_same_exception_twice_ends_the_job_with_that_cause(cluster):
    _, b, _ = cluster.launch("abc", terms(2))
    b.workers[0].fail("ValueError: shard 1")
    cluster.next_round()
    b.workers[0].fail("ValueError: shard 2")
    assert statuses(cluster) == [1, 1, 1]
    assert "same exception" in cluster.decisions[-1] and "shard 2" in cluster.decisions[-1]
    status = cluster.status()
    (culprit,) = pb.Diagnosis.FromString(status.post_mortem).culprits
    assert status.failed and (culprit.rank, culprit.user_frame) == (1, LINE)


def test_three_failures_of_any_kind_end_the_job_and_lost_nodes_do_not_count(cluster):
    a, b, _, _ = cluster.launch("abcd", terms(2, hang_timeout=10))
    for fault in (lambda: a.workers[0].kill(), b.kill, lambda: cluster.drain("c")):
        fault()
        cluster.next_round()
    a.workers[0].fail("ValueError: bad shard")
    assert cluster.next_round() == "ad"
    cluster.training.hang(0)
    assert statuses(cluster) == [1, -9, 0, 1]
    assert cluster.decisions[-1].startswith("ends, because it has failed 3 times")
    assert cluster.status().failed


@pytest.mark.parametrize("progress", ["a checkpoint", "a minute", "less than a minute"])
def test_progress_makes_up_for_failures(cluster, progress):
    (a,) = cluster.launch("a", terms(1))
    a.workers[0].fail("ValueError: bad shard")
    cluster.next_round()
    a.state.checkpoints += progress == "a checkpoint"
    cluster.wait({"a checkpoint": 1, "a minute": 66, "less than a minute": 50}[progress])
    a.workers[0].fail("ValueError: bad shard")
    cluster.wait(3)
    assert a.status == (1 if progress == "less than a minute" else None)


@pytest.mark.parametrize("limit", [0, 4])
def test_max_restarts_replaces_that_rule_and_counts_for_the_whole_job(cluster, limit):
    agents = cluster.launch("ab", terms(2, max_restarts=limit))
    for count in range(limit):
        agents[count % 2].workers[0].fail("ValueError: bad shard")
        cluster.next_round()
        agents[0].state.checkpoints += 1
    agents[0].workers[0].kill()
    assert statuses(cluster) == [1, 1]
    assert f"used up --max-restarts {limit}: rank 0 on a" in cluster.decisions[-1]


def test_plain_torchrun_counts_restarts_itself(cluster):
    a, b, _ = cluster.launch("abc", terms(2, torchrun=True))
    for _ in range(4):
        a.workers[0].fail("ValueError: bad shard")
        cluster.next_round()
    b.state.gives_up = b.is_signalled = True
    assert statuses(cluster) == [1, 1, 1] and cluster.decisions[-1].startswith("ends")


def test_workers_that_finish_as_they_are_stopped_are_not_run_again(cluster):
    agents = cluster.launch("ab", terms(2, 3))
    for agent in agents:
        agent.is_cut_off = True
    cluster.add("c", terms(2, 3))
    cluster.until(lambda: cluster.job().record.launch.cause.kind == "growth")
    cluster.training.finish()
    cluster.wait(0.5)
    for agent in agents:
        agent.is_cut_off = False
    assert statuses(cluster) == [0, 0, 0] and len(cluster.trainings) == 1


def test_the_check_runs_before_a_seat_and_after_a_fault_and_keeps_a_node_out(cluster):
    a, b, c = cluster.launch("abc", terms(2), has_check=True)
    b.workers[0].kill()
    assert cluster.next_round() == "ab" and [n.checks for n in (a, b, c)] == [1, 2, 1]
    b.passes_check = False
    b.workers[0].kill()
    assert cluster.next_round() == "ac" and b.status == 1
