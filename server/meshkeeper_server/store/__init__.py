"""The stores, and how `--store` names them."""

from __future__ import annotations

import os
from pathlib import Path

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.text import quoted

from .base import Batch, LeadershipLostError, Store, StoreError
from .sqlite import SqliteStore

__all__ = ["Batch", "LeadershipLostError", "Store", "StoreError", "open_store"]


def open_store(url: str) -> Store:
    """Open `sqlite:PATH`."""
    scheme, _, rest = url.partition(":")
    if scheme == "sqlite" and rest == ":memory:":
        raise InvalidConfigError("--store needs a file: a store in memory would lose its tags")
    if scheme == "sqlite" and rest:
        return SqliteStore(Path(os.path.abspath(os.path.expanduser(rest))))
    raise InvalidConfigError(
        f"--store {quoted(url)} is neither sqlite:PATH nor etcd://HOST:PORT,HOST:PORT[/PREFIX]"
    )
