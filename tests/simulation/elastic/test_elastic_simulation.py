import re
from dataclasses import replace
from itertools import pairwise

import pytest

from meshkeeper_proto.protocol.messages import Outlook
from meshkeeper_server.core.membership import launches, seating, spares
from meshkeeper_server.core.state import Backoff
from tests.simulation.elastic import scenarios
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


def _any_spare(spare, job):
    latest = job.record.roster
    return latest and launches.may_adopt(spare, latest.run_id, spare.claim.release)


def _finish_if_all_left(job, generation, may_return, on_end=spares.on_end):
    generation.finished |= not may_return
    on_end(job, generation, may_return)


def _tell_all_but_the_end(job, spare, outlook, tell=spares._tell):
    if outlook is not Outlook.FINISHED:
        tell(job, spare, outlook)


def _nothing(*arguments):
    return ()


# For each rule: the scenario that needs it, what is replaced and by what, and the violation that
# must follow.
RULES = {
    "waiting before shrinking": ("plain", "seating.choose", _impatient, "shrank too soon"),
    "keeping a place in the slice": ("plain", "seating.Slices.place", lambda *_: 0, "last copy"),
    "a spare's run id": ("plain", "launches.may_adopt", lambda *_: True, "a stranger"),
    "taking in latecomers": ("plain", "spares.take_in_latecomers", _nothing, "got Dup|got Miss"),
    "telling spares of the end": (
        "plain",
        "spares._tell",
        _tell_all_but_the_end,
        "waits on",
    ),
    "asking peers": (
        "plain",
        "suspects.wanted",
        _nothing,
        "never finished|has failed or was stopped",
    ),
    "a spare's launch": ("stale_spare", "launches.belongs_to", _any_spare, "a stranger"),
    "keeping a launch whole": (
        "waiting_launch",
        "launches.note_second_launch",
        _nothing,
        "a stranger",
    ),
    "a waiting launch's spare": (
        "waiting_launch",
        "launches.another_waits",
        _nothing,
        "a stranger",
    ),
    "no job of spares alone": ("holders_lost", "resizing._has_no_state", _nothing, "started over"),
    "no finish without the vote": (
        "stopped",
        "spares.on_end",
        _finish_if_all_left,
        "though training didn't",
    ),
    "backing off from a spare": (
        "unreachable_spare",
        "backoff.blame",
        _nothing,
        "got (Missing|RankLost)",
    ),
    "backing off from growth": (
        "raising_spare",
        "backoff._add_failure",
        lambda *_: Backoff(),
        "a bad spare was seated",
    ),
    "replacing a hung rank": ("hung_rank", "resizing._is_overdue", _nothing, "got MissingRanks"),
    "giving way": ("failing_rank", "backoff.should_give_way", _nothing, "gave up after 11"),
    "resuming without a store": (
        "wiped_store",
        "presence._is_ahead_of_the_store",
        _nothing,
        "no record of",
    ),
    "starting without a rank": (
        "absent_rank",
        "late_start.is_possible",
        _nothing,
        "got MissingRanks",
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_removing_a_rule_is_caught(monkeypatch, rule):
    scenario, name, replacement, symptom = RULES[rule]
    monkeypatch.setattr(f"meshkeeper_server.core.membership.{name}", replacement)
    seen = set()
    for seed in range(100):
        try:
            simulate(seed, scenario=getattr(scenarios, scenario))
        except Violation as violation:
            if re.search(symptom, str(violation)):
                return
            seen.add(str(violation)[:200])
    pytest.fail(f"no schedule showed {symptom!r}, only {sorted(seen)[:5]}")
