"""Which workers may form a generation together."""

import pytest

from meshkeeper_proto.errors import DuplicateRankError, MissingRanksError, RankLostError
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.state import Stream


def started(story, rank, size=2, **launch):
    worker = story.worker(rank, size, **launch)
    worker.join()
    return worker


def seated(story):
    return [seat.id for seat in story.job().generation.seats]


def test_two_launches_that_start_together_keep_their_own_ranks(story):
    a0, b1 = started(story, 0, launch_id="a"), started(story, 1, launch_id="b")
    story.wait(1)
    assert a0.heard() == b1.heard() == []
    a1, b0 = started(story, 1, launch_id="a"), started(story, 0, launch_id="b")
    assert seated(story) == [a0.id, a1.id]
    b0.send(m.Inquire(b0.request))
    (waiting,) = b0.heard(m.Waiting)
    assert "another launch still runs, as ranks 0-1 on node-0, node-1" in waiting.explanation
    a0.leave(), a1.leave()
    assert seated(story) == [b0.id, b1.id]


def test_a_launch_that_waits_in_vain_gets_the_same_kind_of_error_on_every_rank(story):
    story.join(1, launch_id="a")
    second = [started(story, rank, 3, launch_id="b") for rank in range(3)]
    for worker in second:
        worker.time_out()
        assert "another launch still runs" in worker.error(DuplicateRankError, ranks=(0,))


def test_a_worker_without_an_id_does_not_complete_a_new_launch(story):
    w0, stray = started(story, 0, launch_id="a"), started(story, 1)
    w0.time_out()
    text = w0.error(MissingRanksError, ranks=(1,))
    assert "rank 1 came with the launch id none, not 'a', on node-1" in text
    assert stray.heard() == []


def test_a_join_of_two_releases_names_both(story):
    w0, _ = started(story, 0, release="0.3.0"), started(story, 1, release="0.2.0")
    w0.time_out()
    assert "with Meshkeeper 0.2.0, not 0.3.0" in w0.error(MissingRanksError)


def test_the_ranks_of_a_node_come_from_one_torchrun(story):
    a0, b1 = (
        started(story, 0, node=m.TorchrunNode(0, "a")),
        started(story, 1, node=m.TorchrunNode(0, "b")),
    )
    b1.time_out()
    assert "two torchruns for one node" in b1.error(DuplicateRankError, ranks=(0, 1))
    a1 = started(story, 1, node=m.TorchrunNode(0, "a"))
    assert seated(story) == [a0.id, a1.id]


def test_nobody_guesses_between_two_newcomers_for_a_rank(story):
    first, second, w1 = started(story, 0), started(story, 0), started(story, 1)
    story.wait(5)
    assert first.heard() == second.heard() == []
    w1.time_out()
    assert "claim the same rank" in w1.error(DuplicateRankError, ranks=(0,))
    w1.join()
    first.disconnect()
    story.wait(0.1)
    assert seated(story) == [second.id, w1.id]


@pytest.mark.parametrize("launch", [{}, {"launch_id": "a"}, {"run_id": "a"}])
def test_a_survivor_keeps_its_rank_from_a_stray_and_adopts_a_replacement(story, launch):
    w0, w1 = story.join(2, **launch)
    stray = started(story, 0)
    w1.disconnect()
    replacement = started(story, 1)
    w0.recover()
    story.wait(0.1)
    assert seated(story) == [w0.id, replacement.id]
    assert stray.heard() == []


def test_an_adopted_worker_belongs_to_the_launch_under_a_new_leader_too(story):
    w0, w1 = story.join(2, launch_id="a")
    w1.disconnect()
    adopted = started(story, 1)
    w0.recover()
    adopted.joined()
    story.restart()
    adopted.reconnect()
    adopted.recover()
    started(story, 0, launch_id="b")
    story.wait(10)
    assert story.job().generation.roster.number == 2
    replacement = started(story, 0, launch_id="a")
    assert seated(story) == [replacement.id, adopted.id]


def test_a_stray_does_not_take_the_rank_of_a_survivor_that_reconnects(story):
    w0, w1, w2 = story.join(3)
    started(story, 0, 3)
    w2.disconnect()
    w0.recover(), w1.recover()
    w0.disconnect()
    replacement = started(story, 2, 3)
    story.wait(1)
    w0.stream = Stream()
    w0.recover()
    story.wait(0.1)
    assert seated(story) == [w0.id, w1.id, replacement.id]


def test_a_replaced_worker_that_wakes_is_told_at_once_and_claims_nothing(story):
    w0, frozen = story.join(2)
    frozen.disconnect()
    started(story, 1)
    w0.recover()
    frozen.stream = Stream()
    frozen.recover()
    assert "has taken the place" in frozen.error(RankLostError, ranks=(1,))
    assert not story.job().lobbies
