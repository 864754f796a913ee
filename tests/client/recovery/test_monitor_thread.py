"""The one thread that polls, and the way to raise in another thread."""

import subprocess
import sys
import threading

from meshkeeper import UnsafeSharingError
from meshkeeper._health import interrupts
from meshkeeper._health.monitor import MonitorTask
from tests.support.waiting import wait_until


def test_a_task_that_blocks_or_raises_starves_no_other(caplog):
    release, polls = threading.Event(), {"blocking": [], "raising": [], "quick": []}

    def poll(name):
        polls[name].append(threading.current_thread())
        if name == "blocking":
            tasks[name].offload(release.wait)
        elif name == "raising":
            raise ValueError("a bug")
        return 0.001

    tasks = {name: MonitorTask(name, lambda name=name: poll(name)) for name in polls}
    for task in tasks.values():
        task.start()
    try:
        wait_until(lambda: len(polls["quick"]) > 20 and len(polls["raising"]) > 1)
        assert len(polls["blocking"]) == 1
        release.set()
        wait_until(lambda: len(polls["blocking"]) > 1)
    finally:
        release.set()
        for task in tasks.values():
            task.stop(None)
    (thread,) = {thread for threads in polls.values() for thread in threads}
    wait_until(lambda: not thread.is_alive())
    assert caplog.text.count("raising failed") == 1


def test_a_task_is_woken_early_and_stopping_waits_for_its_offloaded_call():
    began, ended = threading.Event(), threading.Event()

    def block():
        began.set()
        wait_until(lambda: task._is_stopped)
        ended.set()

    task = MonitorTask("a test", lambda: task.offload(block) or 3600)
    task.start(3600)
    task.wake()
    assert began.wait(60)
    task.stop(None)
    assert ended.is_set()


def test_the_monitor_needs_no_torch():
    source = "import sys, meshkeeper._health.monitor; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_an_error_is_raised_in_another_thread():
    running, caught, error = threading.Event(), [], UnsafeSharingError("why", ranks=[1])

    def run():
        try:
            running.set()
            wait_until(lambda: False)
        except UnsafeSharingError as raised:
            caught.append(raised)

    thread = threading.Thread(target=run)
    thread.start()
    running.wait()
    interrupts.raise_in(thread.ident, UnsafeSharingError, lambda: error)
    thread.join()
    assert caught == [error]
