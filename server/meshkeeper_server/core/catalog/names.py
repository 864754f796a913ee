"""Finds what a misspelt name may have meant, at a cost that doesn't grow with the store."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import islice

_MOST_SEEN = 20_000
_MOST_COMPARED = 32


def nearest(name: str, known: Iterable[str]) -> list[str]:
    """Comparing two names takes far longer than a look at their ends, so that comes first."""
    candidates = list(islice(known, _MOST_SEEN))
    if len(candidates) > _MOST_COMPARED:
        starts = _narrow(name, candidates)
        ends = _narrow(name[::-1], [candidate[::-1] for candidate in candidates])
        candidates = list({*starts, *(end[::-1] for end in ends)})
    return difflib.get_close_matches(name, candidates, n=3, cutoff=0.5)


def _narrow(name: str, candidates: list[str]) -> list[str]:
    """Some of those that start most as `name` does."""
    shortest, longest = 0, len(name)
    while shortest < longest:
        length = (shortest + longest + 1) // 2
        start = name[:length]
        if alike := [candidate for candidate in candidates if candidate.startswith(start)]:
            shortest, candidates = length, alike
        else:
            longest = length - 1
    return candidates[: _MOST_COMPARED // 2]
