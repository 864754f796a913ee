"""What must hold of a job's account, whatever has happened to the job."""

from collections import Counter
from itertools import pairwise

from meshkeeper_server.core.durable import PutAccount
from meshkeeper_server.core.goodput.account import CAUSES, as_of

_ROUNDING = 1e-3


def by_cause(report):
    """The useful seconds, and the lost ones."""
    seconds = Counter({"useful": report.useful_seconds})
    for loss in report.lost:
        seconds[loss.cause] += loss.seconds
    return seconds


def check_report(report, now):
    """The totals and the bar are kept apart, and both must be a partition of the same time."""
    totals, in_bar = by_cause(report), Counter()
    for stretch in report.stretches:
        in_bar.update(stretch.seconds)
        assert sum(stretch.seconds.values()) <= stretch.end - stretch.start + _ROUNDING, stretch
        assert min(stretch.seconds.values()) >= 0, stretch
    assert {*totals, *in_bar} <= {"useful", *CAUSES}, report
    assert all(abs(totals[c] - in_bar[c]) < _ROUNDING for c in {*totals, *in_bar}), report
    assert abs(in_bar.total() - report.seconds) < _ROUNDING, report
    times = [at for stretch in report.stretches for at in (stretch.start, stretch.end)]
    assert all(earlier <= later for earlier, later in pairwise([*times, now])), report
    assert all(loss.seconds > 0 and loss.rank_seconds >= 0 for loss in report.lost), report
    assert -_ROUNDING < report.maybe_redone_seconds <= report.useful_seconds, report


def check_writes(writes, now):
    for write in writes:
        if isinstance(write, PutAccount):
            check_report(as_of(write.account, now).report(), now)
