"""A mesh drawn as a grid of ranks."""

from __future__ import annotations

import math

from meshkeeper_proto.model.mesh import Mesh

from .tables import table

_MOST_ROWS = 16
_MOST_COLUMNS = 12
_GAP = "..."


def draw(mesh: Mesh) -> str:
    """A fitted mesh, with its last dim across and every other dim down."""
    assert mesh.ranks is not None
    layout = mesh.ranks.sequence()
    *outer, across = [name or f"dim{at}" for at, name in enumerate(mesh.dim_names)]
    *heights, width = mesh.shape
    columns = _shown(width, _MOST_COLUMNS)
    rows = [[*("" for _ in outer), *(_GAP if c is None else f"{across}={c}" for c in columns)]]
    for row in _shown(math.prod(heights), _MOST_ROWS):
        if row is None:
            rows.append([_GAP] * len(rows[0]))
            continue
        place = [
            f"{name}={row // math.prod(heights[at + 1 :]) % heights[at]}"
            for at, name in enumerate(outer)
        ]
        rows.append(place + [_GAP if c is None else str(layout[row * width + c]) for c in columns])
    return table(rows, right_from=len(outer))


def _shown(count: int, most: int) -> list[int | None]:
    """The indices to draw, with None for those left out."""
    if count <= most:
        return list(range(count))
    return [*range(most - 4), None, count - 2, count - 1]
