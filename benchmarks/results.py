"""Figures, how they compare with their goals, and the table that shows them."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

_ENOUGH_FOR_QUARTILES = 10


@dataclass(frozen=True, slots=True)
class Figure:
    samples: Sequence[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> tuple[float, float]:
        """The quartiles, or for a few samples the lowest and the highest."""
        if len(self.samples) < _ENOUGH_FOR_QUARTILES:
            return min(self.samples), max(self.samples)
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return low, high

    def __str__(self) -> str:
        unit, scale = self.unit, 1.0
        if unit == "s" and self.median < 1:
            unit, scale = ("ms", 1e3) if self.median >= 1e-3 else ("µs", 1e6)
        median, low, high = (_number(value * scale) for value in (self.median, *self.spread))
        return f"{median} {unit}" + (f" ({low} to {high})" if len(self.samples) > 1 else "")


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    ours: Figure
    against: str = ""
    theirs: Figure | None = None
    limit: float | None = None
    """The goal: the most that the ratio may be, or without `theirs` our median."""

    @property
    def ratio(self) -> float | None:
        if self.theirs is None or self.theirs.median <= 0:
            return None
        return self.ours.median / self.theirs.median

    @property
    def met(self) -> bool | None:
        if self.limit is None:
            return None
        return self.ours.median <= self.limit * (self.theirs.median if self.theirs else 1)

    def cells(self) -> list[str]:
        goal = ""
        if self.limit is not None:
            most = _times(self.limit) if self.theirs else Figure([self.limit], self.ours.unit)
            goal = f"at most {most}: {'met' if self.met else '**missed**'}"
        theirs = f"{self.against}: {self.theirs}" if self.theirs else ""
        return [self.work, str(self.ours), theirs, _times(self.ratio) if self.ratio else "", goal]


def table(rows: Sequence[Row]) -> str:
    lines = [["work", "Meshkeeper", "against", "ratio", "goal"], ["---"] * 5]
    lines += [row.cells() for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def interleaved(contenders: Sequence[Item], repeats: int) -> Iterator[Item]:
    """Each in turn, and every round with another one first, so that drift favours none."""
    for turn in range(repeats):
        first = turn % len(contenders)
        yield from (*contenders[first:], *contenders[:first])


def _times(ratio: float) -> str:
    return f"1/{_number(1 / ratio)}" if ratio < 0.1 else _number(ratio)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
