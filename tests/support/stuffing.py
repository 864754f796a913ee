"""Blows up one field of a message, in ways that no client would but that protobuf accepts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_UNKNOWN_FIELD = 1999
_VARINT, _LENGTH_PREFIXED, _GROUP_START, _GROUP_END = 0, 2, 3, 4


@dataclass(frozen=True)
class Stuffing:
    path: tuple[str, ...]
    """The fields that lead to a part of the message. Of a list, the last item is meant."""
    number: int
    """The field that is added to that part."""
    way: str

    def __str__(self) -> str:
        return f"{self.way} in field {self.number} of {'.'.join(self.path) or 'the message'}"

    def encode(self, message: Any, size: int) -> bytes:
        """The message, with about `size` bytes more."""
        return _with(message, self.path, self._filling(size))

    def _filling(self, size: int) -> bytes:
        match self.way:
            case "one long value":
                return _field(self.number, b"a" * size)
            case "a long group":  # As proto2 has them.
                inside = _fill(_tag(1, _VARINT) + b"\1", size)
                return _tag(self.number, _GROUP_START) + inside + _tag(self.number, _GROUP_END)
            case "many numbers":
                return _fill(_tag(self.number, _VARINT) + b"\1", size)
            case _:
                return _fill(_field(self.number, b""), size)


def stuffings(message: Any, path: tuple[str, ...] = ()) -> Iterator[Stuffing]:
    """For each field of the message and of the parts that it has."""
    for number in (*message.DESCRIPTOR.fields_by_number, _UNKNOWN_FIELD):
        for way in ("one long value", "a long group", "many numbers", "many empty values"):
            yield Stuffing(path, number, way)
    for field, value in message.ListFields():
        if field.message_type:
            yield from stuffings(value[-1] if field.is_repeated else value, (*path, field.name))


def _with(message: Any, path: tuple[str, ...], filling: bytes) -> bytes:
    if not path:
        return bytes(message.SerializeToString()) + filling
    rest, field = type(message)(), message.DESCRIPTOR.fields_by_name[path[0]]
    rest.CopyFrom(message)
    part = getattr(message, field.name)
    if field.is_repeated:
        part = part[-1]
        del getattr(rest, field.name)[-1]
    else:
        rest.ClearField(field.name)
    return bytes(rest.SerializeToString()) + _field(field.number, _with(part, path[1:], filling))


def _fill(unit: bytes, size: int) -> bytes:
    return unit * (size // len(unit))


def _field(number: int, value: bytes) -> bytes:
    return _tag(number, _LENGTH_PREFIXED) + _varint(len(value)) + value


def _tag(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
