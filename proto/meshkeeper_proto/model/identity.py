"""What makes two process groups the same, and the tag that is derived from it."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import InvalidMeshError
from ..limits import MAX_OPTIONS_LENGTH
from .ranks import Ranks
from .text import check_label, printable, quoted

_WORD = r"[a-z0-9_.+-]+"
_BACKEND = re.compile(rf"{_WORD}|{_WORD}:{_WORD}(,{_WORD}:{_WORD})*")


@dataclass(frozen=True, slots=True)
class Identity:
    ranks: Ranks = field(compare=False)
    backend: str = field(compare=False)
    options: str = field(default="", compare=False)
    lane: str = field(default="", compare=False)
    key: str = field(init=False)
    """The derived tag. It stands for the identity in tables and messages."""

    def __post_init__(self) -> None:
        check_label("the lane", self.lane)
        _check_backend_and_options(check_label("the backend", self.backend), self.options)
        # Saved DTensors and compile caches contain tags: this derivation must never change.
        digest = hashlib.sha256(f"{self.backend}\0{self.options}\0{self.lane}\0".encode())
        digest.update(struct.pack(f"<{self.ranks.size}I", *self.ranks.sequence()))
        object.__setattr__(self, "key", "mk-" + digest.hexdigest()[:24])

    def __str__(self) -> str:
        details = [self.backend]
        if self.options:
            details.append(f"options {printable(self.options)}")
        if self.lane:
            details.append(f"lane {self.lane!r}")
        return f"the group of {self.ranks.named()} ({', '.join(details)})"


@functools.lru_cache(maxsize=64)
def _check_backend_and_options(backend: str, options: str) -> None:
    check_backend(backend)
    check_options(options)


def backend_name(by_device: Mapping[str, str]) -> str:
    """One spelling for a device-to-backend map: `gloo`, or `cpu:gloo,cuda:nccl`."""
    backends = set(by_device.values())
    if len(backends) == 1:
        return str(backends.pop())
    return ",".join(f"{device}:{backend}" for device, backend in sorted(by_device.items()))


def check_backend(backend: object) -> str:
    text = check_label("the backend", backend)
    if not _BACKEND.fullmatch(text):
        raise InvalidMeshError(
            f"{quoted(text)} is no backend: write one such as 'nccl' or 'cpu:gloo,cuda:nccl'"
        )
    return text


def encode_options(options: Mapping[str, object]) -> str:
    """One spelling for backend options: flat JSON with sorted keys, or "" for none."""
    for name, value in options.items():
        check_label("an option's name", name)
        if not isinstance(value, bool | int | float | str):
            raise InvalidMeshError(
                f"option {quoted(name)} must be a number, a string or a boolean, "
                f"not {quoted(value)}"
            )
    try:
        text = json.dumps(dict(options), sort_keys=True, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise InvalidMeshError("an option must be a finite number") from None
    _check_options_length(text)
    return text if options else ""


def decode_options(text: str) -> dict[str, object]:
    return dict(json.loads(text)) if text else {}


def check_options(text: str) -> None:
    if not text:
        return
    _check_options_length(text)
    try:
        if encode_options(decode_options(text)) == text:
            return
    except (ValueError, TypeError, RecursionError):
        pass
    raise InvalidMeshError(f"the options {quoted(text)} are not flat JSON with sorted keys")


def _check_options_length(text: str) -> None:
    if len(text) > MAX_OPTIONS_LENGTH:
        raise InvalidMeshError(
            f"the options take {len(text)} characters; the limit is {MAX_OPTIONS_LENGTH}"
        )
