import threading

import pytest

from meshkeeper import RankLostError
from meshkeeper.background import Task
from tests.support.waiting import wait_until


def builders():
    return [thread for thread in threading.enumerate() if thread.name == "meshkeeper-build"]


def test_giving_up_just_as_the_call_returns_leaves_the_lock_free():
    lock, returning = threading.Condition(), threading.Event()

    def stop():
        returning.set()
        builders()[0].join(0.2)  # It can't end: by now it waits for the lock.
        return RankLostError()

    with lock, pytest.raises(RankLostError):
        Task(returning.wait, lock).run(stop)
    wait_until(lambda: not builders())
    assert lock.acquire(timeout=5)


def test_an_abandoned_call_goes_no_further_when_it_wakes():
    lock, woken, steps = threading.Condition(), threading.Event(), []

    def call():
        woken.wait()
        steps.append("registered")

    with lock, pytest.raises(RankLostError):
        Task(call, lock).run(RankLostError)
    woken.set()
    wait_until(lambda: not builders())
    assert steps == []
