"""Which of the exceptions that a thread is handling are reported."""

import threading

from meshkeeper._health.watching.crashes import CrashReporter
from tests.support.waiting import wait_until


def test_an_exception_counts_only_once_it_has_lasted():
    sent, thread = [], threading.get_ident()
    reporter = CrashReporter(lambda crash: not sent.append(crash))

    def look():
        reporter.poll(thread)
        reporter.note_blocked(thread)
        return [crash.exception for crash in sent]

    class Probed:
        def __getattr__(self, name):
            try:
                raise AttributeError(name)
            except AttributeError:
                wait_until(look) if name == "lasting" else look()
                raise

    assert not hasattr(Probed(), "brief")
    assert not hasattr(Probed(), "lasting")
    assert [crash.exception for crash in sent] == ["AttributeError: lasting"]
