import re

import pytest

from meshkeeper_server.core import state
from meshkeeper_server.core.watching import hang_watch, known_waits, lobby_watch
from tests.simulation.events import Violation
from tests.simulation.hangs.world import simulate

SEEDS = range(100)


@pytest.mark.slow
def test_a_job_that_cannot_move_is_not_healthy_and_its_culprit_is_named():
    judged = set().union(*(simulate(seed).seen for seed in SEEDS))
    waits = ("all_reduce", "request", "recovery", "join", "exit")
    assert judged >= {("stalled", wait) for wait in waits}
    assert judged >= {("lost", "all_reduce"), ("lost", "recovery"), ("ended", "with a culprit")}


def _always(answer):
    return lambda *_: answer


# For each rule: what is replaced, what it then answers, and the violation that must follow.
RULES = {
    "recoveries": (known_waits, "_rejoins", (), "can't move is (healthy|quiet)"),
    "requests": (known_waits, "_request", (), "can't move is healthy"),
    "exits": (known_waits, "last_exit", None, "can't move is (healthy|quiet)"),
    "joins": (lobby_watch, "_join", None, "can't move is unknown"),
    "a retry is the same wait": (state.Failed, "may_be_retried", False, "can't move is healthy"),
    "victims are no culprits": (hang_watch.HangWatch, "_blames_only_victims", False, "others are"),
}
# Few schedules need this rule, so the search starts at one that did.
FIRST_SEEDS = {"victims are no culprits": 97}


@pytest.mark.parametrize("rule", RULES)
def test_removing_a_rule_is_caught(monkeypatch, rule):
    owner, name, answer, symptom = RULES[rule]
    monkeypatch.setattr(owner, name, _always(answer))
    first = FIRST_SEEDS.get(rule, 0)
    for seed in range(first, first + 300):
        try:
            simulate(seed)
        except Violation as violation:
            assert isinstance(violation.__cause__, Violation), violation
            if re.search(symptom, str(violation)):
                return
    pytest.fail(f"no schedule showed: {symptom}")
