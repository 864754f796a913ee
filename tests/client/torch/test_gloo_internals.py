"""Both ends of a Gloo group in one process. These tests fail on a torch whose objects differ."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from meshkeeper._torch import gloo_internals, severing
from tests.support.waiting import wait_until

SIZE = 16 << 20
"""Far more than the sockets' buffers hold."""


def connect():
    store = dist.HashStore()

    def end(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=30)
        return dist.ProcessGroupGloo(store, rank, 2, options)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(end, range(2)))


def cut_a_broadcast():
    """Returns the two ends and their operations, which Gloo has both forgotten, or None."""
    ends, received = connect(), torch.zeros(SIZE)
    works = [ends[1].broadcast(received, 0), ends[0].broadcast(torch.ones(SIZE), 0)]
    while not received[0]:
        pass
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gloo_internals, "fail_cut_messages", lambda *_: None)
        for end in ends:
            severing._sever_gloo(end)
    if received[-1] or any(work.is_completed() for work in works):  # The cut came too late.
        for end in ends:
            gloo_internals.fail_cut_messages(end, 1)
        return None
    return ends, works


def test_both_ends_of_a_message_that_was_cut_off_fail():
    ends, works = wait_until(cut_a_broadcast)
    for work in works:
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=0.1))
        assert not work.is_completed()
    for end in ends * 2:  # A second call finds the buffers gone.
        gloo_internals.fail_cut_messages(end, 1)
    wait_until(lambda: all(work.is_completed() for work in works), 10)
    for work in works:
        with pytest.raises(RuntimeError, match=r"gloo|pair closure"):
            work.wait()


def test_open_connections_are_left_alone(caplog):
    ends, values = connect(), [torch.ones(SIZE), torch.zeros(SIZE)]
    works = [end.broadcast(value, 0) for end, value in zip(ends, values, strict=True)]
    for end in ends:
        gloo_internals.fail_cut_messages(end, 1)
    assert all(work.wait() for work in works) and values[1].all()
    assert not caplog.records
