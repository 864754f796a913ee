"""Paths at the user's storage: an absolute path if it is local, and otherwise a whole URL."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

SCHEME = "meshkeeper://"
MARKER = ".metadata"
"""torch writes this file last, so a folder that has it is a whole checkpoint."""
STAGING_PREFIX = ".meshkeeper-"
"""Begins the name of a folder in which agents prepare files. Listings leave it out."""

_PART = re.compile(r".*\.distcp|(__\d+)?\.metadata(\.tmp)?", re.DOTALL)


def normal(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path).removeprefix(SCHEME).removeprefix("file://")
    if is_local(text):
        return "/" + os.path.abspath(os.path.expanduser(text)).lstrip("/")
    protocol, _, rest = text.partition("://")
    return f"{protocol}://{rest.rstrip('/')}"


def is_local(path: str) -> bool:
    return not re.match(r"[\w+.:-]+://", path)


def storage(path: str) -> Any:
    """The file system that `path` is on. Others write there too, so no listing may be cached."""
    if is_local(path):
        return LocalFileSystem()
    files = url_to_fs(path)[0]
    files.invalidate_cache()
    return files


def name(path: str) -> str:
    return path.rpartition("/")[2]


def parent(path: str) -> str:
    """The top of a storage is its own parent."""
    above = path.rpartition("/")[0]
    return path if above.endswith((":/", "://")) and not is_local(path) else above or "/"


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def lineage(path: str) -> Iterator[str]:
    """The path itself, and then each folder above it."""
    yield path
    while (above := parent(path)) != path:
        yield (path := above)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(join(folder, ""))


def below(folder: str, path: str) -> list[str]:
    """The names that lead from a folder to a path within it."""
    return path.removeprefix(join(folder, "")).split("/")


def is_part(path: str) -> bool:
    """Whether torch.distributed.checkpoint gives its files such a name."""
    return bool(_PART.fullmatch(name(path)))


def series(path: str) -> str:
    """What `step-10` and `step-20` have in common."""
    return re.sub(r"\d+", "#", path)


def stamp(path: str) -> str:
    """Changes whenever the file does. Empty if there is none."""
    try:
        info = storage(path).info(path)
    except OSError:
        return ""
    telling = ("size", "mtime", "created", "etag", "lastmodified", "last_modified", "generation")
    keys = ("size", "mtime") if is_local(path) else telling
    return repr(sorted((key, str(value)) for key, value in info.items() if key.lower() in keys))


def has_stamp(path: str, expected: str) -> bool:
    """NFS may answer from a cache that predates another host's write. Opening renews that."""
    if stamp(path) == expected:
        return True
    for each in reversed(list(lineage(path))) if is_local(path) else ():
        with suppress(OSError):
            os.close(os.open(each, os.O_RDONLY | os.O_NONBLOCK))
    return stamp(path) == expected
