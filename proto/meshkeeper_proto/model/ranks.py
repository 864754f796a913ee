"""Ordered rank lists, held as strided blocks so that a regular one stays tiny at any size."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidMeshError
from ..limits import MAX_WORLD_SIZE
from .interning import interner
from .packed import Blocks, pack
from .strided import Axis, Block, StridedRanks, bounds, folded_axes, nest
from .text import quoted

_MAX_AXES = MAX_WORLD_SIZE.bit_length()
_PIECES_SHOWN = 8
_SHORT = 256
"""So many ranks are quicker to use as a list."""

_intern = interner()


@dataclass(frozen=True, slots=True)
class Ranks:
    """A non-empty list of distinct ranks. Equal lists have equal blocks.

    Make one with `of` or `from_blocks`, which validate.
    """

    blocks: Blocks
    size: int
    highest: int
    encoded: bytes = field(default=b"", compare=False, repr=False)
    """The message that the list was read from, if it has too many blocks to write quickly."""

    @staticmethod
    def of(ranks: Iterable[Any]) -> Ranks:
        if isinstance(ranks, range):
            _check_size(len(ranks))
            return Ranks.from_blocks([(ranks.start, ((len(ranks), ranks.step),))])
        values: list[int] = []
        for value in ranks:
            values.append(value if type(value) is int else as_integer("a rank", value))
            if len(values) > MAX_WORLD_SIZE:
                raise InvalidMeshError(f"a rank list is limited to {MAX_WORLD_SIZE} ranks")
        _check_size(len(values))
        highest = _check_members(values)
        return Ranks(_encode(values), len(values), highest)

    @staticmethod
    def from_blocks(blocks: Sequence[Block] | Blocks) -> Ranks:
        """Accept any encoding. Its size is checked before anything is expanded."""
        if len(blocks) == 1 and (shape := _shape(blocks[0][1])):
            start, (axes, size, lowest, highest) = blocks[0][0], shape
            _check_bounds(start + lowest, start + highest)
            return Ranks(((start, axes),), size, start + highest)
        _check_size(count_ranks(blocks))
        return Ranks.of(_expand(blocks))

    @staticmethod
    def from_own_blocks(blocks: Blocks) -> Ranks:
        """Accept the blocks of another `Ranks`, such as a store has, without expanding them."""
        size = count_ranks(blocks)
        _check_size(size)
        own = pack((start, _intern(axes)) for start, axes in blocks)
        return Ranks(own, size, max(bounds(block)[1] for block in blocks))

    def shifted(self, shift: int) -> Ranks:
        """With `shift` added to each rank."""
        blocks = pack((start + shift, axes) for start, axes in self.blocks)
        lowest = min(bounds(block)[0] for block in blocks) if shift < 0 else 0
        _check_bounds(lowest, self.highest + shift)
        return Ranks(blocks, self.size, self.highest + shift)

    def sequence(self) -> Sequence[int]:
        """The ranks in order, as a `range` where that is possible."""
        start, axes = self.blocks[0]
        if len(self.blocks) == 1 and len(axes) == 1:
            count, stride = axes[0]
            return range(start, start + count * stride, stride)
        if self.size > _SHORT and self.is_regular:
            return StridedRanks(self.blocks[0])
        return _expand(self.blocks)

    @property
    def is_regular(self) -> bool:
        """If not, its `sequence` takes time and memory for each rank."""
        return len(self.blocks) == 1 and nest(self.blocks[0][1])

    def walk(self) -> Iterator[int]:
        """The ranks in order, each worked out only when it is asked for."""
        return _walk(self.blocks)

    def named(self) -> str:
        """As `name_ranks`, without spelling the list out."""
        return f"{'rank' if self.size == 1 else 'ranks'} {self}"

    def __str__(self) -> str:
        if len(self.blocks) == 1 and len(self.blocks[0][1]) == 1:
            return format_ranks(self.sequence())
        return _format_runs(_runs(self.walk()), self.size)


def as_integer(what: str, value: Any) -> int:
    """Accept Python's, NumPy's and torch's integers, and nothing that merely converts to one."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidMeshError(f"{what} must be an integer, not {quoted(value)}")


def count_ranks(blocks: Iterable[Block]) -> int:
    total = 0
    for _, axes in blocks:
        if len(axes) > _MAX_AXES or any(count < 1 for count, _ in axes):
            raise InvalidMeshError("a rank list has an empty block, or one nested too deeply")
        total += math.prod(count for count, _ in axes)
    return total


