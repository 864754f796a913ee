import re

import pytest

from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1 import stored_pb2 as stored
from meshkeeper_server.core.nodes import admission, attendance, causes, orders, policy, seating
from tests.simulation.events import Violation
from tests.simulation.nodes.world import simulate

SEEDS = range(40)


def test_a_launch_outlives_its_faults():
    seen = set().union(*(simulate(seed).referee.seen for seed in SEEDS))
    reasons = ("exit", "exception", "hang", "node_lost", "node_left", "growth")
    assert seen >= {("restarted", reason) for reason in reasons}
    assert {kind for kind, _ in seen} >= {"seated", "waiting", "advised", "ended", "finished"}


def _on_its_own_word(is_suspect):
    def planted(node, now):
        node.is_lost |= is_suspect(node, now) and node.absent_for(now) > 3
        return is_suspect(node, now)

    return planted


def _for_any_hang(_):
    return lambda now, trouble: policy.Step(policy.Action.STOP, cause=trouble.cause)


def _whatever_their_terms(admit_spares):
    def planted(job):
        admit_spares(job)
        if (launch := job.record.launch) and launch.stage == stored.LAUNCH_STAGE_RUNNING:
            job.nodes.admitted.update(job.nodes.by_id)

    return planted


def _closing_the_gaps(next_seats):
    return lambda before, spares, size: next_seats([n for n in before if n], spares, size)


def _with_the_whole_exception(of_failure):
    def planted(node, host, failure, rank):
        cause = of_failure(node, host, failure, rank)
        cause.text += failure.exception
        return cause

    return planted


# For each: what is replaced, a function that makes the bug from that, and the violation.
BUGS = {
    "no peer is asked": (attendance, "_is_suspect", _on_its_own_word, "peers can reach"),
    "any hang restarts": (policy, "_for_trouble", _for_any_hang, "taken for a hang"),
    "any node is a spare": (admission, "admit_spares", _whatever_their_terms, "mixes launches"),
    "seats close up": (seating, "next_seats", _closing_the_gaps, "changed its rank"),
    "no spare is admitted": (admission, "admit_spares", lambda _: bool, "never ends"),
    "nobody is woken": (attendance, "_for_its_peers", lambda _: callable, "slow to start"),
    "lost nodes count": (causes, "FAILURES", lambda old: old + causes.OF_NODES, "could finish"),
    "long exceptions": (causes, "of_failure", _with_the_whole_exception, "not one sentence"),
    "an end is a failure": (
        orders,
        "_ENDINGS",
        lambda old: {**old, stored.LAUNCH_STAGE_FINISHED: pb.DUTY_FAILED},
        "exited with 1",
    ),
}
# Few schedules show these, so the search starts at one that did.
FIRST_SEEDS = {
    "lost nodes count": 87,
    "any node is a spare": 102,
    "any hang restarts": 19,
    "nobody is woken": 21,
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    owner, name, plant, symptom = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    first = FIRST_SEEDS.get(bug, 0)
    for seed in range(first, first + 40):
        try:
            simulate(seed)
        except Violation as violation:
            assert isinstance(violation.__cause__, Violation), violation
            if re.search(symptom, str(violation)):
                print(f"caught by seed {seed}")
                return
    pytest.fail(f"no schedule showed: {symptom}")
