"""Which node gets which rank, as nodes come, are lost and leave."""

import pytest

from meshkeeper_proto.errors import MeshNotFoundError
from tests.server.core.nodes.cluster import terms
from tests.server.core.nodes.test_restarts import statuses


def test_nodes_go_by_host_name_unless_they_ask_for_a_rank(cluster):
    asked = {"d": None, "c": 0, "b": 0, "a": None, "e": 9}
    for host, rank in asked.items():
        cluster.add(host, terms(4), wanted_rank=rank)
    cluster.wait(2)
    assert cluster.training.hosts == "bacd"


def test_workers_are_numbered_in_the_world_and_within_their_role(cluster):
    shapes = {"a": ("actor", 2), "b": ("learner", 1), "c": ("actor", 3)}
    agents = [cluster.add(host, terms(3), n, role=role) for host, (role, n) in shapes.items()]
    cluster.wait(2)
    seats = [agent.orders.seat for agent in agents]
    assert [(s.first_rank, s.first_role_rank, s.role_size) for s in seats] == [
        (0, 0, 5),
        (2, 0, 1),
        (3, 2, 5),
    ]


def test_a_launch_waits_its_last_call_for_more_than_the_least(cluster):
    a = cluster.add("a", terms(2, 4))
    cluster.wait(10)
    assert a.orders.waiting == "has 1 of 4 nodes so far (a)"
    cluster.add("b", terms(2, 4))
    assert 3 < cluster.until(lambda: a.workers) < 4


@pytest.mark.parametrize("how", ["killed", "frozen"])
def test_a_spare_takes_the_rank_of_the_first_node(cluster, how):
    a, *_ = cluster.launch("abcd", terms(3))
    a.kill() if how == "killed" else setattr(a, "is_frozen", True)
    assert cluster.next_round(4 if how == "killed" else 13) == "dbc"
    assert cluster.decisions[-2:] == [
        "restarts its workers, because the node a was lost",
        "seats d as node 0, which was a spare",
    ]
    if how == "frozen":
        old_worker, a.is_frozen = a.workers[0], False
        cluster.wait(2)
        assert old_worker.exit_code and (a.node_rank, a.workers, a.status) == (None, [], None)
        assert len(cluster.trainings) == 2 and cluster.status().nodes.spares == 1


@pytest.mark.parametrize("cut_off", ["b", "ab", "abc"])
def test_nodes_that_only_the_coordinator_misses_are_left_alone(cluster, cut_off):
    agents = cluster.launch("abc", terms(2, hang_timeout=10))
    for is_cut_off in (True, False):
        for agent in agents[: len(cut_off) + 1]:
            agent.is_cut_off = is_cut_off and agent.host in cut_off
        cluster.wait(90 if is_cut_off else 5)
    assert len(cluster.trainings) == 1 and cluster.training.seconds > 90
    assert cluster.status().state.value == "running"
    cluster.training.finish()
    assert statuses(cluster) == [0, 0, 0]


def test_seated_nodes_learn_of_spares_that_could_start_a_round_without_them(cluster):
    a, b, _ = cluster.launch("abc", terms(2))
    assert not a.orders.successors
    spare = cluster.add("d", terms(2))
    cluster.wait(2)
    assert a.orders.successors == b.orders.successors == ["c:1", "d:1"]
    spare.kill()
    cluster.wait(2)
    assert not a.orders.successors


def test_a_node_that_one_of_its_spares_reaches_is_not_given_up(cluster):
    """That node sees no reason to pause."""
    a, b, _ = cluster.launch("abc", terms(1))
    a.is_cut_off = True
    b._witness = lambda orders: b.state.silent.extend([] if b.state.silent else [a.id])
    cluster.wait(30)
    assert len(cluster.trainings) == 1 and not cluster.decisions


def test_workers_that_train_but_never_reached_the_coordinator_are_no_hang(cluster):
    _, b = (cluster.add(host, terms(2, hang_timeout=10)) for host in "ab")
    start_worker = cluster.start_worker

    def start_and_cut_off(agent, *place):
        b.is_cut_off |= agent is b
        return start_worker(agent, *place)

    cluster.start_worker = start_and_cut_off
    cluster.wait(60)
    b.is_cut_off = False
    cluster.wait(20)
    assert not cluster.decisions and cluster.training.seconds > 75


