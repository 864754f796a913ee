"""Reads what examples/resume.py prints under `meshkeeper launch`, on two nodes and a spare."""

import re

from tests.support.waiting import wait_until

STEPS = 50


def await_a_spare(output):
    """Returns its name, once there is also a checkpoint. `output()` is that of all nodes."""
    spare = wait_until(lambda: re.search(r"keeps (\S+) as a spare", output()), what="a spare")
    wait_until(lambda: "step 10:" in output(), what="a checkpoint")
    return spare[1]


def assert_resumed(output, lost):
    assert f"restarts its workers, because the node {lost} " in output
    first, second = sorted(map(int, re.findall(r"2 ranks start after step (\d+)", output)))
    assert first == 0 < second
    losses = {int(step): float(x) for step, x in re.findall(r"step (\d+): loss (\S+)", output)}
    assert losses[STEPS] < losses[10] / 100
