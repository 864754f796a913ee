"""A peer dies in the middle of a message. Every kind of wait ends, and leaves nothing behind."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.multiprocessing.reductions import StorageWeakRef

from tests.client.kit import backend_name, device, on_both_backends, usage
from tests.client.links.kit import PAIR, as_job, share
from tests.support.servers import Server
from tests.support.waiting import wait_until

SOON = 20
"""Seconds. The groups' timeout is far longer."""


@pytest.fixture
def server(tmp_path):
    """Each new peer waits until the coordinator has given up the one before."""
    with Server(tmp_path / "server", "--reconnect-grace", "1s") as running:
        yield running


def broadcast(data, group):
    return dist.broadcast(data, group=group, group_src=0, async_op=True)


def transfer(data, group):
    if group.rank() == 0:
        return dist.isend(data, group=group, group_dst=1)
    return dist.irecv(data, group=group, group_src=0)


def all_reduce(data, group):
    return dist.all_reduce(data, group=group, async_op=True)


def poll(work):
    wait_until(work.is_completed)


def wait_in_cpp(data, group):
    functional.wait_tensor(torch.ops._c10d_functional.broadcast_(data, 0, group.group_name))


HOUR = timedelta(hours=1)
WAITS = {
    "blocking": (broadcast, lambda data, group: dist.broadcast(data, group=group, group_src=0)),
    "wait": (broadcast, lambda *args: broadcast(*args).wait()),
    "timeout": (broadcast, lambda *args: broadcast(*args).wait(HOUR)),
    "future": (broadcast, lambda *args: broadcast(*args).get_future().wait()),
    "callback": (
        broadcast,
        lambda *args: broadcast(*args).get_future().then(lambda done: done.value()).wait(),
    ),
    "polling": (broadcast, lambda *args: poll(broadcast(*args))),
    "functional": (broadcast, wait_in_cpp),
    "all_reduce": (all_reduce, lambda *args: all_reduce(*args).wait()),
    "transfer": (transfer, lambda *args: transfer(*args).wait()),
    "transfer, timeout": (transfer, lambda *args: transfer(*args).wait(HOUR)),
    "transfer, polling": (transfer, lambda *args: poll(transfer(*args))),
}


def large(job):
    """On Gloo, far more than the sockets' buffers hold."""
    size = 16 << 20 if backend_name() == "gloo" else 4
    return torch.full((size,), float(job == "trainer")).to(device())


def await_cleanup(first, storages):
    wait_until(lambda: all(usage()[what] <= first[what] for what in first), SOON, f"usage {first}")
    wait_until(lambda: all(storage.expired() for storage in storages), SOON, "the tensors to go")


def lose_peers(ranks, survivor, kinds):
    """The trainer sends, and the engine kills the victim once the message has begun to arrive.

    The last round first checks that the others have left nothing behind.
    """
    victim = "engine" if survivor == "trainer" else "trainer"

    def cut_off_once_it_arrives(me, data):
        while not data[:: len(data) // 100].any():
            time.sleep(0.0002)
        os.kill(int((me.folder / "pid").read_text()), signal.SIGKILL)

    def die(me, kind):
        (me.folder / "pid").write_text(str(os.getpid()))
        group, data = as_job(victim).link("weights", PAIR), large(victim)
        share(group, 1)
        if backend_name() == "nccl":
            me.wait_for(f"waiting-{me.launch}")
            me.die()
        work = WAITS[kind][0](data, group)
        if victim == "engine":
            cut_off_once_it_arrives(me, data)
        me.wait_for("never")
        work.wait()

    def survive(me):
        client, first, storages = as_job(survivor), None, []
        for number, kind in enumerate(kinds, 1):
            group, data = client.link("weights", PAIR), large(survivor)
            share(group, 1)
            first = first or usage()
            # The stand-in for NCCL keeps a thread for each of the streams in torch's pool.
            if number == len(kinds) and backend_name() == "gloo":
                await_cleanup(first, storages)
            me.signal(f"waiting-{number}")
            with ThreadPoolExecutor() as pool:
                if survivor == "engine" and backend_name() == "gloo":
                    pool.submit(cut_off_once_it_arrives, me, data)
                began = time.monotonic()
                with pytest.raises(RuntimeError):
                    WAITS[kind][1](data, group)
                    share(group, 2, source=1)  # A busy machine can let it all out before the kill.
                    share(group, 2)
                assert time.monotonic() - began < SOON, kind
            storages.append(StorageWeakRef(data.untyped_storage()))

    surviving = ranks.start(survive, 1)
    for kind in kinds:
        dying = ranks.start(lambda me, kind=kind: die(me, kind), 1)
        wait_until(
            lambda dying=dying: dying.processes[0].exitcode or surviving.processes[0].exitcode
        )
        if surviving.processes[0].exitcode:
            break
        dying.results(dead=[0])
    surviving.results()


@pytest.mark.slow
@on_both_backends
def test_every_wait_of_a_receiver_ends_and_leaves_nothing(server, ranks):
    lose_peers(ranks, "engine", [*WAITS, "wait"])


@pytest.mark.slow
def test_the_waits_of_a_sender_end_and_leave_nothing(server, ranks):
    lose_peers(ranks, "trainer", ["future", "transfer, polling", "wait"])
