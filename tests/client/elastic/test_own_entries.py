"""State that differs between replicas comes back to its own rank, or goes through `merge`."""

import collections
import functools
import logging
import os
import random
from concurrent.futures import Future
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from meshkeeper import InvalidConfigError, InvalidMeshError, MeshkeeperError
from meshkeeper._elastic import entries, snapshot
from meshkeeper._elastic.replicas import choose_keepers
from tests.client.elastic.kit import lose_contact, start_spares
from tests.client.kit import device, join, on_both_backends, refusal, tensor
from tests.support.waiting import wait_until


def checksums(state):
    parts = snapshot.Dissection(state, None, set())
    parts.write(snapshot.HostBuffer(parts.outline.size), with_checksums=True)
    return entries.checksums_of(parts.outline)


def differing(*states):
    each = list(map(checksums, states))
    paths = list(entries.differing(functools.reduce(entries.in_common, each)))
    assert bool(paths) == (len(set(map(entries.total, each))) > 1)
    return paths


def with_attribute(value):
    weights = collections.OrderedDict(a=1)
    weights.note = value
    return weights


def containing_itself():
    state = {"list": []}
    state["list"] += [state, state["list"]]
    return state


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.tensor([1.0, 2.0]), torch.tensor([2.0, 1.0])),
        (torch.ones(4, dtype=torch.float64), -torch.ones(4, dtype=torch.float64)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.arange(4).view(2, 2), torch.arange(4).view(2, 2).T),
        (torch.ones(2**20), torch.ones(2**20).index_fill(0, torch.tensor(2**20 - 1), 0)),
        (numpy.arange(3), numpy.arange(3)[::-1]),
        (random.Random(0).getstate(), random.Random(1).getstate()),
        (1, 1.0),
        ([1, [torch.ones(1)]], [1, [torch.zeros(1)]]),
        ({"a": 1, "b": 2}, {"a": 1}),
        ({"a": 1}, None),
        ({1, 2}, {1, 3}),
        ({torch.ones(1): 1}, {torch.ones(1): 2}),
        (with_attribute(1), with_attribute(2)),
        (torch.float16, torch.bfloat16),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_entry_that_differs_is_found_by_its_path(one, other):
    states = [{"same": torch.ones(2), "outer": {7: v, "same": "x"}} for v in (one, one, other)]
    assert differing(*states) == [("outer", 7)]


def test_equal_values_whose_pickles_differ_are_equal():
    name = "weight"
    one = {"names": [name, name], "set": {0, 8}, "groups": [{"a": 1, "b": float("nan")}]}
    other = {"groups": [{"b": float("nan"), "a": 1}], "set": set([8, 0])}  # noqa: C405
    other["names"] = [name, name[:3] + name[3:]]
    assert differing(one, other) == []
    assert differing(containing_itself(), containing_itself()) == []
    assert differing({torch.ones(1): 1, "rank": 0}, {torch.ones(1): 1, "rank": 0}) == []


def test_batch_norm_statistics_count_as_equal_and_nothing_else_does():
    def state(seed):
        model = nn.Sequential(nn.BatchNorm1d(2))
        for _ in range(seed):
            model(torch.randn(3, 2))
        weights = model.state_dict()
        return {"model": weights, "listed": [weights], "my_running_mean": torch.tensor(seed)}

    assert differing(state(1), state(2)) == [("my_running_mean",)]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz")), min_size=1, max_size=9))
@settings(derandomize=True, deadline=None)
def test_a_keeper_is_another_rank_on_another_host_and_a_replica_if_possible(places):
    shards, hosts = zip(*places, strict=True)
    for rank, keeper in enumerate(keepers := choose_keepers(shards, hosts)):
        replicas = [r for r, shard in enumerate(shards) if shard == shards[rank] and r != rank]
        if not replicas:
            assert keeper is None
        elif len(set(hosts)) == 1:
            assert keeper in replicas
            assert keepers.count(keeper) == 1
        else:
            assert hosts[keeper] != hosts[rank]
            assert keeper in replicas or {hosts[r] for r in replicas} == {hosts[rank]}


