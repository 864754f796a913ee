"""An event that concerns every rank of a large job is done in steps, whose work is counted."""

import random
from itertools import islice
from operator import neg

import pytest

from meshkeeper_proto.errors import InvalidMeshError, MeshConflictError, RankLostError
from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core import steps
from meshkeeper_server.core.groups import waits
from meshkeeper_server.core.state import Timing
from meshkeeper_server.core.status.snapshot import status_of
from meshkeeper_server.core.steps import ascending, finish, ordered
from tests.server.core.links.test_board import build
from tests.server.core.long_life import longest_steps
from tests.server.core.story import Story, group, mesh
from tests.support.lines import lines_run

SIZE = 3000
MOST_ANSWERS = 500
BUDGET = 400


class Counted(Story):
    """Keeps the most answers that one step made or let go."""

    def __init__(self):
        super().__init__(Timing(step_budget=BUDGET))
        self.most = self.held = 0

    def take_effects(self):
        take = self.core.take_effects

        def counted():
            effects = take()
            left = sum(len(each.sends) for each in effects.values())
            held = sum(len(job.effects.sends) for job in self.core.active.values())
            self.most, self.held = max(self.most, left, left + held - self.held), held
            return effects

        self.core.take_effects = counted
        super().take_effects()
        del self.core.take_effects


@pytest.fixture
def story():
    return Counted()


@pytest.fixture
def everyone():
    return group(*range(SIZE))


def test_forming_a_generation(story):
    assert len(story.join(SIZE)) == SIZE
    assert 0 < story.most < MOST_ANSWERS


def test_the_grants_that_the_last_request_sets_off(story, everyone):
    workers = story.join(SIZE)
    pairs = [group(rank & ~1, rank | 1) for rank in range(SIZE)]
    for worker, pair in zip(workers, pairs, strict=True):
        worker.acquire(everyone, pair)
    for worker, pair in zip(workers, pairs, strict=True):
        (answer,) = worker.heard(m.Grants)
        assert [grant.key for grant in answer.grants] == [everyone.key, pair.key]
    assert story.most < MOST_ANSWERS


def test_failing_all_who_wait_for_a_lost_rank(story, everyone):
    *workers, lost = story.join(SIZE)
    for worker in workers:
        worker.acquire(everyone)
    lost.send(m.Goodbye())
    story.wait(1)
    assert all(worker.error(RankLostError) for worker in workers)
    assert story.most < MOST_ANSWERS


def test_failing_all_who_agree_on_a_mesh(story, everyone):
    *workers, odd = story.join(SIZE)
    for worker in workers:
        worker.send(m.MeshRequest(2, "job-42", mesh(dp=-1), "", 1, ((everyone, 0),)))
    odd.send(m.MeshRequest(2, "job-42", mesh(tp=-1), "", 1))
    failures = [failure for worker in (*workers, odd) for failure in worker.heard(m.Failure)]
    assert [type(failure.error) for failure in failures] == [MeshConflictError] * SIZE
    assert story.most < MOST_ANSWERS


@pytest.fixture
def steps_of(story):
    """How many steps a worker's message takes."""

    def count(worker, message):
        story.core.on_message(worker.stream, worker.id, message, story.now)
        taken = 1
        while story.core.is_unfinished("job-42"):
            story.core.carry_on("job-42", story.now)
            taken += 1
        story.take_effects()
        return taken

    return count


@pytest.mark.parametrize("withdraw", [False, True])
def test_saying_who_is_missing_from_a_lobby(story, steps_of, withdraw):
    workers = [story.worker(rank, SIZE) for rank in range(SIZE - 1)]
    for worker in workers:
        worker.join()
    assert steps_of(workers[0], m.Inquire(1, withdraw)) > 10
    (answer,) = workers[0].heard()
    assert f"rank {SIZE - 1}" in (str(answer.error) if withdraw else answer.explanation)


@pytest.mark.parametrize("withdraw", [False, True])
def test_saying_who_is_missing_from_a_group(story, steps_of, everyone, withdraw):
    first = story.join(SIZE)[0]
    first.send(m.Acquire(9, ((everyone, 0),)))
    assert steps_of(first, m.Inquire(9, withdraw)) > 10
    (answer,) = first.heard(m.Failure if withdraw else m.Waiting)
    assert f"{SIZE - 1}" in (str(answer.error) if withdraw else answer.explanation)


def test_a_status_finds_its_waits_worked_out(story, everyone, monkeypatch):
    story.join(SIZE)[0].acquire(everyone)
    story.core.work_out_waits("job-42", story.now)
    assert story.core.is_unfinished("job-42")
    story.settle()
    monkeypatch.setattr(waits, "_missing_members", lambda *_: pytest.fail("it was done again"))
    (wait,) = finish(status_of(story.job(), with_waits=True)).group_waits.first
    assert wait.culprits[0] == 1


