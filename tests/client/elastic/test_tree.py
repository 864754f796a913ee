"""What `attempts()` costs a rank grows with the logarithm of the job's size."""

import math
import os
import socket
import struct
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from meshkeeper._elastic import tree
from tests.client.elastic.kit import await_death, dying, start_spares, trainer
from tests.client.kit import join

_BYTES_RECEIVED_AT = 128  # In Linux's `struct tcp_info`.


@pytest.mark.parametrize("size", [1, 2, 8, 9, 57, 58, 10_000])
def test_families_agree_and_lead_to_rank_0_in_few_hops(size):
    families = [tree.families_of(rank, size) for rank in range(size)]
    for rank, own in enumerate(families):
        assert 1 <= len(own) <= 2
        assert all(rank in family and len(family) <= 8 for family in own)
        assert all(family in families[member] for family in own for member in family)
        hops = 0
        while rank:
            rank, hops = families[rank][0][0], hops + 1
        assert hops <= math.ceil(math.log(size, 7))


def sockets_and_store_bytes():
    connections = [c for c in psutil.Process().net_connections("tcp") if c.raddr]
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    received = 0
    for connection in connections:
        if connection.raddr.port == store.port:
            with socket.socket(fileno=os.dup(connection.fd)) as copy:
                facts = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            received += struct.unpack_from("Q", facts, _BYTES_RECEIVED_AT)[0]
    return sum(c.laddr.port != store.port for c in connections), received


def count_costs(me):
    """Beyond those of the default group, which on GPUs is NCCL's."""
    with join() as client:
        mesh = client.get_mesh("job", (-1,), ("dp",))
        me.sync()
        before = sockets_and_store_bytes()
        for attempt in client.attempts():
            with attempt:
                attempt.restore(mesh, replicated="dp")
                attempt.commit({"equal": 1})
                voting = sockets_and_store_bytes()
                me.sync()
                attempt.commit({"own": me.rank})
                assert attempt.restore(mesh, replicated="dp") == {"own": me.rank}
                copying = sockets_and_store_bytes()
        me.sync()
    return [
        now - then for after in (voting, copying) for now, then in zip(after, before, strict=True)
    ]


@pytest.mark.parametrize("size", [8, pytest.param(64, marks=pytest.mark.long)])
def test_sockets_and_store_bytes_of_a_rank(server, ranks, size):
    costs = ranks.start(count_costs, size, env={"MESHKEEPER_TIMEOUT": 200}).results(timeout=280)
    most = [max(column) for column in zip(*costs, strict=True)]
    print(f"at {size} ranks, the sockets and bytes for votes, and with copies: {most}")
    voting_sockets, voting_bytes, sockets, store_bytes = most
    # One group over 64 ranks would take 63 sockets, and 42,000 bytes.
    assert voting_sockets == (7 if size == 8 else 14)
    assert 0 < voting_bytes < 300 * voting_sockets + 500
    assert sockets <= voting_sockets + 2 * math.log2(size)
    assert store_bytes < 400 * sockets + 500


def in_a_chain(function):
    """With one child for each rank, four ranks have a tree of three levels, and need pairs."""

    def run(me):
        with mock.patch.object(tree, "CHILDREN", 1):
            return function(me)

    return run


@pytest.mark.parametrize(("victim", "point"), [(0, "commit"), (2, "step"), (3, "commit")])
def test_a_death_at_any_level_is_outlived(server, ranks, victim, point):
    launch = ranks.start(in_a_chain(trainer(dying([victim], point))))
    spare = start_spares(ranks, in_a_chain(trainer()))
    ranks.signal("go")
    await_death(launch, victim)
    results = [*filter(None, launch.results([victim])), *spare.results()]
    assert [(result.history, result.starts[-1][2]) for result in results] == [([2] * 6, 2)] * 4


@pytest.mark.parametrize(("before", "after"), [(6, 5), (5, 3)])
def test_each_rank_merges_every_old_replicas_value(server, ranks, before, after):
    def work(me):
        with join() as client:
            for attempt in client.attempts(shrink_after=0, min_world_size=after):
                with attempt:
                    mesh = client.get_mesh("job", (-1,), ("dp",))
                    state = attempt.restore(mesh, "dp", merge=lambda path, values: values)
                    if state is None:
                        attempt.commit({"own": me.rank})
                        me.sync()
                        if me.rank < before - after:
                            me.die()
                        attempt.commit()
        return state["own"]

    results = ranks.run(in_a_chain(work), before, dead=range(before - after))
    assert results[before - after :] == [list(range(before))] * after


def test_a_death_during_the_build_of_a_pair_is_outlived_without_a_timeout(server, ranks):
    def work(me):
        with join(timeout=600) as client:
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    mesh = client.get_mesh("job", (-1,), ("dp",))
                    attempt.restore(mesh, "dp")
                    if me.rank == 3:
                        attempt._peers.tree._pair_with = lambda peer: me.die()
                    attempt.commit({"own": me.rank})
                    size = dist.get_world_size()
        return size

    assert ranks.run(in_a_chain(work), dead=[3]) == [3, 3, 3, None]


def test_pairs_are_built_without_the_coordinator(server, ranks):
    def work(me):
        with join() as client:
            for attempt in client.attempts():
                with attempt:
                    mesh = client.get_mesh("job", (-1,), ("dp",))
                    attempt.restore(mesh, "dp")
                    me.signal(f"ready-{me.rank}")
                    me.wait_for("gone")
                    attempt.commit({"own": me.rank})
                    state = attempt.restore(mesh, "dp")
        return state["own"]

    launch = ranks.start(in_a_chain(work))
    for rank in range(4):
        ranks.wait_for(f"ready-{rank}")
    server.kill()
    ranks.signal("gone")
    assert launch.results() == [0, 1, 2, 3]
