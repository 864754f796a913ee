import gc
import tracemalloc

import pytest

from meshkeeper_proto.errors import (
    AccessDeniedError,
    DuplicateRankError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.coordinator import IDLE_JOBS_KEPT
from meshkeeper_server.core.state import Stream
from meshkeeper_server.rpc import views
from tests.server.core.story import group


def test_a_worker_that_missed_the_answer_gets_the_same_from_the_next_leader(story):
    w0, w1 = story.worker(0, 2), story.worker(1, 2)
    w0.join(store="node-0:1234")
    w1.join()
    first = w0.joined()
    story.restart()
    w1.stream = Stream()
    w1.join()
    again = w1.joined()
    assert (again.generation, again.store_address) == (first.generation, "node-0:1234")


def test_a_deadline_says_who_did_not_join_and_who_came_with_other_numbers(story):
    w0 = story.worker(0, 4)
    w0.join()
    story.worker(1, 8).join()
    story.worker(2, 4, run_id="other").join()
    w0.time_out()
    text = w0.error(MissingRanksError, ranks=(1, 2, 3))
    assert "ranks 1-3 did not join" in text
    assert "rank 1 came with a world size of 8, not 4" in text
    assert "rank 2 came with MESHKEEPER_RUN_ID 'other'" in text
    assert story.disk == {}


def test_a_second_launch_waits_and_then_names_the_holder(story):
    running = story.join(2)
    second = [story.worker(rank, 2) for rank in range(2)]
    for worker in second:
        worker.join()
    story.wait(60)
    for rank, worker in enumerate(second):
        worker.time_out()
        assert f"(node-{rank}, pid {100 + rank}) holds it" in worker.error(DuplicateRankError)
    for worker in running:
        worker.acquire(group(0, 1))
    assert running[0].grants() == [(group(0, 1).key, 0)]


def test_a_new_attempt_starts_when_the_last_old_worker_is_gone(story):
    old = story.join(2)
    old[0].leave()
    new = [story.worker(rank, 2) for rank in range(2)]
    for worker in new:
        worker.join()
    old[1].disconnect()
    story.wait(2.5)
    assert new[0].heard() == []
    story.wait(1)
    assert [worker.joined().number for worker in new] == [2, 2]
    old[1].reconnect()
    assert "generation 2 of job-42 has taken the place" in old[1].error(RankLostError)


@pytest.mark.parametrize("size", [2, 4])
def test_a_world_of_another_size_waits_for_every_old_worker(story, size):
    old = story.join(3)
    old[0].leave(), old[1].leave()
    new = [story.worker(rank, size) for rank in range(size)]
    for worker in new:
        worker.join()
    story.wait(60)
    new[0].time_out()
    text = new[0].error(DuplicateRankError, ranks=(2,))
    assert "another launch still runs, as rank 2 on node-2" in text
    assert old[2].heard() == []
    new[0].join()
    old[2].leave()
    assert [worker.joined().number for worker in new] == [2] * size


def test_a_lost_worker_can_come_back(story):
    w0, w1 = story.join(2)
    w0.disconnect(), w1.disconnect()
    story.wait(60)
    assert views.summary(story.status()).state == "idle"
    w0.reconnect()
    w0.acquire(group(0, 1))
    story.wait(1)
    w1.reconnect()
    w1.acquire(group(0, 1))
    assert w0.grants() == [(group(0, 1).key, 0)]


def test_nobody_is_lost_while_a_crowd_keeps_reconnecting_to_a_new_leader(story):
    workers = story.join(20)
    story.restart()
    for worker in workers:
        story.wait(2)
        worker.reconnect()
    assert not story.job().history.lost


def test_time_in_which_the_coordinator_was_frozen_counts_against_nobody(story):
    _, w1 = story.join(2)
    w1.disconnect()
    story.now += 60
    story.wait(1)
    assert not story.job().history.lost


def test_losing_a_peer_before_the_default_group_stands_sends_the_others_back(story):
    w0, w1 = story.join(2, store="node-0:1234")
    w1.send(m.Goodbye(died=True))
    (broken,) = w0.heard(m.Broken)
    assert "rank 1 (node-1, pid 101) was lost" in str(broken.error)


def test_a_hello_delayed_on_an_old_stream_changes_nothing(story):
    w0, w1 = story.join(2)
    w0.reconnect()
    story.core.on_message(Stream(), w0.id, m.Hello(1, w0.claim, join=m.Join(1)), story.now)
    w0.acquire(group(0, 1))
    w1.acquire(group(0, 1))
    assert w0.grants() == [(group(0, 1).key, 0)]


def test_a_stream_speaks_only_for_its_own_workers_and_jobs(story):
    w0, _ = story.join(2)
    other = Stream(scope={"another"})
    story.core.on_message(other, w0.id, m.Goodbye(), story.now)
    with pytest.raises(AccessDeniedError):
        story.core.on_message(other, w0.id, m.Hello(9, w0.claim), story.now)
    story.settle()
    assert views.summary(story.status()).state == "running"


def test_a_dead_job_still_shows_its_errors_and_lost_workers(story):
    w0, w1 = story.join(2)
    w0.acquire(group(0, 1))
    assert "rank 1 (node-1, pid 101) is connected" in views.description(story.status()).waits[0]
    w1.disconnect()
    story.wait(4)
    w0.leave()
    description = views.description(story.status())
    assert description.summary.state == "idle"
    assert [event.text for event in description.lost] == ["rank 1 (node-1, pid 101) was lost"]
    assert description.errors[0].text.startswith("RankLostError: job-42 can't build")


@pytest.mark.long
def test_soft_state_stays_flat_over_a_thousand_short_jobs(story):
    def run(first, count):
        for number in range(first, first + count):
            workers = story.join(4, f"job-{number}")
            for worker in workers:
                worker.acquire(group(0, 1, 2, 3, lane="a"))
            for worker in workers:
                worker.heard()
                worker.leave()
            # Only what is stored may grow.
            story.disk.clear()
            story.events.clear()
            del story.core.records[f"job-{number}"]
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = run(0, 2 * IDLE_JOBS_KEPT)
        after = run(2 * IDLE_JOBS_KEPT, 1000)
    finally:
        tracemalloc.stop()
    print(f"soft state: {before} bytes, then {after}")
    assert after < 1.05 * before
    assert (len(story.core.active), len(story.core.idle)) == (0, IDLE_JOBS_KEPT)
