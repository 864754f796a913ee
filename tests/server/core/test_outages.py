"""What happens between workers and the coordinator must not harm a job whose ranks are well."""

import pytest

from meshkeeper_proto.errors import InvalidMeshError, RankLostError
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.messages import Phase
from meshkeeper_server.core.groups import deadlock
from tests.server.core.story import group, mesh

A = group(0, 1, 2, lane="a")


def building(story):
    workers = story.join(3)
    for worker in workers:
        worker.acquire(A)
    for worker in workers:
        assert worker.grants() == [(A.key, 0)]
    return workers


def test_a_finished_group_outlives_members_that_never_reported_it(story):
    w0, w1, w2 = building(story)
    w0.report(A, 1, Phase.LIVE)
    w1.disconnect()
    story.wait(1)
    w2.disconnect()
    story.wait(10)
    w1.reconnect((A, 1, Phase.LIVE))
    assert w0.heard() == w1.heard() == []
    assert not story.job().history.errors


def test_builders_may_stop_waiting_for_a_lost_member_and_only_then_spoil_the_group(story):
    w0, w1, w2 = building(story)
    w2.disconnect()
    story.wait(10)
    for worker in (w0, w1):
        (notice,) = worker.heard(m.Spoiled)
        assert (notice.presumed, notice.error.ranks) == (True, (2,))
    w0.report(A, 1, Phase.FAILED, "RankLostError: rank 2 was lost")
    (notice,) = w1.heard(m.Spoiled)
    assert (notice.presumed, notice.error.ranks) == (False, (2,))


@pytest.mark.parametrize("returns", [True, False])
def test_a_lost_rank_has_the_grace_again_from_the_request_that_needs_it(story, returns):
    w0, paused = story.join(2)
    paused.disconnect()
    story.wait(15)
    w0.acquire(group(0, 1))
    story.wait(2.8)
    assert w0.heard() == []
    if not returns:
        story.wait(0.4)
        w0.error(RankLostError, ranks=(1,))
        w0.acquire(group(0, 1))
    paused.reconnect()
    paused.acquire(group(0, 1))
    assert w0.grants() == paused.grants() == [(group(0, 1).key, 0)]


@pytest.mark.parametrize("wants", [[group(1)], [group(0), group(1)], [group(0), group(0)]])
def test_nothing_of_a_refused_request_is_stored(story, wants):
    w0, _ = story.join(2)
    before = dict(story.disk)
    w0.acquire(*wants)
    w0.error(InvalidMeshError)
    w0.ask(definition=mesh(dp=2), groups=wants)
    w0.error(InvalidMeshError)
    assert story.disk == before


def test_a_mesh_can_be_found_as_soon_as_it_is_applied(story):
    story.core.apply([mesh("other", dp=2)], story.now)
    assert story.core.mesh("other").version == 1


@pytest.mark.parametrize("earlier_generations", [0, 1])
def test_a_generation_that_is_newer_than_the_store_carries_on(story, earlier_generations):
    story.apply(mesh(dp=2))
    for worker in story.join(2) if earlier_generations else ():
        worker.leave()
    backup = dict(story.disk)
    workers = story.join(2)
    for n in range(2):
        story.disk = story.disk if n else backup
        story.restart()
        for worker in workers:
            worker.reconnect()
            worker.acquire(group(0, 1), consumed=n)
        assert [worker.grants() for worker in workers] == [[(group(0, 1).key, n)]] * 2


def test_a_bug_in_one_job_s_review_costs_only_that_job_a_reconnect(story, monkeypatch):
    (unlucky,), (other,) = story.join(1, "unlucky"), story.join(1, "other")
    review, story.expects_bugs = deadlock.review, True
    with monkeypatch.context() as patch:
        patch.setattr(deadlock, "review", lambda j, g: review(j, g) if j.name == "other" else 1 / 0)
        unlucky.acquire(group(0))
        other.acquire(group(0))
    assert (unlucky.heard(), unlucky.stream.workers) == ([], {})
    assert other.grants() == [(group(0).key, 0)]
    unlucky.reconnect()
    unlucky.acquire(group(0))
    assert unlucky.grants() == [(group(0).key, 0)]
    assert any(key.startswith("unlucky/tags/") for key in story.disk)
