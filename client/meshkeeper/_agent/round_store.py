"""The store on node rank 0, through which a round's workers find each other."""

from __future__ import annotations

import ipaddress
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress

from torch.distributed import TCPStore

from meshkeeper_proto.errors import InvalidConfigError

from .._arguments.variables import variable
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


def reachable_host(coordinators: tuple[str, ...]) -> str:
    """This node's address for its peers.

    Host names often don't resolve, or resolve to loopback. But all nodes reach the coordinator, so
    the address from which this one does is likely to be on a network that they share.
    """
    if chosen := variable("MESHKEEPER_HOST"):
        return chosen.strip("[]")
    remote = [address.rpartition(":")[0].strip("[]") for address in coordinators]
    found = [*map(_source_for, filter("unix".__ne__, remote)), _source_for(socket.gethostname())]
    usable = [address for address in found if address]
    if routable := [a for a in usable if not ipaddress.ip_address(a).is_loopback]:
        return routable[0]
    # Debian maps a host's own name to loopback, while its peers know the real address.
    if any(host.partition(".")[0] == socket.gethostname().partition(".")[0] for host in remote):
        return socket.gethostname()
    return usable[0] if usable else "127.0.0.1"


def is_own_address(host: str) -> bool:
    with suppress(OSError, UnicodeError):
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
        return True
    return False


def _source_for(host: str) -> str:
    """The address from which this host would reach another. Connecting for UDP sends nothing."""
    with suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return ""