def test_a_wait_that_ends_out_of_the_coordinators_sight_is_no_hang(cluster):
    agents = cluster.launch("abc", terms(2, hang_timeout=15))
    cluster.training.hang(1, seconds=8)
    cluster.wait(7)
    for is_cut_off in (True, False):
        for agent in agents[:2]:
            agent.is_cut_off = is_cut_off
        cluster.wait(20)
    assert len(cluster.trainings) == 1 and not cluster.decisions


def test_a_spare_says_that_the_job_has_finished_out_of_the_coordinators_sight(cluster):
    a, b, *_ = cluster.launch("abcd", terms(2))
    a.is_cut_off = b.is_cut_off = True
    cluster.wait(10)
    cluster.training.finish()
    assert statuses(cluster) == [0] * 4 and cluster.decisions == ["has finished"]


def test_a_peers_word_alone_loses_no_node(cluster, monkeypatch):
    a, b, _ = cluster.launch("abc", terms(2))
    monkeypatch.setattr(a, "_witness", lambda _: None)
    a.state.dead.append(b.id)
    cluster.wait(40)
    assert not cluster.decisions


def test_a_node_that_had_finished_an_earlier_round_is_still_missed(cluster):
    a, b, _ = cluster.launch("abc", terms(2))
    b.workers[0].end(0)
    cluster.wait(1)
    a.workers[0].kill()
    cluster.until(lambda: cluster.decisions)
    b.kill()
    cluster.until(lambda: cluster.training.hosts == "ac")


def test_without_a_spare_it_shrinks_or_waits_and_grows_back_at_a_checkpoint(cluster):
    a, b, c = cluster.launch("abc", terms(2, 3))
    a.state.checkpoints = 1
    b.kill()
    assert cluster.next_round() == "ac"
    assert cluster.decisions[-1] == "shrinks from 3 to 2 nodes, since no spare is ready"
    c.kill()
    cluster.wait(60)
    assert cluster.decisions[-1] == "waits for more nodes, because it has 1 and needs 2"
    assert len(cluster.decisions) == 4 and not a.workers
    cluster.add("d", terms(2, 3))
    assert cluster.next_round() == "ad"
    cluster.add("e", terms(2, 3))
    cluster.wait(20)
    assert cluster.training.hosts == "ad"
    a.state.checkpoints = 2
    assert cluster.next_round(3) == "ade"
    assert cluster.decisions[-1] == "grows from 2 to 3 nodes, and seats e as node 2"


def test_it_grows_once_for_nodes_that_come_together_and_not_while_it_finishes(cluster):
    a, *_ = cluster.launch("ab", terms(2, 6))
    for host in "cd":
        cluster.add(host, terms(2, 6))
        cluster.wait(2)
    assert cluster.next_round() == "abcd"
    cluster.training.hang(1, 2, 3)
    a.workers[0].end(0)
    cluster.add("e", terms(2, 6))
    cluster.wait(4.5)
    assert len(cluster.trainings) == 2


def test_a_drained_node_is_given_its_time_and_leaves_content(cluster):
    a, b, _ = cluster.launch("abc", terms(2))
    b.stop_seconds = 20
    assert [node.state for node in cluster.drain("b")] == ["leaving"]
    cluster.wait(19)
    assert a.workers and not cluster.decisions, "its save may need the others"
    assert cluster.next_round() == "ac" and b.status == 0 and cluster.drain("b") == []
    assert cluster.decisions[0] == "restarts its workers, because the node b was drained"
    assert not a.heard[0].reporter
    with pytest.raises(MeshNotFoundError, match=r"no node on 'x\\n': its nodes are on a, b, c"):
        cluster.drain("x\n")


def test_draining_a_spare_disturbs_nobody(cluster):
    *_, spare = cluster.launch("abc", terms(2))
    cluster.drain("c")
    cluster.wait(20)
    assert spare.status == 0 and not cluster.decisions


def test_sigterm_to_one_node_replaces_it_and_to_every_node_ends_the_job(cluster):
    a, b, c, d = cluster.launch("abcd", terms(2))
    a.is_signalled = True
    assert cluster.next_round() == "cb"
    for agent in (b, c, d):
        agent.is_signalled = True
    cluster.wait(1)
    assert cluster.decisions[-1].endswith("got SIGTERM, and it has no node left")
    assert cluster.status().failed and not cluster.job().in_use


def test_spares_that_are_too_few_do_not_wait_for_ever(cluster):
    cluster.step_seconds = 0.4
    a, b, spare = cluster.launch("abc", terms(2))
    a.kill()
    b.kill()
    assert cluster.until(lambda: spare.status == 1, 1000) > 900
    assert "only spares are left" in cluster.decisions[-1]
