"""Random programs under sharing, against stock torch. `SHARING_SEEDS=0:200` runs more of them."""

import os
import re

import pytest
import torch.distributed as dist

import meshkeeper
from tests.client.run import random_programs

FIRST, END = map(int, os.environ.get("SHARING_SEEDS", "0:3").split(":"))


def outcomes(ranks, source, switch_on):
    def program(me):
        switch_on()
        dist.init_process_group("gloo")
        notes, error = [], ""
        try:
            random_programs.execute(source, notes)
            dist.destroy_process_group()
        except Exception as raised:
            error = repr(raised)
        return notes, error

    # Each group's own timeout is far longer, so a rank that hangs fails the test.
    return zip(*ranks.start(program, random_programs.WORLD_SIZE).results(timeout=30), strict=True)


@pytest.mark.parametrize("seed", range(FIRST, END))
def test_sharing_is_right_with_the_audits_rules_and_never_silently_wrong(server, ranks, seed):
    source, rules = random_programs.generate(seed), ranks.folder / "rules.yaml"
    print(source)
    stock, errors = outcomes(ranks, source, lambda: None)
    assert not any(errors)
    for switch_on in (
        lambda: meshkeeper.audit(write_rules=rules),
        lambda: meshkeeper.share("with-rules", rules=rules),
    ):
        notes, errors = outcomes(ranks, source, switch_on)
        assert not any(errors), rules.read_text()
        assert notes == stock, rules.read_text()

    notes, errors = outcomes(ranks, source, lambda: meshkeeper.share("without"))
    print(errors)
    for ours, theirs, error in zip(notes, stock, errors, strict=True):
        assert ours == (theirs[: len(ours)] if error else theirs)
    if any(errors):  # A rank outside the group only sees that its peers have left.
        assert "UnsafeSharingError" in "".join(errors)
        assert re.search(r"steps\.(race|swap)\(.*, \d\)", source), "a false alarm"
