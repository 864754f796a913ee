import gc
import itertools
import random
import sys
import tracemalloc
from collections import UserList

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.model.ranks import Ranks, format_ascending, format_ranks
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.proto.strategies import meshes, rank_lists, seeded


def over_the_wire(message):
    return type(message).FromString(message.SerializeToString())


def rank_list(blocks):
    return pb.RankList(
        blocks=[
            pb.RankBlock(start=start, counts=[a[0] for a in axes], strides=[a[1] for a in axes])
            for start, axes in blocks
        ]
    )


@seeded
@given(rank_lists)
def test_a_rank_list_survives_the_wire(values):
    ranks = codec.read_ranks(over_the_wire(codec.write_ranks(Ranks.of(values))))
    assert list(ranks.sequence()) == values
    assert str(ranks) == format_ranks(values)
    assert (ranks.size, ranks.highest) == (len(values), max(values))
    assert ranks == Ranks.of(np.array(values, dtype=np.int32))


def test_a_long_shuffled_list_survives_the_wire_and_the_store_in_a_few_objects():
    values = [*random.Random(0).sample(range(5000), 5000), *range(6000, 7000, 2)]
    gc.collect()  # Earlier tests' garbage would hide any growth.
    before = sys.getallocatedblocks()
    ranks = Ranks.of(values)
    gc.collect()  # Empties Python's spare tuples.
    assert sys.getallocatedblocks() - before < 100
    message = over_the_wire(codec.write_ranks(ranks))
    for again in (codec.read_ranks(message), codec.read_ranks(message, stored=True)):
        assert (again, hash(again)) == (ranks, hash(ranks))
        assert list(again.sequence()) == values
    assert ranks.blocks[0][0] == values[0]
    assert ranks != Ranks.of(values[::-1])


_axes = st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 30)), max_size=3)


@seeded
@given(st.lists(st.tuples(st.integers(0, 200), _axes), max_size=3))
def test_any_encoding_reads_as_the_proto_file_defines_it_or_is_refused(blocks):
    expected = [
        start + sum(i * stride for i, (_, stride) in zip(index, axes, strict=True))
        for start, axes in blocks
        for index in itertools.product(*(range(count) for count, _ in axes))
    ]
    no_empty_block = all(count for _, axes in blocks for count, _ in axes)
    if no_empty_block and expected and min(expected) >= 0 and len(set(expected)) == len(expected):
        ranks = codec.read_ranks(rank_list(blocks))
        assert list(ranks.sequence()) == expected
        assert ranks == Ranks.of(expected)
    else:
        with pytest.raises(InvalidMeshError):
            codec.read_ranks(rank_list(blocks))


@seeded
@given(st.integers(0, 50), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_a_range_equals_its_list(start, count, stride, backwards):
    values = range(start, start + count * stride, stride)[:: -1 if backwards else 1]
    assert Ranks.of(values) == Ranks.of(list(values))


def test_a_transposed_world_takes_a_few_bytes():
    layout = np.arange(262_144).reshape(64, 64, 8, 8).transpose(2, 0, 3, 1).ravel().tolist()
    message = codec.write_ranks(Ranks.of(layout))
    assert message.ByteSize() < 32
    assert list(codec.read_ranks(message).sequence()) == layout


@pytest.mark.parametrize(
    "blocks",
    [
        [(0, [(2**32 - 1, 1)])],
        [(0, [(MAX_WORLD_SIZE + 1, 1)])],
        [(0, [(1000, 1)] * 10)],
        [(0, [(2, 1)] * 1000)],
        [(0, [(MAX_WORLD_SIZE, 1)])] * 100,
        [(MAX_WORLD_SIZE, [])],
        [(0, [(MAX_WORLD_SIZE, 2**31 - 1)])],
    ],
)
def test_a_list_past_the_limit_is_refused_before_it_is_expanded(blocks):
    message = rank_list(blocks)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidMeshError, match=r"limit|too deeply"):
            codec.read_ranks(message)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_many_large_lists_are_refused_together():
    world = codec.count_listed(codec.write_ranks(Ranks.of(range(MAX_WORLD_SIZE))))
    codec.check_total_ranks([world] * 32)
    with pytest.raises(InvalidMeshError, match="in all"):
        codec.check_total_ranks([world] * 33)


def test_a_block_needs_a_stride_for_each_count():
    with pytest.raises(InvalidMeshError, match="one stride for each count"):
        codec.read_ranks(pb.RankList(blocks=[pb.RankBlock(counts=[2, 2], strides=[1])]))


@pytest.mark.parametrize("value", [1.0, "1", True, None])
def test_only_integers_are_ranks(value):
    with pytest.raises(InvalidMeshError, match="must be an integer"):
        Ranks.of([0, value])


def test_ranks_are_shown_in_order_and_capped():
    assert format_ranks([0, 1, 2, 3, 8, 7]) == "0-3,8,7"
    assert format_ranks(range(0, 100, 2), most=3) == "0,2,4 and 47 more"


@seeded
@given(st.sets(st.integers(0, 40)).map(sorted))
def test_ascending_ranks_are_shown_as_any_others(ranks):
    assert format_ascending(ranks) == format_ranks(ranks)


def test_only_a_few_of_many_ascending_ranks_are_read():
    read = []

    class Watched(UserList):
        def __getitem__(self, place):
            read.append(place)
            return self.data[place]

    assert format_ascending(Watched([*range(7), *range(8, 100_000)])) == "0-6,8-99999"
    assert len(read) < 50


@seeded
@given(meshes())
def test_a_mesh_survives_the_wire(mesh):
    assert codec.read_mesh(over_the_wire(codec.write_mesh(mesh))) == mesh


@seeded
@given(meshes(), st.integers(1, 3), st.data())
def test_the_groups_of_a_rank_are_numpy_slices_of_the_layout(mesh, spare, data):
    if mesh.ranks is None:
        world = abs(int(np.prod(mesh.shape))) * (spare if -1 in mesh.shape else 1)
        grid = np.arange(world).reshape(mesh.shape)
    else:
        world = mesh.ranks.highest + spare
        grid = np.array(mesh.ranks.sequence()).reshape(mesh.shape)
    fitted = mesh.fit(world)
    assert fitted.shape == grid.shape

    spans = [(dim.name, {axis}) for axis, dim in enumerate(mesh.dims)]
    spans += [(name, set(map(mesh.dim_names.index, parts))) for name, parts in mesh.flatten]
    for rank in data.draw(st.lists(st.integers(0, world - 1), min_size=4, max_size=4)):
        expected = [
            (name, grid[tuple(slice(None) if i in axes else at for i, at in enumerate(place))])
            for place in np.argwhere(grid == rank)
            for name, axes in spans
        ]
        assert [(d.name, d.size, list(r.sequence())) for d, r in fitted.groups_of(rank)] == [
            (name, members.size, members.ravel().tolist()) for name, members in expected
        ]
