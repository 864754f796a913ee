"""The entries of a state, their checksums, and which of them differ between two ranks.

An entry is a value under the state's nested dicts, named by its path of keys. A dict whose keys
differ between two ranks is one entry.

Equal values need not have equal pickles: a set's order changes from process to process, and a
pickle records which strings are one object. So a checksum is made from the parts of a value.
"""

from __future__ import annotations

import collections
import marshal
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy
from xxhash import xxh3_64_intdigest

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.model.text import printable

from .snapshot import Outline, StoredTensor, name_path

KeyPath: TypeAlias = tuple[Any, ...]
Checksums: TypeAlias = "dict[object, Checksums] | int | None"
"""A state's nested dicts, with a checksum in place of each entry, or None where ranks differ."""

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_BATCH_NORM_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})
# The key under which a dict's attributes are compared. No state can have this key.
_ATTRIBUTES = ...
# Later versions of marshal record which objects are one, as pickle does.
_MARSHAL_BY_VALUE = 2
_NAMES_SHOWN = 10


def checksums_of(outline: Outline) -> Checksums:
    """Those of the tensors must have been taken."""
    try:
        return _Walk().checksums(outline.skeleton())
    except (pickle.PickleError, AttributeError, TypeError, RecursionError) as error:
        raise InvalidConfigError(
            f"the state can't be read back from its copy: {printable(str(error))}"
        ) from error


class _Walk:
    def __init__(self) -> None:
        self._visited: dict[int, Checksums] = {}

    def checksums(self, value: Any) -> Checksums:
        if type(value) is StoredTensor:
            return value.checksum
        if type(value) in _ATOMS:
            return _hash(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = 0  # A container may contain itself.
            self._visited[id(value)] = self._of_compound(value)
        return self._visited[id(value)]

    def _of_compound(self, value: Any) -> Checksums:
        if isinstance(value, dict):
            return self._of_dict(value)
        if type(value) in (list, tuple) and _ATOMS.issuperset(map(type, value)):
            return _hash(value)
        if isinstance(value, list | tuple | collections.deque):
            return _hash((type(value).__name__, self._each(value)))
        if isinstance(value, set | frozenset):
            return _hash(sorted(self._each(value)))
        if type(value) is numpy.ndarray and not value.dtype.hasobject:
            return _hash((str(value.dtype), value.shape, xxh3_64_intdigest(value.tobytes())))
        return xxh3_64_intdigest(pickle.dumps(value))

    def _of_dict(self, value: dict[object, object]) -> Checksums:
        if StoredTensor in map(type, value):  # A tensor can't name an entry on another rank.
            return _hash((self._each(value), self._each(value.values())))
        parts = {
            key: 0 if _is_batch_norm_statistic(key, part) else self.checksums(part)
            for key, part in value.items()
        }
        if attributes := getattr(value, "__dict__", None):
            parts[_ATTRIBUTES] = total(self.checksums(attributes))
        return parts

    def _each(self, values: Iterable[object]) -> list[int]:
        return [total(self.checksums(value)) for value in values]


def _is_batch_norm_statistic(key: object, value: object) -> bool:
    """Replicas' statistics drift apart in any job, and torch treats one replica's as everyone's."""
    return (
        isinstance(key, str)
        and key.rpartition(".")[2] in _BATCH_NORM_STATISTICS
        and type(value) is StoredTensor
    )


def _hash(value: Any) -> int:
    return xxh3_64_intdigest(marshal.dumps(value, _MARSHAL_BY_VALUE))


def total(checksums: Checksums) -> int:
    """One checksum for all of these. The order of a dict's keys doesn't count."""
    if isinstance(checksums, dict):
        return _hash(sorted([(repr(key), total(part)) for key, part in checksums.items()]))
    return checksums or 0


def in_common(mine: Checksums, theirs: Checksums) -> Checksums:
    """The checksums, with None for each entry that differs."""
    if mine == theirs:
        return mine
    if (
        isinstance(mine, dict)
        and isinstance(theirs, dict)
        and mine.keys() == theirs.keys()
        and mine.get(_ATTRIBUTES) == theirs.get(_ATTRIBUTES)
    ):
        return {key: in_common(part, theirs[key]) for key, part in mine.items()}
    return None


def differing(checksums: Checksums, path: KeyPath = ()) -> Iterator[KeyPath]:
    if checksums is None:
        yield path
    elif isinstance(checksums, dict):
        for key, part in checksums.items():
            yield from differing(part, (*path, key))


def has(checksums: Checksums, path: KeyPath) -> bool:
    for key in path:
        if not isinstance(checksums, dict) or key not in checksums:
            return False
        checksums = checksums[key]
    return True


def get(state: Any, path: KeyPath) -> Any:
    for key in path:
        state = state[key]
    return state


def put(state: Any, path: KeyPath, value: object) -> Any:
    """Returns the state, which is `value` itself if the path is empty."""
    if not path:
        return value
    get(state, path[:-1])[path[-1]] = value
    return state


def only(state: Any, paths: Sequence[KeyPath]) -> Any:
    """Nested dicts with just these entries of the state."""
    chosen: dict[object, Any] = {}
    for path in paths:
        if not path:
            return state
        parent = chosen
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = get(state, path)
    return chosen


def name_all(paths: Sequence[KeyPath]) -> str:
    """For a message. Each top-level key is named before any is named twice."""
    seen: collections.Counter[KeyPath] = collections.Counter()

    def turn(path: KeyPath) -> int:
        seen[path[:1]] += 1
        return seen[path[:1]]

    names = ", ".join(map(name_path, sorted(paths, key=turn)[:_NAMES_SHOWN]))
    more = len(paths) - _NAMES_SHOWN
    return f"{names} and {more} more" if more > 0 else names