def elastic(train, **terms):
    """A worker's function. It returns what `train` returned last."""

    def run(me):
        result = None
        with join() as client:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts(**terms):
                with attempt:
                    result = train(me, client, attempt)
        return result

    return run


def lose(me, attempt, *victims):
    """The victims die, and the others find out."""
    rank = dist.get_rank()
    me.wait_for("go")
    attempt.commit()
    me.signal(f"voted-{attempt.number + me.launch}-{rank}")
    if rank in victims:
        for other in range(dist.get_world_size()):
            me.wait_for(f"voted-{attempt.number + me.launch}-{other}")
        me.die()
    attempt.commit()


def play(ranks, function, world_size, dead, spares):
    first, second = ranks.start(function, world_size), start_spares(ranks, function, spares)
    ranks.signal("go")
    return [r for rank, r in enumerate(first.results(dead)) if rank not in dead] + second.results()


class Samples:
    """An iterable loader's position."""

    def __init__(self, first):
        self.next = first

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def test_a_spare_goes_on_with_the_lost_ranks_moments_generator_and_samples(server, ranks):
    def steps(me, mesh, attempt=None):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)]
        model = DistributedDataParallel(nn.Sequential(*layers), device_mesh=mesh)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        parts = {"model": model, "moments": zero.optim, "samples": Samples(100 * dist.get_rank())}
        torch.manual_seed(dist.get_rank())
        state = (attempt and attempt.restore(mesh, "dp")) or {"step": 0}
        if state["step"]:
            torch.set_rng_state(state["generator"])
            for name, part in parts.items():
                part.load_state_dict(state[name])
        for step in range(state["step"], 4):
            parts["samples"].next += 1
            model(torch.randn(3, 4) + parts["samples"].next / 100).square().sum().backward()
            zero.step()
            zero.zero_grad()
            if attempt:
                attempt.commit({**parts, "generator": torch.get_rng_state(), "step": step + 1})
                if (me.launch, attempt.number, step) == (0, 0, 1):
                    lose(me, attempt, 1)
        return state["step"], parts["samples"].next, [p.tolist() for p in model.parameters()]

    def train(me, client, attempt):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        restored, *outcome = steps(me, mesh, attempt)
        assert outcome == list(steps(me, mesh)[1:])
        return restored

    assert play(ranks, elastic(train), 2, dead=[1], spares=1) == [2, 2]


def state_of(rank, step=1):
    """The entry "late" begins to differ at step 1, and only on rank 1."""
    return {
        "equal": tensor([step] * 1000),
        "own": {"tensor": tensor([rank] * (rank + 1)), "equal": 0, "rank": rank},
        "between": tensor([1, 2]),
        "late": [tensor([step and rank == 1]), tensor([])],
    }


def plain(state):
    if isinstance(state, torch.Tensor):
        assert state.device == device()
        return state.tolist()
    if isinstance(state, dict):
        return {key: plain(part) for key, part in state.items()}
    return list(map(plain, state)) if isinstance(state, list) else state


@pytest.mark.slow
@on_both_backends
def test_a_keeper_is_renewed_in_restore_and_its_loss_with_the_owner_gives_none(server, ranks):
    """Ranks 1 and 3 keep each other's entries. They die in turn with no commit between."""

    def train(me, client, attempt):
        mesh, rank = client.get_mesh("job", (-1,), ("dp",)), dist.get_rank()
        state = attempt.restore(mesh, "dp")
        deaths = len(list(me.folder.glob("signal-dead-*")))
        if deaths == 0:
            for step in (0, 1, 1):
                attempt.commit(state_of(rank, step))
            sizes = sorted(len(copy.buffer.data) for copy in attempt._copies.held)
            assert sizes[0] <= 128 < 4000 <= sizes[1]
        elif deaths < 3:
            assert plain(state) == plain(state_of(rank))
        else:
            return state
        victims = [(1,), (3,), (1, 3)][deaths]
        me.wait_for("go")
        attempt.commit()
        me.signal(f"checked-{deaths}-{rank}")
        if rank in victims:
            for other in range(4):
                me.wait_for(f"checked-{deaths}-{other}")
            me.signal(f"dead-{deaths}")
            me.die()
        return attempt.commit()

    function = elastic(train)
    first, spares = ranks.start(function), start_spares(ranks, function, 4)
    ranks.signal("go")
    assert first.results([1, 3]) == [None] * 4
    killed = [number for number, process in spares.processes.items() if process.exitcode]
    assert (len(killed), spares.results(killed)) == (2, [None] * 4)


