"""A request that runs out of time names the real cause, and nothing else."""

from meshkeeper_proto.errors import MissingRanksError, RankLostError
from meshkeeper_proto.protocol import messages as m
from tests.server.core.story import group


def test_a_survivor_that_gave_up_is_missing_and_has_no_rival(story):
    first, second, dead = story.join(3)
    dead.send(m.Goodbye(died=True))
    first.recover()
    second.recover()
    second.time_out()
    story.worker(2, 3).join()
    first.time_out()
    assert "rank 1 did not join" in first.error(MissingRanksError, ranks=(1,))


def test_a_worker_that_its_sidecar_reported_dead_gets_a_short_grace_only(story):
    first, dead = story.join(2)
    dead.send(m.Goodbye(died=True))
    first.acquire(group(0, 1))
    story.wait(0.5)
    assert first.heard() == []
    story.wait(1)
    assert "rank 1" in first.error(RankLostError, ranks=(1,))


def test_a_deadline_just_after_the_last_arrival_still_forms_the_generation(story):
    first, last = story.worker(0, 2), story.worker(1, 2)
    first.join()
    story.job().next_review = story.now + 1  # As in a huge job.
    last.join()
    assert last.heard() == []
    first.time_out()
    assert first.joined().generation == last.joined().generation


def test_the_last_rank_to_give_up_still_hears_of_the_other_release(story):
    old, new = story.worker(0, 2, release="0.2.0"), story.worker(1, 2, release="0.3.0")
    old.join()
    new.join()
    old.time_out()
    new.time_out()
    assert "rank 1 came with Meshkeeper 0.3.0, not 0.2.0" in old.error(MissingRanksError)
    line = "rank 0 came with Meshkeeper 0.2.0, not 0.3.0, on node-0, and gave up"
    assert line in new.error(MissingRanksError, ranks=(0,))


def test_a_slow_rank_is_not_named_as_lost_beside_one_that_is(story):
    asker, _slow, lost = story.join(3)
    lost.disconnect()
    story.wait(4)
    asker.acquire(group(0, 1, 2, lane="a"))
    asker.time_out()
    text = asker.error(RankLostError, ranks=(2,))
    assert "rank 1 (node-1, pid 101) is connected but has not asked" in text
