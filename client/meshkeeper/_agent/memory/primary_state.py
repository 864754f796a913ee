"""What the parts of a primary share: its term, its nodes, the catalog, and who holds what."""

from __future__ import annotations

import errno
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...checkpoint import _wire as wire
from .catalog import Catalog, CatalogRecord


class MemoryPeer(NamedTuple):
    address: str
    host: str


@dataclass(frozen=True, slots=True)
class AgentContext:
    """What a node's memory needs of its agent."""

    job: str
    say: Callable[[str], None]
    is_latest_round: Callable[[int], bool]
    """By the coordinator's word. False in doubt."""


def term_of(round_number: int, takeover: int = 0, position: int = 0) -> str:
    """Terms are compared as text. `position` keeps two nodes from choosing the same."""
    return f"{round_number:010}.{takeover:05}.{position:05}"


def round_of(term: str) -> int:
    return int(term.partition(".")[0] or 0)


def superseded_by(term: str) -> OSError:
    return OSError(errno.ECANCELED, "a later round of the job has taken over", term)


def later_term_in(error: OSError) -> str:
    return str(error.filename) if error.errno == errno.ECANCELED else ""


def public_name(key: str) -> str:
    """A launch's key admits to its agents, so storage and strangers see only this."""
    return hashlib.sha256(key.encode()).hexdigest()[:12]


@dataclass(eq=False, slots=True)
class PrimaryState:
    key: str
    term: str
    own: MemoryPeer
    peers: list[MemoryPeer]
    """All nodes, including this one."""
    context: AgentContext
    catalog: Catalog
    holders: dict[str, list[str]] = field(default_factory=dict)
    """By blob: the addresses of the nodes that have it."""
    leaving: set[str] = field(default_factory=set)
    silent: set[str] = field(default_factory=set)
    in_use: list[CatalogRecord] = field(default_factory=list)
    """What is being written to storage, and so must stay although it is deleted meanwhile."""
    changed: threading.Condition = field(default_factory=threading.Condition)
    """Guards all of the above. No I/O happens while it is held."""
    on_change: Callable[[], None] = lambda: None
    is_closed: bool = False

    def call(self, address: str, operation: str, **arguments: Any) -> Any:
        try:
            result = wire.call(address, operation, key=self.key, term=self.term, **arguments)
        except wire.Unreachable:
            with self.changed:
                self.silent.add(address)
            raise
        except OSError as error:
            if later_term_in(error):
                self.close()
            raise
        with self.changed:
            self.silent.discard(address)
        return result

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.on_change()


def in_background(name: str, work: Callable[..., object], *arguments: object) -> None:
    """A frozen peer or storage must not keep the agent from exiting, as an executor would."""
    threading.Thread(target=work, args=arguments, name=f"meshkeeper-{name}", daemon=True).start()
