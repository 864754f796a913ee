"""`diagnose` across links, with workers that answer as they are told to."""

from itertools import islice

import pytest

from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.links import LinkPhase
from meshkeeper_server.core.facts.diagnosis import Cause, Verdict
from meshkeeper_server.core.watching.steps import TICK_BUDGET
from meshkeeper_server.core.wording import verdicts
from tests.server.core.links.test_board import ask, link, news, say

WEIGHTS, SCORES = (link(name, trainer=[0], engine=[0]) for name in ("weights", "scores"))


@pytest.fixture
def pair(story):
    workers = [story.join(1, job)[0] for job in ("trainer", "engine")]
    for worker in workers:
        worker.hello(watched=True)
        worker.positions = ()
    for definition in (WEIGHTS, SCORES):
        for worker in workers:
            ask(worker, definition)
        for worker in workers:
            say(worker, phase=LinkPhase.LIVE, grant=news(worker, "grant")[0])
    return workers


def block(worker, definition, kind="broadcast", seconds=10):
    members = Ranks.of([0, 1] if worker.claim.job == "trainer" else [1, 0])
    pending = (m.Operation(kind, 1, site=f"{worker.claim.job}.py:9"),)
    worker.positions = (m.Position(definition.key, "", members, 1, pending, pending, seconds),)
    worker.send(m.Progress(worker.generation, 0, worker.positions))


def follow(story, answering, scope=None):
    steps = story.core.follow_links(story.job("trainer"), lambda: story.now, scope)
    return finish_following(story, steps, answering)


def finish_following(story, steps, answering):
    try:
        while True:
            if next(steps) >= TICK_BUDGET:
                story.wait(0.1)
                for worker in answering:
                    for probe in (heard for heard in worker.heard() if isinstance(heard, m.Probe)):
                        stack = ("serve.py:3 in load",) * probe.stack
                        fields = probe.id, worker.positions, None, stack, 10
                        worker.send(m.Progress(worker.generation, *fields))
    except StopIteration as end:
        return end.value


def test_a_short_wait_or_none_blames_nobody(story, pair):
    assert follow(story, pair) is None
    block(pair[0], WEIGHTS, seconds=1)
    assert follow(story, pair) is None


def test_a_member_that_idles_is_silent_or_is_lost(story, pair):
    trainer, engine = pair
    block(trainer, WEIGHTS)
    (idle,) = follow(story, pair).culprits
    assert (idle.worker.job, idle.worker.rank, idle.cause) == ("engine", 0, Cause.IDLE)
    assert idle.location.stack == ("serve.py:3 in load",)
    story.wait(1)
    assert follow(story, [trainer]).culprits[0].cause is Cause.SILENT
    engine.disconnect()
    story.wait(4)
    assert follow(story, [trainer]).verdict is Verdict.LOST
    assert story.job("trainer").diagnosis is None


@pytest.mark.parametrize("theirs", [(SCORES, "broadcast"), (WEIGHTS, "all_reduce")])
def test_a_cycle_over_two_links_or_another_operation_is_a_mismatch(story, pair, theirs):
    block(pair[0], WEIGHTS)
    block(pair[1], *theirs)
    whole = follow(story, pair)
    assert (whole.verdict, tuple(map(whole.numbering.member, whole.culprit_ranks))) == (
        Verdict.MISMATCH,
        (("trainer", 0), ("engine", 0)),
    )
    assert "engine.py:9" in verdicts.reason(whole.culprits[1], whole.numbering)
    limited = follow(story, pair, scope={"trainer"})
    assert "engine.py" not in repr(limited) and limited.culprits[-1].worker is None


@pytest.mark.parametrize("after", [1, 4, 8, 12])
def test_a_job_that_ends_meanwhile_fails_no_diagnosis(story, pair, after):
    trainer, engine = pair
    block(trainer, WEIGHTS)
    steps = story.core.follow_links(story.job("trainer"), lambda: story.now, None)
    assert len(list(islice(steps, after))) == after
    engine.disconnect()
    story.wait(5)
    assert story.job("engine").generation is None
    assert finish_following(story, steps, [trainer]) == follow(story, [trainer])
