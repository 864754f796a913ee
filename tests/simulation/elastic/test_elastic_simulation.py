import re
from dataclasses import replace
from itertools import pairwise

import pytest

from meshkeeper_server.core.membership import seating, spares, suspects
from tests.simulation.elastic.world import simulate
from tests.simulation.events import Violation


def test_random_schedules_keep_the_promises():
    referees = [simulate(seed).referee for seed in range(200)]
    changes = [new - old for referee in referees for old, new in pairwise(referee.sizes)]
    assert min(changes) < 0 < max(changes)
    assert 0 in changes
    assert sum(referee.spares_seated for referee in referees) > 0
    assert any(len(referee.sizes) == 1 for referee in referees)


def _impatient(candidates, choose=seating.choose):
    return choose(replace(candidates, waited=1e9))


# For each rule: what is replaced and by what, and the violation that must follow.
RULES = {
    "waiting before shrinking": (seating, "choose", _impatient, "shrank too soon"),
    "keeping a place in the slice": (seating.Slices, "place", lambda *_: 0, "last copy"),
    "a spare's run id": (spares, "_may_join", lambda *_: True, "a foreign spare"),
    "taking in latecomers": (spares, "take_in_latecomers", lambda *_: (), "got Dup|got Miss"),
    "telling spares of the end": (spares, "_outlook", lambda *_: 2, "waits on"),
    "asking peers": (suspects, "wanted", lambda *_: False, "never finished|got "),
}


@pytest.mark.parametrize("rule", RULES)
def test_removing_a_rule_is_caught(monkeypatch, rule):
    owner, name, replacement, symptom = RULES[rule]
    monkeypatch.setattr(owner, name, replacement)
    for seed in range(300):
        try:
            simulate(seed)
        except Violation as violation:
            if re.search(symptom, str(violation)):
                return
    pytest.fail(f"no schedule showed: {symptom}")
