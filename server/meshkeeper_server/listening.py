"""Addresses to listen on."""

from __future__ import annotations

import re

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.text import quoted

_HOST_PORT = re.compile(r"([A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")


def split_address(flag: str, address: str) -> tuple[str, int]:
    """The host, as written, and the port. No host means every interface; port 0, any free one."""
    match = _HOST_PORT.fullmatch(address.strip())
    if not match or int(match[2]) > 65535:
        raise InvalidConfigError(f"{flag} {quoted(address)} is not HOST:PORT")
    return match[1] or "0.0.0.0", int(match[2])
