"""Compiled code and DTensor's caches give eager's values at whatever rank a worker has."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.client.elastic.kit import await_death, lose_contact, start_spares
from tests.client.kit import join

WHOLE = torch.arange(12.0)


def place(x):
    return x * dist.get_world_size() + dist.get_rank()


def shard(whole):
    return whole.redistribute(placements=[Shard(0)]).to_local() + 1


def gather(part):
    return part.redistribute(placements=[Replicate()]).to_local() + 1


def add_up(x):
    x = x + 1
    dist.all_reduce(x, group=dist.group.WORLD)
    return x


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


def compare_with_eager(mesh, compiled):
    whole = DTensor.from_local(WHOLE, mesh, [Replicate()])
    part = whole.redistribute(placements=[Shard(0)])
    arguments = {place: WHOLE, shard: whole, gather: part, add_up: WHOLE}
    for function, twin in compiled.items():
        assert torch.equal(twin(arguments[function]), function(arguments[function])), function


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_code_follows_the_rank_and_the_size(server, ranks, tmp_path, compiler):
    """Rank 2 becomes rank 0. The cache on disk has the code of both ranks of the pair."""

    def run(me):
        compiled = {f: torch.compile(f, backend=compiler, fullgraph=True) for f in (place, shard)}
        seats = []
        with join() as client:
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    client.get_mesh("job", (-1,), ("dp",))
                    seats.append((dist.get_rank(), dist.get_world_size()))
                    assert torch.equal(compiled[place](WHOLE), place(WHOLE))
                    # Ranks 0-1 have an equal mesh at either size, so no guard fails.
                    if dist.get_rank() < 2:
                        compare_with_eager(client.get_mesh("job/pair", mesh=[0, 1]), compiled)
                    attempt.commit()
                    if me.rank == 0:
                        me.die()
        return seats

    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    results = ranks.run(run, 3, env, dead=[0])
    assert results == [None, [(1, 3), (1, 2)], [(2, 3), (0, 2)]]


@pytest.mark.slow
def test_compiled_code_is_kept_at_the_same_rank_and_outlasts_many_recoveries(server, ranks):
    def run(me):
        options = {"backend": "aot_eager", "fullgraph": True}
        kept = {f: torch.compile(f, **options) for f in (place, shard, gather)}
        # This one is tied to the default group's object, and so is compiled again each time.
        tied = {add_up: torch.compile(add_up, **options)}
        graphs = []
        with join() as client:
            for attempt in client.attempts():
                with attempt:
                    mesh = client.get_mesh("job", (-1,), ("dp",))
                    before = graphs_compiled()
                    compare_with_eager(mesh, kept)
                    graphs.append(graphs_compiled() - before)
                    compare_with_eager(mesh, tied)
                    me.sync()
                    if attempt.number < 9:
                        lose_contact()
        return graphs

    assert ranks.run(run, 2) == [[3] + [0] * 9] * 2


def test_backward_on_a_lasting_thread_goes_on_after_shrinking_and_growing(server, ranks):
    def step(mesh, thread):
        weight = DTensor.from_local(torch.ones(2), mesh["tp"], [Shard(0)]).requires_grad_()
        loss = (weight * weight).sum()
        thread.submit(loss.backward).result()
        assert weight.grad.full_tensor().tolist() == [2.0] * 4
        assert weight.grad.device_mesh.get_group() is mesh.get_group("tp")

    def run(me):
        sizes = []
        with join() as client, ThreadPoolExecutor(1) as thread:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    mesh = client.get_mesh("job", (-1, 2), ("dp", "tp"))
                    sizes.append(dist.get_world_size())
                    step(mesh, thread)
                    if me.launch == 0 and attempt.number == 0:
                        me.sync()
                        if me.rank < 2:
                            me.die()
                        dist.barrier()
                    while sizes[-1] == 2:
                        me.signal("shrunk")
                        attempt.commit()
        return sizes

    first = ranks.start(run, 4)
    ranks.wait_for("shrunk")
    await_death(first, 0)
    spares = start_spares(ranks, run, 2)
    assert first.results([0, 1]) + spares.results() == [None, None, [4, 2, 4], [4, 2, 4], [4], [4]]
