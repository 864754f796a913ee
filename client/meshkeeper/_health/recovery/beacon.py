"""A port on each worker, at which its peers can tell whether it runs, is frozen or is dead.

The kernel accepts a connection even for a frozen process, so the proof of life is that the worker
hangs up in turn. An empty TCPStore does that on a thread of C++, whoever holds the GIL.
"""

from __future__ import annotations

import enum
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

from torch.distributed import TCPStore

from ..._arguments import settings

_ANSWER_SECONDS = 2.0

_descriptors: set[int] = set()


class Sign(enum.Enum):
    ALIVE = enum.auto()
    DEAD = enum.auto()
    SILENT = enum.auto()
    """Frozen, or out of reach."""


class Beacon:
    def __init__(self, host: str) -> None:
        self.address = ""
        """Empty if the host has no address of its own to listen at."""
        self._store: TCPStore | None = None
        self._descriptor = -1
        if listener := _listen(host):
            host, port = listener.getsockname()[:2]
            self._descriptor = listener.detach()
            limit = timedelta(seconds=settings.DEFAULT_TIMEOUT)
            self._store = TCPStore(
                host, port, None, True, limit, False, master_listen_fd=self._descriptor
            )
            _descriptors.add(self._descriptor)
            self.address = f"{host}:{port}"

    def close(self) -> None:
        _descriptors.discard(self._descriptor)
        self._store, self._descriptor = None, -1


def look_at(address: str) -> Sign:
    host, _, port = address.rpartition(":")
    for _ in range(2):
        try:
            with socket.create_connection((host, int(port)), _ANSWER_SECONDS) as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
            return Sign.ALIVE
        except ConnectionRefusedError:
            return Sign.DEAD
        except (TimeoutError, ValueError, OverflowError):
            break
        except OSError:  # A process that is just dying resets the connection.
            continue
    return Sign.SILENT


def look_at_all(addresses: Sequence[str]) -> list[Sign]:
    with ThreadPoolExecutor(len(addresses)) as pool:
        return list(pool.map(look_at, addresses))


def _listen(host: str) -> socket.socket | None:
    """Only at an address that is this host's: a refusal from any other would pass for a death."""
    for name in filter(None, (host, socket.gethostname())):
        with suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(name.strip("[]"), 0, type=socket.SOCK_STREAM)
            for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
                # Other hosts can't dial a link-local address, and 0.0.0.0 would be their own.
                if not str(address[0]).startswith(("fe80:", "0.")) and address[0] != "::":
                    with suppress(OSError):
                        return socket.create_server(address, family=family)
    return None


def _close_in_child() -> None:
    """A DataLoader's worker would keep its dead parent's port open."""
    while _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)
