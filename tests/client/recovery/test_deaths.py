"""Who dies, and when."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from tests.client.kit import on_both_backends, tensor
from tests.client.recovery.kit import (
    JOB,
    Job,
    await_deaths,
    check_group,
    finish,
    kept_by,
    killing,
    replacement,
    survivor,
    tell,
)
from tests.support.waiting import wait_until

# The groups' timeout is torch's 30 minutes, and the coordinator's recovery grace is 30 s.
SOON = 20
LARGE = 50_000_000


@pytest.mark.parametrize(
    ("dead", "kept"),
    [
        ([0], {1: {"dp"}, 2: {"tp"}, 3: {"dp", "tp"}}),
        ([3], {0: {"dp", "tp"}, 1: {"tp"}, 2: {"dp"}}),
        ([0, 1], {2: {"tp"}, 3: {"tp"}}),
    ],
)
def test_between_steps_every_group_without_a_dead_member_is_kept(server, ranks, dead, kept):
    assert kept_by(tell(ranks, killing(*dead), dead)) == kept


@on_both_backends
def test_a_rank_that_is_blocked_behind_a_parked_one_is_freed(server, ranks):
    def mishap(job):
        if job.rank == 3:
            job.me.wait_for("blocked")
            job.me.die()
        elif job.rank == 0:
            work = dist.all_reduce(tensor([1.0]), group=job.dp, async_op=True)
            job.me.signal("blocked")
            work.wait()
        job.step()

    outcomes = tell(ranks, mishap, [3])
    assert kept_by(outcomes) == {0: set(), 1: set(), 2: set()}
    assert all(outcome.error and outcome.seconds < SOON for outcome in outcomes.values())


def test_a_death_in_the_middle_of_a_collective_of_three(server, ranks):
    def mishap(job):
        if job.rank == 1:
            dist.all_reduce(torch.ones(1_000_000), group=job.tp, async_op=True)
            job.me.die()
        elif job.rank == 2:
            job.me.wait_for("failed")
        try:
            dist.all_reduce(torch.ones(1_000_000), group=job.tp)
        finally:
            job.me.signal("failed")
        dist.barrier()

    outcomes = tell(ranks, mishap, [1], world_size=6)
    both = {"dp", "tp"}
    assert kept_by(outcomes) == {0: {"dp"}, 2: {"dp"}, 3: both, 4: {"tp"}, 5: both}
    assert all(outcome.error and outcome.seconds < SOON for outcome in outcomes.values())


def until_it_starts_to_arrive(buffer):
    while not buffer[0]:
        pass


@pytest.mark.parametrize("dead", [0, 1], ids=["sender", "receiver"])
def test_a_death_in_the_middle_of_a_send_that_nobody_else_notices(server, ranks, dead):
    def mishap(job):
        if job.rank == 0:
            (job.me.folder / "pid").write_text(str(os.getpid()))
            dist.send(torch.ones(LARGE), 1, job.tp)
            dist.recv(torch.ones(1), 1)  # A busy machine can let it all out before the kill.
        elif job.rank == 1:
            buffer = torch.zeros(LARGE)
            work = dist.irecv(buffer, 0, job.tp)
            until_it_starts_to_arrive(buffer)
            os.kill(os.getpid() if dead else int((job.me.folder / "pid").read_text()), 9)
            work.wait()
        else:
            dist.recv(torch.ones(1), 1 - dead)

    outcomes = tell(ranks, mishap, [dead])
    assert kept_by(outcomes)[1 - dead] == {"dp"}
    assert all(outcome.seconds < SOON for outcome in outcomes.values())


def test_a_death_in_the_middle_of_a_broadcast_leaves_nothing_to_wait_for(server, ranks):
    def mishap(job):
        if job.rank == 0:
            dist.broadcast(torch.ones(LARGE), 0, job.tp)
        elif job.rank == 1:
            buffer = torch.zeros(LARGE)
            dist.broadcast(buffer, 0, job.tp, async_op=True)
            until_it_starts_to_arrive(buffer)
            job.me.die()
        dist.barrier()

    outcomes = tell(ranks, mishap, [1], after=lambda job: job.client.release(job.mesh))
    assert kept_by(outcomes) == {0: {"dp"}, 2: {"dp", "tp"}, 3: {"tp"}}
    assert outcomes[0].error and outcomes[0].seconds < SOON


def test_a_second_death_while_the_survivors_wait(server, ranks):
    first = ranks.start(survivor(killing(3)))
    await_deaths(first, [3])
    wait_until(lambda: [w.state for w in server.get("workers", JOB)].count("parked") == 3)
    first.kill(2)
    second = ranks.start(replacement(), only=[2, 3])
    outcomes = first.results(dead=[2, 3])
    second.results()
    assert [outcome.kept for outcome in outcomes[:2]] == [{"tp"}, {"tp"}]


@pytest.mark.parametrize(
    ("dead", "barrier"), [(3, "offered"), (0, "offered"), (2, "probed"), (0, "standing")]
)
def test_a_second_death_while_the_new_generation_forms(server, ranks, backend, dead, barrier):
    def doom(me):
        from meshkeeper._runtime import tcp_store
        from meshkeeper._runtime.ballot import Ballot

        plain = tcp_store.barrier
        if me.rank == dead and barrier == "standing":
            Ballot.vote = lambda *_: me.die()
        elif me.rank == dead:
            tcp_store.barrier = lambda s, name, n: (
                me.die() if name == barrier else plain(s, name, n)
            )

    def mishap(job):
        doom(job.me)
        killing(3)(job)

    first = ranks.start(survivor(mishap))
    await_deaths(first, [3])
    second = ranks.start(lambda me: doom(me) or replacement()(me), only=[3])
    await_deaths(second if dead == 3 else first, [dead])
    third = ranks.start(replacement(), only=[dead])
    outcomes = first.results(dead=[3, dead])
    second.results(dead=[dead])
    third.results()
    expected = {
        0: [None, set(), set()],
        2: [{"tp"}, {"tp"}, None],
        3: [{"dp", "tp"}, {"tp"}, {"dp"}],
    }
    kept = [outcome and outcome.kept for outcome in outcomes[:3]]
    assert kept == expected[dead] if backend == "gloo" else not any(kept)


def test_two_recoveries_in_a_row(server, ranks, backend):
    def second_death(job):
        job.step()
        job.me.signal(f"ready-{job.rank}")
        for rank in range(4):
            job.me.wait_for(f"ready-{rank}")
        with pytest.raises(RuntimeError):
            killing(1)(job)
        kept = job.recover()
        finish(job)
        return kept

    def original(me):
        job = Job(me)
        job.step()
        me.sync()
        with pytest.raises(RuntimeError):
            killing(0)(job)
        kept = job.recover()
        job.check(salt=7)
        return kept, second_death(job)

    def new_rank_0(me):
        job = Job(me)
        job.check(salt=7)
        return second_death(job)

    first = ranks.start(original)
    await_deaths(first, [0])
    second = ranks.start(new_rank_0, only=[0])
    await_deaths(first, [1])
    third = ranks.start(replacement(), only=[1])
    dp, tp = ({"dp"}, {"tp"}) if backend == "gloo" else (set(), set())
    assert first.results(dead=[0, 1])[2:] == [(tp, dp | tp), (dp | tp, tp)]
    assert second.results() == [dp]
    third.results()


@pytest.mark.slow
def test_a_frozen_rank_is_replaced_and_harms_nobody_when_it_wakes(server, ranks):
    def original(me):
        from meshkeeper import RankLostError

        job = Job(me)
        me.sync()
        if me.rank == 3:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(RuntimeError):
                check_group(job.tp)
            with pytest.raises(RankLostError):
                type(job.client)(timeout=1).recover()
            return me.signal("refused")
        if me.rank != 0:  # Rank 0 stands for whoever reaches its timeout first.
            with pytest.raises(RuntimeError):
                job.step()
        kept = job.recover()
        finish(job, outlast)
        return kept

    def outlast(job):
        job.me.signal("recovered")
        job.me.wait_for("refused")
        job.check(salt=3)

    first = ranks.start(original)
    wait_until(lambda: server.get("jobs") and server.describe(JOB).recovery)
    second = ranks.start(replacement(outlast), only=[3])
    ranks.wait_for("recovered")
    first.send(3, signal.SIGCONT)
    assert first.results() == [{"dp"}, set(), {"dp"}, None]
    second.results()


def test_a_replacement_that_never_comes_is_named_and_a_late_one_is_taken(server, ranks):
    def original(me):
        from meshkeeper import MeshClient, MeshkeeperError, MissingRanksError

        job, impatient = Job(me), MeshClient(timeout=2)
        me.sync()
        with pytest.raises(RuntimeError):
            killing(3)(job)
        with pytest.raises(MissingRanksError) as missing:
            impatient.recover()
        with pytest.raises(MeshkeeperError, match=r"call recover\(\) again"):
            job.set_up()
        me.signal(f"gave-up-{me.rank}")
        kept = job.recover()
        finish(job)
        return str(missing.value), kept

    first = ranks.start(original)
    for rank in range(3):
        ranks.wait_for(f"gave-up-{rank}")
    second = ranks.start(replacement(), only=[3])
    results = first.results(dead=[3])[:3]
    second.results()
    assert [kept for _, kept in results] == [{"dp", "tp"}, {"tp"}, {"dp"}]
    for message, _ in results:
        assert "job-42 waited" in message and "rank 3 did not join" in message
