"""Spares, changes of size and evictions, as the workers hear of them."""

from dataclasses import replace

import pytest

from meshkeeper_proto.errors import (
    DuplicateRankError,
    InvalidMeshError,
    MeshkeeperError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.protocol import messages as m
from meshkeeper_server.core.status import timeline
from tests.server.core.story import Actor, mesh

GRID = mesh(dp=-1, tp=2)


class Elastic(Actor):
    def __init__(self, story, rank, size, terms, **launch):
        claim = m.Claim("job-42", rank or 0, size, f"node-{rank}", 100, launch_rank=rank, **launch)
        super().__init__(story, claim.as_spare() if rank is None else claim)
        self.terms = terms

    def hello(self, *states, **fields):
        super().hello(*states, terms=self.terms, **fields)

    def offer(self):
        self.claim, self.generation = self.claim.as_spare(), ""
        self.join(store=f"store-{self.id}")

    def recover(self):
        self.heard()
        self.join(store=f"store-{self.id}", parked=True, recovering=True)

    def told(self, kind):
        return [message for message in self.heard() if isinstance(message, kind)]

    def seat(self):
        (joined,) = self.told(m.Joined)
        self.generation, self.number = joined.generation, joined.number
        self.claim = self.claim.seated(joined.rank, joined.world_size)
        self.store = joined.store_address
        self.hello()
        return joined.rank, joined.world_size

    def outlook(self):
        return self.told(m.Standby)[-1].outlook


def launch(story, size=4, layout=GRID, **terms):
    workers = [Elastic(story, rank, size, m.Terms(has_state=True, **terms)) for rank in range(size)]
    for worker in workers:
        worker.join(store="store")
    story.wait(0.1)
    for worker in workers:
        worker.seat()
        worker.ask(definition=layout)
        worker.heard()
    return workers


def spare(story, **launch):
    worker = Elastic(story, None, 1, m.Terms(), **launch)
    worker.offer()
    return worker


def lose(story, workers, *ranks):
    for rank in ranks:
        workers[rank].disconnect()
    survivors = [worker for rank, worker in enumerate(workers) if rank not in ranks]
    for worker in survivors:
        worker.recover()
    story.wait(0.1)
    return survivors


def kinds(story):
    return [entry.kind for entry in timeline.entries(story.job().record)]


def test_a_spare_takes_rank_0_and_hosts_the_store(story):
    workers, extra = launch(story), spare(story)
    assert extra.outlook() is m.Outlook.RUNNING
    survivors = lose(story, workers, 0)
    assert [w.seat() for w in (extra, *survivors)] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert {worker.store for worker in survivors} == {f"store-{extra.id}"}


def test_ranks_that_shared_a_host_go_to_spares_that_share_one(story):
    def on(host, rank, size, terms):
        worker = Elastic(story, rank, size, terms)
        worker.claim = replace(worker.claim, host=host, pid=worker.id)
        return worker

    workers = [on(host, rank, 6, m.Terms(has_state=True)) for rank, host in enumerate("ppqqrr")]
    for worker in workers:
        worker.join(store="store")
    story.wait(0.1)
    for worker in workers:
        worker.seat()
    spares = [on(host, None, 1, m.Terms()) for host in "abbr"]
    for worker in spares:
        worker.offer()
    lose(story, workers, 2, 3, 5)
    assert spares[0].told(m.Joined) == []
    assert [worker.seat()[0] for worker in spares[1:]] == [2, 3, 5]


def test_a_replacement_comes_before_a_spare(story):
    workers, extra = launch(story), spare(story)
    workers[2].disconnect()
    replacement = Elastic(story, 2, 4, None)
    replacement.join()
    lose(story, workers, 2)
    assert replacement.seat() == (2, 4)
    assert extra.told(m.Joined) == []


def test_a_spare_of_another_run_is_left_alone(story):
    workers, extra = launch(story), spare(story, run_id="theirs")
    lose(story, workers, 3)
    assert [(type(message), message.outlook) for message in extra.heard()] == [
        (m.Standby, m.Outlook.NOT_RUNNING)
    ]


def test_shrinking_moves_one_worker_and_growing_moves_none(story):
    workers = launch(story, 6, shrink_after=2)
    survivors = lose(story, workers, 1)
    story.wait(1.5)
    assert workers[0].told(m.Joined) == []
    story.wait(0.6)
    assert [workers[rank].seat() for rank in (0, 5, 2, 3)] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert workers[4].outlook() is m.Outlook.RUNNING
    workers[4].offer()
    story.wait(0.1)
    assert workers[0].told(m.Growth) == []

    restarted = Elastic(story, 1, 6, None)
    restarted.join()
    story.wait(3.1)
    assert restarted.outlook() is m.Outlook.RUNNING
    restarted.offer()
    story.wait(0.1)
    running = [worker for worker in survivors if worker is not workers[4]]
    assert all(worker.told(m.Growth)[-1].offered for worker in running)
    for worker in running:
        worker.recover()
    story.wait(0.1)
    assert [worker.seat() for worker in running] == [(0, 6), (2, 6), (3, 6), (1, 6)]
    assert {restarted.seat(), workers[4].seat()} == {(4, 6), (5, 6)}
    story.wait(1.1)
    assert kinds(story) == ["started", "lost", "recovering", "resized", "resized"]


def test_a_job_whose_growth_fails_goes_on_at_its_old_size_at_once(story):
    old = lose(story, launch(story, shrink_after=0), 2, 3)
    new = [spare(story), spare(story)]
    for worker in old:
        worker.seat()
        worker.terms = replace(worker.terms, shrink_after=60, built_size=2)
    for worker in old:
        worker.recover()
    story.wait(0.1)
    assert sorted(worker.seat() for worker in old + new) == [(rank, 4) for rank in range(4)]
    for worker in old + new:
        worker.recover()
    story.wait(0.1)
    assert [worker.seat() for worker in old] == [(0, 2), (1, 2)]
    for worker in new:
        worker.offer()
    story.wait(29)
    assert old[0].told(m.Growth) == []
    story.wait(2)
    assert old[0].told(m.Growth)[-1].offered


def test_a_stray_claimant_does_not_become_a_spare(story):
    launch(story)
    stray = Elastic(story, 1, 4, None)
    stray.join()
    story.wait(1)
    stray.time_out()
    stray.error(DuplicateRankError, (1,))


def test_a_job_does_not_shrink_below_its_minimum(story):
    survivors = lose(story, launch(story, shrink_after=0, min_world_size=3), 3)
    story.wait(5)
    survivors[0].time_out()
    assert "not below min_world_size=3" in survivors[0].error(MissingRanksError, (3,))


def test_every_survivor_hears_that_too_few_are_left(story):
    survivors = lose(story, launch(story, shrink_after=0, min_world_size=4), 3)
    story.wait(5)
    for worker in survivors:
        worker.time_out()
        text = worker.error(MissingRanksError, (3,))
        assert "can't shrink: a world of 3 is below min_world_size=4" in text
        assert "Start replacements or spares" in text


def test_a_replaced_rank_that_wakes_is_freed_from_its_groups(story):
    workers, _ = launch(story), spare(story)
    lose(story, workers, 3)
    workers[3].reconnect()
    recovering, failure = workers[3].heard()
    assert recovering == m.Recovering(workers[3].generation, ())
    assert "should exit" in str(failure.error)


def test_a_mesh_without_slices_fails_every_survivor(story):
    for worker in lose(story, launch(story, layout=mesh(dp=2, tp=2), shrink_after=0), 3):
        assert "(dp=2, tp=2) has no such dim" in worker.error(InvalidMeshError, (3,))


def test_a_mesh_that_code_works_out_from_the_size_can_be_defined_anew(story):
    workers = launch(story, shrink_after=0)
    workers[0].ask("job-42/flat", mesh("job-42/flat", all=4))
    survivors = lose(story, workers, 2, 3)
    survivors[0].seat()
    survivors[0].ask("job-42/flat", mesh("job-42/flat", all=2))
    assert survivors[0].version() == 2


def test_a_new_leader_tells_those_who_missed_their_new_places(story):
    workers = launch(story, shrink_after=0)
    lose(story, workers, 0)
    story.restart()
    for worker in workers[1:]:
        worker.stream = type(worker.stream)()
        worker.recover()
    assert [workers[2].seat(), workers[1].seat()] == [(0, 2), (1, 2)]
    assert workers[3].outlook() is m.Outlook.RUNNING


def test_one_ranks_finish_ends_the_wait_of_spares_and_of_parked_ranks(story):
    workers, extra = launch(story), spare(story)
    workers[1].recover()
    workers[0].terms = replace(workers[0].terms, finished=True)
    workers[0].hello()
    workers[2].recover()
    assert [worker.outlook() for worker in (extra, *workers[1:3])] == [m.Outlook.FINISHED] * 3


def test_spares_hear_of_a_job_that_crashed(story):
    workers, extra = launch(story), spare(story)
    for worker in workers:
        worker.send(m.Crash("ValueError: bad shard"))
    for worker in workers:
        worker.leave()
    story.wait(0.1)
    assert extra.outlook() is m.Outlook.FAILED


@pytest.mark.parametrize("new_leader", [False, True])
def test_an_evicted_rank_never_comes_back(story, new_leader):
    workers = launch(story)
    story.core.evict("job-42", 2, 1, story.now)
    story.settle()
    assert "was evicted" in str(workers[2].told(m.Failure)[0].error)
    if new_leader:
        story.restart()
        for worker in workers:
            worker.reconnect()
    assert all(workers[rank].told(m.Recovering) for rank in (0, 1, 3))
    workers[2].recover()
    assert "was evicted" in workers[2].error(RankLostError, (2,))
    extra = spare(story)
    for rank in (0, 1, 3):
        workers[rank].recover()
    story.wait(0.1)
    assert extra.seat() == (2, 4)
    assert kinds(story).count("evicted") == 1
    with pytest.raises(MeshkeeperError, match="another process may have rank 2"):
        story.core.evict("job-42", 2, 1, story.now)
    with pytest.raises(InvalidMeshError, match="has ranks 0-3, and no rank 4"):
        story.core.evict("job-42", 4, 2, story.now)


def test_a_second_launch_gets_no_lost_rank_and_hears_why(story):
    workers = launch(story, 2, mesh(dp=-1))
    second = [Elastic(story, rank, 2, None) for rank in range(2)]
    for worker in second:
        worker.join()
    story.wait(0.1)
    lose(story, workers, 1)
    second[0].time_out()
    story.wait(5)
    assert workers[0].told(m.Joined) == []
    second[1].time_out()
    assert "counts as part of a second launch" in second[1].error(DuplicateRankError, (1,))