def test_a_generation_that_is_replaced_is_taken_apart_and_its_survivors_are_not(story):
    old = story.join(SIZE, store="node-0:1")
    replaced = story.job().generation
    for worker in old:
        worker.send(m.Hello(9, worker.claim, worker.generation, True, join=m.Join(9)))
    story.wait(2)
    generation = story.job().generation
    assert (generation.roster.number, replaced.seats) == (2, [])
    assert all(seat.generation is generation for seat in generation.seats)


def test_beginning_a_recovery(story):
    first, *others = story.join(SIZE, store="node-0:1")
    first.recover()
    assert all(worker.heard(m.Recovering) for worker in others)
    assert story.most < MOST_ANSWERS


def test_a_failure_that_stops_no_builder_takes_no_look_at_the_members(story, everyone):
    worker = story.join(SIZE)[0]
    worker.reconnect((everyone, 1, m.Phase.LIVE))
    report = m.Report((m.GroupState(everyone, 1, m.Phase.FAILED, "no route"),))
    story.core.on_message(worker.stream, worker.id, report, story.now)
    assert story.job().generation.groups[everyone.key].spoiled
    assert not story.core.is_unfinished("job-42")


def test_a_job_is_read_as_it_is_and_changed_only_after_its_event(story, everyone):
    *workers, last = story.join(SIZE)
    for worker in workers:
        worker.acquire(everyone)
    story.core.on_message(last.stream, last.id, m.Acquire(2, ((everyone, 0),)), story.now)
    story.core.on_tick(story.now)
    assert 0 < story.status().requests_waiting < SIZE
    story.core.apply([mesh(dp=-1)], story.now)
    assert story.status().requests_waiting == 0


def test_a_link_leaves_its_job_s_event_to_that_job_s_turns(story, everyone):
    *workers, last = story.join(SIZE, "trainer")
    build(workers[0], *story.join(1, "engine"))
    for worker in workers:
        worker.acquire(everyone)
    story.core.on_message(last.stream, last.id, m.Acquire(2, ((everyone, 0),)), story.now)
    story.core.on_tick(story.now + 1)
    assert [link.size for link in story.core.links_of(["engine"], story.now + 1)] == [2]
    assert story.core.is_unfinished("trainer")


def test_answers_leave_though_one_event_follows_another(story):
    workers = story.join(SIZE)
    job, left = story.job(), []
    for number in range(3):
        job.send(workers[0], m.Waiting(number, ""))
        job.do(cost for cost in [BUDGET])
        story.core.carry_on(job.name, story.now)
        job.do(cost for cost in [BUDGET])
        left += story.core.take_effects()[job.name].sends
        story.core.carry_on(job.name, story.now)
        assert [message.request for _, _, message in left] == list(range(number + 1))


def test_a_status_is_of_one_generation_though_the_job_goes_on_while_it_is_taken(story):
    workers = story.join(SIZE)
    reading = status_of(story.job())
    assert max(islice(reading, SIZE // 2)) < 100
    for worker in workers:
        worker.send(m.Goodbye())
    story.wait(1)
    story.join(2)
    status = finish(reading)
    assert (status.generation, status.world_size, status.workers_connected) == (2, 2, 2)


def test_no_step_in_a_job_s_life_grows_with_the_job(monkeypatch):
    monkeypatch.setattr(steps, "_PIECE", 8)
    small, large = (
        dict(longest_steps(size, Timing(step_budget=16), lines_run)) for size in (256, 1024)
    )
    assert len(large) == 13
    assert {e: (small[e], n) for e, n in large.items() if n > small[e] + 256} == {}


def test_a_long_list_is_sorted_in_pieces():
    numbers = random.Random(0).choices(range(1000), k=SIZE)
    assert len(list(ordered(numbers, neg))) > 1
    assert list(finish(ordered(numbers, neg))) == sorted(numbers, reverse=True)


def test_many_ranks_are_put_in_order_in_pieces():
    ranks = [MAX_WORLD_SIZE - 1, 0, *random.Random(0).sample(range(1, 100_000), SIZE)]
    assert len(list(ascending(ranks))) > 2
    assert finish(ascending(ranks)) == tuple(sorted(ranks))


def test_a_bad_group_late_in_a_long_report_dismisses_its_worker(story):
    (worker,) = story.join(1)
    held = [group(0, lane=str(lane)) for lane in range(500)]
    worker.reconnect(*((each, 1, m.Phase.LIVE) for each in (*held, group(0, 1))))
    (failure,) = worker.heard(m.Failure)
    assert (failure.request, type(failure.error)) == (m.DISMISSED, InvalidMeshError)
