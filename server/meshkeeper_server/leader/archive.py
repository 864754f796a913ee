"""The file that `export` writes and `import` reads: a store's keys and values, as JSON lines."""

from __future__ import annotations

import base64
import hashlib
import io
import json
from collections.abc import Mapping
from itertools import chain

from meshkeeper_proto.errors import InvalidConfigError

from ..store.base import FORMAT_VERSION

_MAGIC = "meshkeeper_archive"


def write(values: Mapping[str, bytes]) -> bytes:
    entries = ({"key": k, "value": base64.b64encode(values[k]).decode()} for k in sorted(values))
    lines = chain([{_MAGIC: FORMAT_VERSION}], entries, [{"sha256": _checksum(values)}])
    return b"".join(f"{json.dumps(line)}\n".encode() for line in lines)


def read(data: bytes) -> dict[str, bytes]:
    lines = (line for line in io.BytesIO(data) if line.strip())
    _check_header(next(lines, b""))
    values: dict[str, bytes] = {}
    try:
        for line in lines:
            entry = json.loads(line)
            if "sha256" in entry:
                if entry["sha256"] != _checksum(values) or next(lines, None):
                    break
                return values
            values[entry["key"]] = base64.b64decode(entry["value"], validate=True)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise InvalidConfigError("the archive is cut short or damaged")


def _check_header(line: bytes) -> None:
    try:
        version = json.loads(line[:100])[_MAGIC]
        is_newer = version > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise InvalidConfigError("this is no archive from `meshkeeper export`") from None
    if is_newer:
        raise InvalidConfigError(
            f"the archive has format {version}, and this coordinator reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )


def _checksum(values: Mapping[str, bytes]) -> str:
    total = hashlib.sha256()
    for key in sorted(values):
        total.update(hashlib.sha256(key.encode()).digest() + hashlib.sha256(values[key]).digest())
    return total.hexdigest()
