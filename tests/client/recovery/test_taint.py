"""Where the main thread gets the error of an abort, and where it is spared."""

import threading
from collections import deque

import pytest

from meshkeeper._health.recovery import taint


@pytest.fixture(autouse=True)
def _clear():
    taint.clear()
    yield
    taint.clear()


def error_of_an_abort_during_a_call_into_c(*then):
    """No Python runs on this thread between the abort and `then`, as inside `backward()`."""
    entered, marked = threading.Lock(), threading.Lock()

    def abort():
        entered.acquire()
        taint.mark("why")
        marked.release()

    assert entered.acquire() and marked.acquire()
    threading.Thread(target=abort).start()
    calls = [entered.release, marked.acquire, *then]
    try:
        deque(map(type(marked.acquire).__call__, calls))
    except RuntimeError as error:
        return str(error)
    return None


def test_the_main_thread_is_interrupted_once():
    assert "can't be trusted: why" in error_of_an_abort_during_a_call_into_c()
    assert error_of_an_abort_during_a_call_into_c() is None


def test_a_call_that_fails_by_itself_gets_no_second_error_in_its_handler():
    assert "unlocked" in error_of_an_abort_during_a_call_into_c(threading.Lock().release)


@pytest.mark.parametrize("handled", [KeyError, RuntimeError, KeyboardInterrupt])
def test_only_the_handler_of_a_failure_is_spared(handled):
    try:
        raise handled
    except handled:
        assert bool(error_of_an_abort_during_a_call_into_c()) == (handled is KeyError)
