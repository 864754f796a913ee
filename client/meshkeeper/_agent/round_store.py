"""The store on node rank 0, through which a round's workers find each other."""

from __future__ import annotations

import threading
from concurrent.futures import Future

from torch.distributed import TCPStore

from meshkeeper_proto.errors import InvalidConfigError

from .._runtime import tcp_store

_FOREVER = 365 * 24 * 3600.0


class RoundStore:
    def __init__(self, host: str, port: int) -> None:
        """`port` is 0 for any that is free."""
        self._host, self._port = host, port
        self._store: TCPStore | None = None

    def open(self) -> str:
        """Replace the last round's store, and return the new one's address."""
        self.close()
        try:
            self._store, address = tcp_store.open_store(_FOREVER, self._host, self._port)
        except RuntimeError as error:
            raise InvalidConfigError(f"--master-port {self._port} can't be used: {error}") from None
        return address

    def has_guests(self) -> bool:
        return self._store is not None and tcp_store.has_guests(self._store.port)

    def close(self) -> None:
        self._store = None


def dial(address: str, timeout: float) -> TCPStore:
    host, _, port = address.rpartition(":")
    return tcp_store.dial(host, int(port), timeout)


def meet(address: str, purpose: str, nodes: int, arrives: bool = True) -> Future[None]:
    """Completes once all of a round's nodes have arrived.

    A store whose host is frozen ignores its timeout, so the wait is on a thread of its own.
    """
    outcome: Future[None] = Future()

    def wait() -> None:
        try:
            if arrives:
                tcp_store.barrier(dial(address, _FOREVER), f"meshkeeper/{purpose}", nodes)
            else:
                dial(address, _FOREVER).wait([f"meshkeeper/{purpose}/open"])
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=wait, name=f"meshkeeper-{purpose}", daemon=True).start()
    return outcome
