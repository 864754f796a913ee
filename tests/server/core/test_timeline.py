"""What happened to a job, as it is stored."""

import pytest

from meshkeeper_proto.limits import MAX_RANKS_PER_ERROR, MAX_TIMELINE_ENTRIES
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.events import EventKind
from meshkeeper_server.core.status import timeline
from tests.server.core.story import group


def read(story):
    story.wait(1.2)
    story.restart()
    return timeline.entries(story.job().record)


def kinds_and_ranks(entries):
    return [(entry.kind, str(entry.ranks or "")) for entry in entries]


def test_a_clean_run_starts_and_finishes(story):
    for worker in story.join(4):
        worker.leave()
    assert kinds_and_ranks(read(story)) == [("started", "0-3"), ("finished", "")]


@pytest.mark.parametrize(
    ("ranks", "kept"),
    [
        (range(1, 100_000, 2), 50_000),
        ([0, 2, 3, 6], 4),
        ([rank for rank in range(20_000) if rank % 16 < 8], 10_000),
        ([rank for rank in range(100_000) if rank % 16 < 8], MAX_RANKS_PER_ERROR),
    ],
)
def test_an_entry_s_ranks_are_cut_only_if_they_are_many_and_uneven(story, ranks, kept):
    story.join(1)
    story.job().note(EventKind.ENDED, ranks)
    assert list(read(story)[-1].ranks.sequence()) == list(ranks[:kept])


def test_the_first_exception_stands_alone_and_those_that_follow_are_folded(story):
    workers = story.join(4)
    workers[2].send(m.Crash("RuntimeError: bad batch", ("train.py:7 in step",)))
    for rank in (0, 1, 3):
        workers[rank].send(m.Crash(f"RuntimeError: connection {rank} closed"))
    for worker in workers:
        worker.leave()
    entries = read(story)
    assert kinds_and_ranks(entries)[1:] == [("failed", "2"), ("failed", "0-1,3"), ("ended", "0-3")]
    assert entries[1].text == "failed on rank 2 (node-2, pid 102): RuntimeError: bad batch"
    assert entries[1].stack == ("train.py:7 in step",)


def test_a_killed_rank_comes_before_the_errors_that_its_death_caused(story):
    survivor, killed = story.join(2)
    killed.disconnect()
    survivor.send(m.Crash("RuntimeError: connection closed"))
    survivor.leave()
    story.wait(4)
    assert kinds_and_ranks(read(story))[1:3] == [("lost", "1"), ("failed", "0")]


def test_repeats_are_folded_and_the_oldest_entries_make_room(story):
    (worker,) = story.join(1)
    for attempt in range(MAX_TIMELINE_ENTRIES + 10):
        worker.acquire(group(max(attempt, 4)))
        story.wait(1.1)
        if attempt == 4:
            *_, repeated = timeline.entries(story.job().record)
            assert (repeated.count, repeated.last_at > repeated.at + 4) == (5, True)
    entries = read(story)
    assert len(entries) == sum("/event/" in key for key in story.disk) == MAX_TIMELINE_ENTRIES
    assert "rank 10 " in entries[0].text
    assert "rank 209 " in entries[-1].text


def test_a_failed_join_is_stored_only_once_the_job_is(story):
    early = story.worker(0, 2)
    early.join()
    early.time_out()
    early.leave()
    assert (len(timeline.entries(story.job().record)), story.disk) == (1, {})
    story.join(2)
    assert kinds_and_ranks(read(story)) == [("error", "0"), ("started", "0-1")]


def test_a_deleted_job_s_timeline_goes_with_it(story):
    story.join(1)[0].leave()
    story.core.delete_job("job-42", story.now)
    story.settle()
    assert story.disk == {}
    story.join(1)
    assert kinds_and_ranks(read(story)) == [("started", "0")]
