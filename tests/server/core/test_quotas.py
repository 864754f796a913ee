import pytest

from meshkeeper_proto.errors import QuotaExceededError
from meshkeeper_proto.model.mesh import Template
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.state import Quota
from meshkeeper_server.leader import records
from tests.server.core.story import group, mesh

OURS = frozenset({"a", "b", "c"})


def refusal(story, size, job):
    worker = story.worker(0, size, job)
    worker.join()
    return worker.error(QuotaExceededError)


def test_jobs_and_ranks_count_from_a_launch_s_first_worker_to_its_end(story):
    story.join(9, "theirs")
    running = story.join(2, "a")  # With another token, such as an operator's.
    story.quota = Quota(OURS, jobs=2, ranks=6)
    assert "max-ranks=6: its running jobs have 2 ranks, and this needs 5" in refusal(story, 5, "b")
    assert "Wait for one of them to end" in refusal(story, 6, "b")
    assert "wouldn't fit even alone, so ask" in refusal(story, 7, "b")
    waiting = story.worker(0, 4, "b")
    waiting.join()
    assert "max-jobs=2" in refusal(story, 1, "c")
    assert "max-ranks=6" in refusal(story, 3, "a"), "a larger launch of a job that runs"
    waiting.leave()
    story.join(4, "c")
    assert "max-jobs=2" in refusal(story, 1, "b")
    for worker in running:
        worker.leave()
    story.join(2, "b")


def test_what_runs_is_never_refused_even_by_a_quota_of_nothing(story):
    first, second = story.join(2, "a")
    for worker in (first, second):
        worker.ask("a", mesh("a", dp=2), [group(0, 1)])
    story.quota = Quota(OURS, jobs=0, ranks=0, meshes=0, bytes=0)
    story.restart()
    for worker in (first, second):
        worker.reconnect((group(0, 1), 1, m.Phase.LIVE))
        assert not worker.heard()

    second.disconnect()
    first.recover()
    replacement = story.worker(1, 2, "a")
    replacement.join()
    story.wait(4)
    for worker in (first, replacement):
        assert any(isinstance(message, m.Joined) for message in worker.heard())
    for worker in (first, replacement):
        worker.ask("a", mesh("a", dp=2), [group(0, 1)])
    assert first.grants() == replacement.grants() != []

    first.acquire(group(0, lane="new"))
    assert "a new group in a would go past" in first.error(QuotaExceededError)
    story.job("a").generation.elastic = True
    first.acquire(group(0, lane="of another size"))
    assert first.grants()


def test_meshes_count_however_they_come(story):
    story.apply(Template.of(mesh("t", dp=1)), mesh("theirs", dp=1), mesh("a", dp=1))
    story.quota = quota = Quota(OURS, meshes=2)
    with pytest.raises(QuotaExceededError, match="max-meshes=2: its jobs have 1 meshes"):
        story.core.apply([mesh("b", dp=1), mesh("c", dp=1)], story.now, quota)
    (worker,) = story.join(1, "b")
    worker.ask("b", mesh("b", dp=1))
    assert worker.version() == 1
    for how in ({"definition": mesh("b/more", dp=1)}, {"template": "t"}):
        worker.ask("b/more", **how)
        assert "max-meshes=2" in worker.error(QuotaExceededError)
    story.core.apply([mesh("a", dp=2)], story.now, quota)
    story.core.delete_job("a", story.now)
    story.settle()
    worker.ask("b/more", template="t")
    assert worker.version() == 1


def test_stored_bytes_follow_the_store_and_stop_what_is_new(story):
    def check_size():
        stored = sum(len(key) + len(value) for key, value in story.disk.items())
        assert story.job("a").record.size == records.decode(story.disk)["a"].size
        assert story.job("a").record.size == pytest.approx(stored, rel=0.3)

    story.quota = Quota(OURS, bytes=5000)
    first, second = story.join(2, "a")
    for worker in (first, second):
        worker.ask("a", mesh("a", dp=2, tp=1))
        worker.version()
    for lane in range(100):
        first.acquire(group(0, lane=str(lane)))
        if isinstance((answer := first.heard()[0]), m.Failure):
            break
    assert "max-bytes=5000" in str(answer.error)
    check_size()
    second.acquire(group(1), mesh="a")
    assert second.grants(), "its mesh was admitted"
    assert "max-bytes=5000" in refusal(story, 1, "b")

    first.leave(), second.leave()
    for worker in story.join(3, "a"):  # It stores nothing that it didn't have.
        worker.leave()
    story.core.delete_mesh("a", story.now)
    story.wait(0.1)
    check_size()
    story.core.delete_job("a", story.now)
    story.settle()
    story.join(1, "b")


def test_a_check_looks_at_no_other_job(story):
    class Counting(frozenset):
        looks = 0

        def __contains__(self, name):
            self.looks += 1
            return super().__contains__(name)

    story.apply(*(mesh(f"job-{n}", dp=1) for n in range(100)))
    scope = Counting(OURS)
    story.quota = Quota(scope, ranks=64)
    story.join(1, "a")
    before = scope.looks
    for _ in range(50):
        refusal(story, 64, "b")
    story.join(63, "b")
    assert scope.looks - before == 1, "once, as the job enters the ledger"
