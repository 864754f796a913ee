"""What the coordinator needs of a store: atomic writes of opaque values, and a right to write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

FORMAT_VERSION = 3
"""The version of the layout in `leader/records.py`. A store of a newer version is refused.

Each version has only added kinds of keys, so the earlier ones open as they are.
"""


class StoreError(Exception):
    """The store can't be used. From `commit`, it means that nothing was written."""


class LeadershipLostError(StoreError):
    """This coordinator may no longer write. Only a new term can tell if a last write landed."""


@dataclass(frozen=True)
class Batch:
    drop: tuple[str, ...] = ()
    """Key prefixes to delete, before the puts."""
    put: Mapping[str, bytes] = field(default_factory=dict)
    """The values to write. There may be any number, of any size."""


class Store(Protocol):
    async def campaign(self, advertise: str) -> None:
        """Return once this coordinator is the only writer. Starts a new term each time."""

    async def deposed(self) -> None:
        """Return once the term is over."""

    def leading(self) -> bool:
        """Whether the term still runs. After a freeze, this knows before `deposed` returns."""

    def problem(self) -> str:
        """What keeps this coordinator from leading or finding the leader, or ""."""

    def leader(self) -> str:
        """The advertised address of another coordinator that is known to lead, or ""."""

    def note_redirect(self) -> None:
        """A client was sent on to `leader()`."""

    async def give_way(self) -> None:
        """End the term if clients keep coming to a standby, which then leads."""

    async def load(self, prefix: str = "") -> dict[str, bytes]:
        """Every committed value whose key starts with `prefix`. Needs a term."""

    async def commit(self, batch: Batch) -> None:
        """Write all of the batch durably, or none of it. One commit runs at a time."""

    async def close(self) -> None:
        """Hand leadership over at once, and free everything."""