@pytest.mark.slow
def test_a_lost_host_loses_no_entry_and_replicas_with_equal_states_need_no_keeper(server, ranks):
    def train(me, client, attempt):
        mesh, rank = client.get_mesh("job", (-1,), ("dp",)), dist.get_rank()
        state = attempt.restore(mesh, "dp")
        if state is None:
            attempt.commit(state_of(rank))
            lose(me, attempt, 0, 2)
        assert plain(state) == plain(state_of(rank))
        attempt.commit(state_of(0))
        return len(attempt._copies.held)

    def on_two_hosts(me):
        with mock.patch("socket.gethostname", return_value=f"host-{me.rank % 2}"):
            return elastic(train)(me)

    assert play(ranks, on_two_hosts, 4, dead=[0, 2], spares=2) == [1] * 4


def test_shrinking_and_growing_go_through_merge_and_without_it_lose_nothing(server, ranks):
    """One replica has nobody to differ from, and its entries must stay its own all the same."""

    def train(me, client, attempt):
        mesh, calls = client.get_mesh("job", (-1,), ("dp",)), {}

        def merge(path, values):
            calls[path] = plain(values)
            return values[-1]

        if dist.get_world_size() == 1:
            text = refusal(MeshkeeperError, attempt.restore, mesh, "dp")
            assert "state['own']['tensor'], state['late'], state['own']['rank']. Pass" in text
            assert "takes a function" in refusal(InvalidConfigError, attempt.restore, mesh, "dp", 1)
        state = attempt.restore(mesh, "dp", merge=merge)
        if state is None:
            attempt.commit(state_of(me.rank))
            lose(me, attempt, 0)
        assert plain(state) == plain(state_of(1))
        if dist.get_world_size() == 2:
            return calls
        assert calls == {
            ("own", "tensor"): [[0], [1, 1]],
            ("own", "rank"): [0, 1],
            ("late",): [[[0], []], [[1], []]],
        }
        attempt.commit(state)
        assert plain(attempt.restore(mesh, "dp")) == plain(state)
        me.signal("shrunk")
        wait_until(lambda: client._membership.may_grow)
        with mock.patch.object(logging.getLogger("meshkeeper"), "warning") as warning:
            attempt.commit(state)
            attempt.commit()
        ((text, *arguments),) = (call.args for call in warning.mock_calls)
        assert "stays at 1 ranks: restore was passed no `merge`" in text % tuple(arguments)
        attempt.restore(mesh, "dp", merge)
        attempt.commit(state)
        raise AssertionError("the job did not grow")

    ranks.signal("go")
    first = ranks.start(function := elastic(train, shrink_after=0), 2)
    wait_until(lambda: (ranks.folder / "signal-shrunk").exists() or first.processes[1].exitcode)
    spares = start_spares(ranks, function)
    expected = {("own", "tensor"): [[1, 1]], ("own", "rank"): [1], ("late",): [[[1], []]]}
    assert [first.results([0])[1], *spares.results()] == [expected] * 2


