"""Parses a message of many megabytes without keeping the GIL for long.

protobuf parses in one call, which for 32 MiB stops every thread for a third of a second. But an
encoded message may be cut between any two fields and merged part by part, with the same result.
So this finds the cuts, and leaves all the rest to protobuf.
"""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.limits import MAX_WORLD_SIZE

Parsed = TypeVar("Parsed", bound=Message)

PIECE_BYTES = 64 << 10
"""The event loop may wait for a piece each time that it needs the GIL, dozens of times a call."""
_LONGEST_VALUE = 64 << 10
_MOST_FIELDS = 2 * MAX_WORLD_SIZE
_SHORTENED = ("exception", "stack", "reason", "site", "host")
"""Free texts, of which only the first few hundred characters are ever kept."""

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""By wire type."""


def parse_in_pieces(kind: type[Parsed], data: bytes) -> tuple[Parsed, list[Any]]:
    """The message, and those of its fields that are longer than a piece.

    Long bytes are left out of the message, and are given as a view.
    """
    message = kind()
    return message, _merge(message, memoryview(data))


def _merge(message: Any, data: memoryview) -> list[Any]:
    long_parts: list[Any] = []
    merged = at = fields = 0
    while len(data) - merged > PIECE_BYTES and at < len(data):
        if (fields := fields + 1) > _MOST_FIELDS:
            raise InvalidMeshError(
                f"a {message.DESCRIPTOR.name} has over {_MOST_FIELDS} items, past any limit"
            )
        tag, value_at = _varint(data, at)
        if tag & 7 == _LENGTH_PREFIXED:
            length, value_at = _varint(data, value_at)
            end = value_at + length
        elif tag & 7 == _VARINT:
            end = _varint(data, value_at)[1]
        elif tag & 7 in _FIXED_BYTES:
            end = value_at + _FIXED_BYTES[tag & 7]
        else:
            raise DecodeError("no field of ours has this wire type")
        if end > len(data):
            raise DecodeError("a field has no end")
        is_long = end - value_at > PIECE_BYTES
        field = message.DESCRIPTOR.fields_by_number.get(tag >> 3) if is_long else None
        if field and field.message_type:
            _merge_piece(message, data[merged:at])
            part = getattr(message, field.name)
            long_parts.append(part if isinstance(part, Message) else part.add())
            _merge(long_parts[-1], data[value_at:end])
            merged = end
        elif end - value_at > _LONGEST_VALUE:
            _merge_piece(message, data[merged:at])
            if field and field.type == field.TYPE_BYTES:
                long_parts.append(data[value_at:end])
            elif field:
                _merge_value(message, field, data[value_at:end])
            merged = end
        elif end - merged > PIECE_BYTES:
            _merge_piece(message, data[merged:end])
            merged = end
        at = end
    _merge_piece(message, data[merged:])
    return long_parts


def _merge_piece(message: Any, data: memoryview) -> None:
    """Without unknown fields, which each later encoding of the message would have to copy."""
    piece = type(message)()
    piece.MergeFromString(data)
    piece.DiscardUnknownFields()
    message.MergeFrom(piece)


def _merge_value(message: Any, field: Any, data: memoryview) -> None:
    """One that can't be cut and merged. Each copy of it would keep the GIL for long."""
    if field.name not in _SHORTENED:
        raise InvalidMeshError(f"a message has {len(data)} bytes of {field.name}, past any limit")
    text = str(data[:_LONGEST_VALUE], "utf-8", "ignore")
    message.MergeFrom(type(message)(**{field.name: [text] if field.name == "stack" else text}))


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError("a number has no end")
