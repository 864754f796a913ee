"""Who gets a rank in a recovery."""

import os
import signal

import pytest

from meshkeeper import RankLostError
from tests.client.kit import join, members, on_both_backends, waiting
from tests.client.launchers import Agent
from tests.client.recovery.kit import barrier
from tests.support.waiting import wait_until

PROMPT = 20
"""A timeout that ends well before that of a process which is in the way."""


def outlive_a_death(client):
    with pytest.raises(RuntimeError):
        barrier()
    client.recover()


def replace(me):
    join(timeout=PROMPT)
    return members()


def lose(dead):
    def work(me):
        client = join(timeout=PROMPT)
        barrier()
        me.signal("joined")
        me.wait_for("die")
        me.sync()
        if me.rank in dead:
            me.die()
        outlive_a_death(client)
        return members()

    return work


def test_a_replacement_started_by_hand_adopts_the_launch(server, ranks):
    agent = Agent()
    ranks.signal("die")
    first = ranks.start(lose([1]), 2, env=agent.env)
    first.processes[1].join(60)
    second = ranks.start(replace, 2, only=[1])
    assert first.results(dead=[1])[:1] == second.results() == [[0, 1]]


@on_both_backends
def test_a_node_is_replaced_by_a_new_torchrun(server, ranks):
    agents = [Agent(1), Agent(1), Agent(1)]
    ranks.signal("die")
    first = ranks.start(lose([0]), 2, env=lambda rank: agents[rank].node_env(rank)(rank))
    first.processes[0].join(60)
    second = ranks.start(replace, 2, only=[0], env=agents[2].node_env(0))
    assert first.results(dead=[0])[1:] == second.results() == [[0, 1]]


@on_both_backends
def test_a_stray_claim_on_a_survivor_s_rank_does_not_delay_the_recovery(server, ranks):
    first = ranks.start(lose([1]), 2)
    ranks.wait_for("joined")
    stray = ranks.start(lambda me: join(timeout=600), 2, only=[0])
    wait_until(lambda: waiting(server) == [0])
    ranks.signal("die")
    first.processes[1].join(60)
    second = ranks.start(replace, 2, only=[1])
    assert first.results(dead=[1])[:1] == second.results() == [[0, 1]]
    assert stray.processes[0].is_alive()


@pytest.mark.slow
def test_a_replaced_rank_that_wakes_is_told_so_and_delays_no_later_recovery(server, ranks):
    def original(me):
        client = join(timeout=600 if me.rank == 2 else PROMPT)
        me.sync()
        if me.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(RankLostError, match="has taken the place") as caught:
                client.recover()
            me.signal("told")
            me.wait_for("over")
            return caught.value.ranks
        client.recover()
        me.signal("recovered")
        me.wait_for("told")
        if me.rank == 1:
            me.die()
        outlive_a_death(client)
        found = members()
        me.signal("over")
        return found

    def early_replacement(me):
        client = join(timeout=PROMPT)
        me.wait_for("told")
        outlive_a_death(client)
        return members()

    first = ranks.start(original, 3)
    wait_until(lambda: server.get("jobs") and server.describe("job").recovery)
    second = ranks.start(early_replacement, 3, only=[2])
    ranks.wait_for("recovered")
    first.send(2, signal.SIGCONT)
    first.processes[1].join(60)
    third = ranks.start(replace, 3, only=[1])
    assert first.results(dead=[1]) == [[0, 1, 2], None, (2,)]
    assert second.results() == third.results() == [[0, 1, 2]]
