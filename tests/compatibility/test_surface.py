"""A program that was written against the last release's manual finds all that it uses."""

import json

import pytest

from tests.compatibility.releases import TODAY
from tests.compatibility.surface import PINNED, breaks, promised, survey


def test_all_that_was_released_is_still_there():
    assert breaks(json.loads(PINNED.read_text()), survey(TODAY)) == []


def test_the_pinned_surface_is_that_of_the_release(released):
    assert json.loads(PINNED.read_text()) == promised(released)


@pytest.mark.parametrize(
    ("was", "now", "broken"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=None, **more)", False),
        ("(a, *, b=1)", "(a=0, b=1)", False),
        ("(a, b=1)", "(a)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, c=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a)", "(a, *, b)", True),
        ("(a, *rest)", "(a)", True),
        ("(a)", "attribute", True),
        ("needs --file, an argument", "needs an argument", False),
        ("needs an argument", "needs an argument, an argument", True),
        ("needs nothing", "needs --file", True),
        ("takes a value", "takes a value, by default 3s", False),
        ("takes a value, by default 3s", "takes a value, by default 4s", True),
        ("takes no value", "takes a value", True),
        ("counter {job}", "counter {training_job}", True),
        ("uint32 = 1", "uint32 = 2", True),
    ],
)
def test_only_a_change_that_breaks_a_program_counts(was, now, broken):
    assert bool(breaks({"part": {"name": was}}, {"part": {"name": now}})) == broken


def test_a_name_may_be_added_but_not_removed():
    one, two = {"part": {"a": "read"}}, {"part": {"a": "read", "b": "read"}}
    assert breaks(one, two) == []
    assert breaks(two, one) == ["part: b was 'read', and is 'gone'"]
