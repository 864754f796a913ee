import pytest

from meshkeeper_server.core import grants, recovery
from tests.simulation.events import Violation
from tests.simulation.world import simulate


def test_random_schedules_keep_the_promises():
    worlds = [simulate(seed) for seed in range(1000)]
    assert {world.plan.kind for world in worlds} == {"steady", "restart", "recover", "mismatch"}
    assert sum(world.kept for world in worlds) > 0
    assert sum(world.failed_builds for world in worlds) > 0


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(667, id="a retry after a failed build meets a doomed request"),
        pytest.param(57310, id="a new leader hears of a recovery from a running worker"),
    ],
)
def test_schedules_that_once_failed(seed):
    assert all(worker.state == "finished" for worker in simulate(seed).current.values())


def test_a_seed_always_gives_the_same_schedule(capsys):
    traces = []
    for _ in range(2):
        simulate(667, verbose=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert "Grants" in traces[0]


@pytest.mark.parametrize(
    ("module", "name", "replacement"),
    [
        pytest.param(grants, "_already_granted", lambda *_: False, id="already granted"),
        pytest.param(grants, "_learn", lambda *_: None, id="learning of earlier grants"),
        pytest.param(recovery, "_must_close", lambda *_: False, id="freeing blocked ranks"),
    ],
)
def test_removing_a_rule_is_caught(monkeypatch, module, name, replacement):
    monkeypatch.setattr(module, name, replacement)
    with pytest.raises(Violation, match=r"seed \d+ .*(Violation|Error)"):
        for seed in range(3000):
            simulate(seed)
