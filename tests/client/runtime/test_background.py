"""Builds share a thread while it is free, and never wait for one that is blocked."""

import queue
import threading

from meshkeeper._runtime import background
from meshkeeper._runtime.background import Task, Threads
from tests.support.waiting import wait_until


def result_of(call, threads):
    done = queue.SimpleQueue()
    task = Task(call, lambda: done.put(None), threads)
    done.get(timeout=60)
    return task.error or task.result


def test_one_thread_serves_task_after_task_even_if_they_fail(monkeypatch):
    monkeypatch.setattr(background, "_IDLE_SECONDS", 60)
    threads, before = Threads(), set(threading.enumerate())
    threads.prepare()
    threads.prepare()
    (prepared,) = set(threading.enumerate()) - before
    assert isinstance(result_of(lambda: 1 / 0, threads), ZeroDivisionError)
    assert result_of(threading.current_thread, threads) is prepared
    monkeypatch.undo()
    assert result_of(threading.current_thread, threads) is prepared
    wait_until(lambda: not prepared.is_alive())


def test_a_blocked_task_holds_up_no_other():
    threads, release = Threads(), threading.Event()
    blocked = Task(release.wait, lambda: None, threads)
    assert result_of(lambda: "built", threads) == "built"
    assert not blocked.done
    release.set()
    wait_until(lambda: blocked.done)


def test_no_task_is_lost_to_a_thread_that_is_just_ending(monkeypatch):
    monkeypatch.setattr(background, "_IDLE_SECONDS", 0)
    threads = Threads()
    assert [result_of(lambda n=n: n, threads) for n in range(300)] == list(range(300))
