"""Only a launch's own workers get its seats, and only workers with its state carry it on."""

import signal
import sys

import pytest

from meshkeeper import RankLostError
from meshkeeper._runtime.default_group import OwnWorld
from tests.client.elastic.kit import (
    dying,
    impatient_server,
    start_spares,
    trainer,
)
from tests.client.kit import refusal
from tests.support.waiting import wait_until

server = impatient_server


def refused(function):
    return lambda me: refusal(RankLostError, function, me)


def pausing(job, point, step):
    """The first attempt stays at step 3 until the signal "go"."""
    if job.attempt.number == 0 and (point, step) == ("step", 3) and job.starts[0][2] is None:
        job.me.signal(f"paused-{job.me.launch}-{job.rank}")
        job.me.wait_for("go")


def test_a_spare_ends_with_its_launch_and_joins_no_later_one(server, ranks):
    killed = ranks.start(trainer(pausing, tp=1), 2)
    ranks.wait_for("paused-0-0")
    stale = start_spares(ranks, refused(trainer(tp=1)))
    killed.kill(0)
    killed.kill(1)

    function, named = trainer(pausing, tp=1), {"MESHKEEPER_RUN_ID": "second"}
    second = ranks.start(function, 2, env=named)
    ranks.wait_for("paused-2-1")
    own = start_spares(ranks, function, env=named)
    second.kill(1)
    ranks.signal("go")
    assert second.results([1])[0].history == [2] * 6
    assert own.results()[0].starts == [(1, 2, 2)]
    assert "join no later launch" in stale.results()[0]


def test_a_launch_that_waits_its_turn_is_not_broken_up(server, ranks):
    first = ranks.start(trainer(dying([1]), {"shrink_after": 1}, tp=1), 2)
    for rank in range(2):
        ranks.wait_for(f"known-{first.pid(rank)}")
    second = ranks.start(trainer(tp=1), 2)
    pids = {second.pid(0), second.pid(1)}
    wait_until(lambda: pids <= {w.pid for w in server.get("workers")})
    (told,) = start_spares(ranks, refused(trainer(tp=1))).results()
    assert "can't tell which of them it is for" in told
    ranks.signal("go")
    assert first.results([1])[0].starts == [(0, 2, None), (0, 1, 2)]
    assert [result.starts for result in second.results()] == [[(0, 2, None)], [(1, 2, None)]]


@pytest.mark.slow
def test_spares_alone_make_no_job(server, ranks):
    """The last rank with the state dies as the generation with the first spare forms."""

    def at(job, point, step):
        dying([1])(job, point, step)
        if (point, step) == ("step", 3):
            OwnWorld.form = lambda *_: job.me.die()

    def fail(job, point, step):
        raise AssertionError("a spare began to train")

    first = ranks.start(trainer(at, tp=1), 2)
    spares = start_spares(ranks, refused(trainer(fail, tp=1)), 2)
    ranks.signal("go")
    first.results([0, 1])
    assert all("spares alone make no job" in text for text in spares.results())


def test_ranks_that_exit_cleanly_in_mid_run_have_not_finished(server, ranks):
    def stoppable(me):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        return refusal(SystemExit, trainer(pausing, tp=1), me)

    first = ranks.start(stoppable, 2)
    spare = start_spares(ranks, refused(trainer(tp=1)))
    for rank in range(2):
        ranks.wait_for(f"paused-0-{rank}")
    for rank in range(2):
        first.send(rank, signal.SIGTERM)
    assert first.results() == ["0", "0"]
    assert "has failed or was stopped" in spare.results()[0]