def format_ranks(ranks: Sequence[int], most: int = _PIECES_SHOWN) -> str:
    """Such as `0-3,8,10`, with at most `most` pieces."""
    if isinstance(ranks, range) and ranks.step == 1 and len(ranks) > 1:
        return f"{ranks[0]}-{ranks[-1]}"
    return _format_runs(_runs(ranks), len(ranks), most)


def format_ascending(ranks: Sequence[int]) -> str:
    """The same for distinct ranks in ascending order, of which it has to read only a few."""
    return _format_runs(_ascending_runs(ranks), len(ranks))


def _runs(ranks: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Each one's first rank and length. Along a run, a rank less its place stays the same."""
    place = 0
    for offset, run in itertools.groupby(map(operator.sub, ranks, itertools.count())):
        yield offset + place, (length := len(list(run)))
        place += length


def _ascending_runs(ranks: Sequence[int]) -> Iterator[tuple[int, int]]:
    place, places = 0, range(len(ranks))
    while place < len(ranks):
        end = bisect.bisect(places, ranks[place] - place, place, key=lambda at: ranks[at] - at)
        yield ranks[place], end - place
        place = end


def _format_runs(runs: Iterable[tuple[int, int]], size: int, most: int = _PIECES_SHOWN) -> str:
    pieces: list[str] = []
    rest = size
    for first, length in itertools.islice(runs, most):
        pieces.append(f"{first}-{first + length - 1}" if length > 1 else str(first))
        rest -= length
    return ",".join(pieces) + (f" and {rest} more" if rest else "")


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 3` or `ranks 0-3`."""
    return f"rank{'s' if len(ranks) != 1 else ''} {format_ranks(ranks)}"


def name_ascending(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) != 1 else ''} {format_ascending(ranks)}"


@functools.lru_cache(maxsize=256)  # All groups along one dim of a mesh have the same axes.
def _shape(axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], int, int, int] | None:
    """A block's folded axes, size and bounds, if it started at 0. None if it must be expanded."""
    size = count_ranks([(0, axes)])
    _check_size(size)
    folded = folded_axes(axes)
    return None if folded is None else (folded, size, *bounds((0, axes)))


def _check_size(size: int) -> None:
    if size == 0:
        raise InvalidMeshError("a rank list must not be empty")
    if size > MAX_WORLD_SIZE:
        raise InvalidMeshError(f"a rank list has {size} ranks; the limit is {MAX_WORLD_SIZE}")


def _check_bounds(lowest: int, highest: int) -> None:
    if lowest < 0:
        raise InvalidMeshError(f"rank {lowest} is negative")
    if highest >= MAX_WORLD_SIZE:
        raise InvalidMeshError(f"rank {highest} is past the limit of {MAX_WORLD_SIZE} ranks")


def _check_members(values: list[int]) -> int:
    """Returns the highest rank."""
    _check_bounds(min(values), highest := max(values))
    if len(set(values)) < len(values):
        repeated = next(rank for rank, count in Counter(values).items() if count > 1)
        raise InvalidMeshError(f"rank {repeated} appears more than once")
    return highest


def _expand(blocks: Iterable[Block]) -> list[int]:
    ranks: list[int] = []
    for start, axes in blocks:
        level = [start]
        for count, stride in axes:
            level = [base + i * stride for base in level for i in range(count)]
        ranks += level
    return ranks


def _walk(blocks: Iterable[Block]) -> Iterator[int]:
    for start, axes in blocks:
        if len(axes) == 1:
            count, stride = axes[0]
            yield from range(start, start + count * stride, stride)
        elif axes:
            (count, stride), *inner = axes
            yield from _walk((start + at * stride, tuple(inner)) for at in range(count))
        else:
            yield start


def _encode(values: list[int]) -> Blocks:
    count, blocks = len(values), pack(_fold((value, ()) for value in values))
    while len(blocks) < count:
        count, blocks = len(blocks), pack(_fold(blocks))
    return blocks


def _fold(blocks: Iterable[Block]) -> Iterator[Block]:
    """Merge each run of evenly spaced blocks of one shape into a block with one more axis."""
    rest = iter(blocks)
    (start, axes), count, stride = next(rest), 1, 0
    for following, its_axes in rest:
        if count == 1:
            stride = following - start
        if following == start + count * stride and its_axes == axes:
            count += 1
        else:
            yield start, ((count, stride), *axes) if count > 1 else axes
            start, axes, count = following, its_axes, 1
    yield start, ((count, stride), *axes) if count > 1 else axes