@pytest.mark.slow
def test_an_entry_that_begins_to_differ_stops_the_growth_at_that_very_commit(server, ranks):
    def train(me, client, attempt):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        state = attempt.restore(mesh, "dp")
        if state is None:
            attempt.commit({"rank": None})
            lose(me, attempt, 2)
        if dist.get_world_size() == 2:
            me.signal("shrunk")
            wait_until(lambda: client._membership.may_grow)
            attempt.commit({"rank": me.rank})
            while True:
                attempt.commit({"rank": "equal again"})
        return state

    ranks.signal("go")
    first = ranks.start(function := elastic(train, shrink_after=0), 3)
    ranks.wait_for("shrunk")
    spares = start_spares(ranks, function)
    assert first.results([2])[:2] + spares.results() == [{"rank": "equal again"}] * 3


@pytest.mark.slow
def test_a_commit_before_restore_merges_only_what_differs_along_the_replicated_dim(server, ranks):
    def train(me, client, attempt):
        mesh = client.get_mesh("job", (-1, 2), ("dp", "tp"))
        row, column = mesh.get_coordinate()
        if attempt.number == 0:
            attempt.commit({"stage": {f"layer-{column}": column, "row": row}})
            lose(me, attempt, 3)
        assert "['stage']['row']." in refusal(MeshkeeperError, attempt.restore, mesh, "dp")
        return attempt.restore(mesh, "dp", lambda path, values: (path, values))

    ranks.signal("go")
    assert ranks.run(elastic(train, shrink_after=0), dead=[3])[:2] == [
        {"stage": {f"layer-{column}": column, "row": (("stage", "row"), [0, 1])}}
        for column in (0, 1)
    ]


@pytest.mark.slow
def test_a_spare_gets_no_copy_from_a_rank_that_the_commit_did_not_compare(server, ranks):
    def train(me, client, attempt):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        if (me.launch, attempt.number) == (0, 0):
            attempt.restore(mesh)
            attempt.commit({"rank": me.rank})
            lose(me, attempt, 1)
        return refusal(InvalidMeshError, attempt.restore, mesh, "dp")

    for text in play(ranks, elastic(train), 2, dead=[1], spares=1):
        assert "the commit followed one with replicated=[]" in text


def test_set_state_dict_takes_back_an_optimizer_with_a_layer_that_had_no_gradient(server, ranks):
    def steps(mesh, attempt=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer, done = torch.optim.AdamW(model.parameters(), lr=0.1), 0
        if state := attempt and attempt.restore(mesh, replicated="dp"):
            weights, moments, done = state
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        for step in range(done, 5):
            (model if step > 2 else model[0])(torch.ones(2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if attempt:
                attempt.commit([*get_state_dict(model, optimizer), step + 1])
                if step < 2:
                    lose_contact()
        return done, [parameter.tolist() for parameter in model.parameters()]

    def train(me, client, attempt):
        mesh = client.get_mesh("job", (-1,), ("dp",))
        assert steps(mesh, attempt) == (2, steps(mesh)[1])

    ranks.run(elastic(train), 1)


def test_no_commit_counts_and_no_attempt_ends_before_a_save_has_succeeded(server, ranks):
    def train(me, client, attempt):
        mesh, saving = client.get_mesh("job", (-1,), ("dp",)), Future()
        attempt.commit(Samples(1))
        if me.rank == 0:
            saving.set_result(None)
        attempt.commit(Samples(2), after=saving)
        attempt.commit(Samples(3))
        assert attempt.restore(mesh, "dp") == {"next": 1}
        if me.rank == 1:
            saving.set_result(None)
        attempt.commit(Samples(4))
        assert "takes a Future" in refusal(
            InvalidConfigError, attempt.commit, after=me.rank or None
        )
        failed = Future()
        failed.set_exception(OSError("the disk is full"))
        refusal(OSError, attempt.commit, Samples(5), after=failed)
        assert attempt.restore(mesh, "dp") == {"next": 4}
        attempt.commit(after=(last := Future()))
        last.set_exception(OSError("the last save failed"))

    def run(me):
        return refusal(OSError, elastic(train), me)

    assert ranks.run(run, 2) == ["the last save failed"] * 2
