"""A rank list in the two forms that a group needs: in order, and quick to search."""

from __future__ import annotations

from array import array
from collections.abc import Container, Iterable, Sequence
from weakref import WeakValueDictionary

from meshkeeper_proto.model.ranks import Ranks

_SHORT = 256


class _SpeltOut:
    """In 4 bytes and a bit for each rank. A list and a set take 70, which the collector walks."""

    def __init__(self, ranks: Sequence[int], highest: int) -> None:
        self.in_order = array("i", ranks)
        self._bits = bits = bytearray(highest // 8 + 1)
        for rank in ranks:
            bits[rank >> 3] |= 1 << (rank & 7)

    def __contains__(self, rank: object) -> bool:
        if not isinstance(rank, int) or not 0 <= rank < 8 * len(self._bits):
            return False
        return bool(self._bits[rank >> 3] >> (rank & 7) & 1)


_in_use: WeakValueDictionary[Ranks, _SpeltOut] = WeakValueDictionary()


def spell_out(lists: Iterable[Ranks]) -> list[object]:
    """On another thread, in advance. While the result is kept, `members_of` is quick for them."""
    return [members_of(ranks) for ranks in lists if ranks.size > _SHORT]


def members_of(ranks: Ranks) -> tuple[Sequence[int], Container[int]]:
    """A long, irregular list is slow to spell out, but not again while the result is kept."""
    spelt_out = _in_use.get(ranks) if ranks.size > _SHORT else None
    if spelt_out is None:
        listed = ranks.sequence()
        if not isinstance(listed, list):
            return listed, listed
        if ranks.size <= _SHORT:
            return listed, frozenset(listed)
        spelt_out = _in_use[ranks] = _SpeltOut(listed, ranks.highest)
    return spelt_out.in_order, spelt_out
