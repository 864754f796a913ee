import random

import pytest

from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_server.core.groups.members import members_of


@pytest.mark.parametrize("size", [3, 256, 257, 3000])
def test_an_irregular_list_keeps_its_order_and_has_just_its_ranks(size):
    values = random.Random(size).sample(range(4000), size)
    in_order, searchable = members_of(Ranks.of(values))
    assert list(in_order) == values
    assert [rank for rank in range(-9, 5000) if rank in searchable] == sorted(values)


def test_a_long_list_is_spelt_out_once_while_it_is_kept():
    values = random.Random(0).sample(range(4000), 3000)
    in_order, kept = members_of(Ranks.of(values))
    assert members_of(Ranks.of(values))[1] is kept
    del kept
    assert members_of(Ranks.of(values))[0] is not in_order
