import re
from dataclasses import replace

import pytest

from meshkeeper_server.core import state
from meshkeeper_server.core.groups import deadlock, grants, waits
from meshkeeper_server.core.membership import joining, recovery, roster
from meshkeeper_server.leader.gate import CommitGate
from tests.simulation.events import Violation
from tests.simulation.world import simulate


def test_random_schedules_keep_the_promises():
    worlds = [simulate(seed) for seed in range(1000)]
    assert {world.plan.kind for world in worlds} == {"steady", "restart", "recover", "mismatch"}
    assert sum(world.kept for world in worlds) > 0
    assert sum(world.failed_builds for world in worlds) > 0
    assert {world.plan.naming for world in worlds} == {"run id", "launch id", "nodes", "nothing"}
    workers = [worker for world in worlds for worker in world.launcher.workers.values()]
    assert any(worker.state == "finished" for world in worlds for worker in world.launcher.rivals)
    assert any(worker.state == "failed" and not worker.session.joined for worker in workers)


def test_a_seed_always_gives_the_same_schedule(capsys):
    traces = []
    for _ in range(2):
        simulate(667, verbose=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert "Grants" in traces[0]


def _always(answer):
    return lambda *_, **__: answer


def _ignoring(field, launch=state.Worker.launch.fget):
    return property(lambda worker: launch(worker)._replace(**{field: ""}))


def _guessing(*arguments, choose=roster.choose):
    return replace(choose(*arguments), contested=())


def _doubting_survivors(launch, lobbies, current, choose=roster.choose):
    crowded = [tuple(c[:2]) for c in lobbies[launch].claims.values() if len(c) > 1]
    choice = choose(launch, lobbies, current)
    return replace(choice, contested=[*choice.contested, *crowded])


def _answering_at_once(gate, job, writes, sends, submit=CommitGate.submit):
    submit(gate, job, writes, [])
    submit(gate, "a job that has no writes", [], sends)


# For each rule: what is replaced and by what, and the violation that must follow.
RULES = {
    "already granted": (grants, "_already_granted", _always(False), "was built in vain"),
    "learning of earlier grants": (grants, "_learn", _always(None), "was built twice"),
    "freeing blocked ranks": (recovery, "_must_close", _always(False), "stays blocked"),
    "one launch id": (state.Worker, "launch", _ignoring("launch_id"), "launches were mixed"),
    "one run id": (state.Worker, "launch", _ignoring("run_id"), "launches were mixed"),
    "one release": (state.Worker, "launch", _ignoring("release"), "launches were mixed"),
    "one torchrun for a node": (roster, "_split_nodes", _always([]), "a node's launches"),
    "no guess between newcomers": (roster, "choose", _guessing, "one of two newcomers"),
    "a survivor comes first": (roster, "choose", _doubting_survivors, "wrong ranks"),
    "the living keep their ranks": (roster, "holds_its_rank", lambda _: False, "displaced"),
    "adopting replacements": (roster, "_adoptable", lambda *_: {}, "never finished|wrong ranks"),
    "telling the replaced": (joining, "dismiss", lambda *_: None, "a replaced worker waits"),
    "a grace from the request": (deadlock, "_grace_is_over", _always(True), "a false error"),
    "a doubt spoils nothing": (grants, "doubt", grants.spoil, "a live group was lost"),
    "naming the culprits": (waits, "ranks_of", lambda _: (0,), "wrong ranks"),
    "writes before answers": (CommitGate, "submit", _answering_at_once, "before it was stored"),
}

# Few schedules need these rules, so the search starts at one that did.
FIRST_SEEDS = {
    "freeing blocked ranks": 1301,
    "one torchrun for a node": 265,
    "a survivor comes first": 367,
    "telling the replaced": 312,
    "a doubt spoils nothing": 726,
}


@pytest.mark.parametrize("rule", RULES)
def test_removing_a_rule_is_caught(monkeypatch, rule):
    owner, name, replacement, symptom = RULES[rule]
    monkeypatch.setattr(owner, name, replacement)
    first = FIRST_SEEDS.get(rule, 0)
    for seed in range(first, first + 3000):
        try:
            simulate(seed)
        except Violation as violation:
            # Any other exception is a mistake in the planted bug, and shows nothing of the rule.
            assert isinstance(violation.__cause__, Violation), violation
            if re.search(symptom, str(violation.__cause__)):
                return
    pytest.fail(f"no schedule showed: {symptom}")
