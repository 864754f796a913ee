"""A look at a thread's stack must not keep that thread's variables alive."""

import gc
import threading
import weakref

import pytest

from meshkeeper._health.watching import stacks


class Activation:
    pass


@pytest.mark.parametrize("look", [stacks.may_be_waiting, stacks.site_of, stacks.stack_of])
def test_variables_are_freed_when_their_function_returns(look):
    def step():
        activation = Activation()
        watcher = threading.Thread(target=look, args=[threading.get_ident()])
        watcher.start()
        watcher.join()
        return weakref.ref(activation)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
