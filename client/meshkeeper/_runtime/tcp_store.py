"""The TCPStore on rank 0, over which the clients build a default group of their own."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Container
from contextlib import suppress
from datetime import timedelta

import psutil
from torch.distributed import Store, TCPStore

from meshkeeper_proto.errors import InvalidConfigError, RankLostError

from .._arguments import settings
from .._arguments.variables import variable
from .addresses import HOST, is_address, is_loopback

_REACH_SECONDS = 5.0
_LINGER_SECONDS = 5.0
_lingering: list[threading.Thread] = []


class Host:
    """Rank 0's stores. It alone refers to them, so that it can close them."""

    def __init__(self, own_address: str, was_rank_0: bool = True) -> None:
        # MASTER_ADDR is only the address of the worker that was launched as rank 0. In a per-node
        # launch, it only serves the node's own torchrun.
        is_master = was_rank_0 and not variable(HOST) and not settings.per_node_launch()
        self._address = (variable("MASTER_ADDR").strip("[]") if is_master else "") or own_address
        self._unused: tuple[TCPStore, str] | None = None
        self._by_generation: dict[str, TCPStore] = {}

    def open(self, timeout: float) -> str:
        """The address of the next generation's store."""
        # A join that timed out may have been granted all the same, with this store's address.
        self._unused = self._unused or open_store(timeout, self._address)
        return self._unused[1]

    def connect(self, generation: str) -> Store:
        """Give the open store to a generation, and return a client of it."""
        assert self._unused
        self._by_generation[generation], self._unused = self._unused[0], None
        client: Store = self._by_generation[generation].clone()  # type: ignore[attr-defined]
        return client

    def close_all_but(self, generations: Container[str]) -> None:
        self._by_generation = {g: s for g, s in self._by_generation.items() if g in generations}

    def close(self) -> None:
        if self._by_generation:
            _linger(next(reversed(self._by_generation.values())))
        self._by_generation, self._unused = {}, None


def open_store(timeout: float, host: str, port: int = 0) -> tuple[TCPStore, str]:
    """A new store, and the address at which the other ranks find it."""
    limit = timedelta(seconds=timeout)
    # Left to itself, torch listens on every interface.
    if listener := _listen_at(host, port):
        own, port = listener.getsockname()[:2]
        store = TCPStore(
            host if "%" in host else own,  # A link-local address needs its scope.
            port,
            None,
            True,
            limit,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    else:
        store = TCPStore("localhost", port, None, True, limit, wait_for_workers=False)
    return store, f"{host}:{store.port}"


def listen(host: str) -> socket.socket:
    """On a free port, wherever a store for `host` would."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return _listen_at(host) or socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _listen_at(host: str, port: int = 0) -> socket.socket | None:
    """Listen where the other ranks will arrive. None if that may be on any interface."""
    # Other hosts may resolve a name differently, so only one that the user chose is trusted.
    is_exact = host == "localhost" or is_address(host)
    if not is_exact and not variable(HOST):
        return None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        # Many hosts map their own name to loopback, while their peers know the real address.
        if is_exact or not is_loopback(str(address[0])):
            with suppress(OSError):  # Not one of this host's, but a NAT's or a load balancer's.
                return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return None


def connect(address: str, timeout: float) -> Store:
    if not address:
        raise InvalidConfigError(
            "rank 0 has a default group of its own, and this rank has none. "
            "Call init_process_group on every rank, or on none."
        )
    host, _, port = address.rpartition(":")
    try:
        return dial(host, int(port), timeout)
    except OSError as error:
        loopback = "That is a loopback address, which no other host can reach. "
        raise RankLostError(
            f"rank 0's rendezvous store at {address} can't be reached: {error}. "
            f"{loopback if is_loopback(host) else ''}If rank 0 runs, set MESHKEEPER_HOST there "
            "to an address that the other ranks can reach.",
            ranks=[0],
        ) from error


def dial(host: str, port: int, timeout: float) -> TCPStore:
    """A client of a store that is already up. Raises `OSError` if nothing listens there."""
    try:
        # torch would go on trying, loudly, for the whole timeout.
        socket.create_connection((host, port), min(timeout, _REACH_SECONDS)).close()
    except UnicodeError as error:
        raise OSError("that is no host name") from error
    return TCPStore(host, port, None, False, timedelta(seconds=timeout), wait_for_workers=False)


def barrier(store: Store, name: str, size: int) -> None:
    if store.add(f"{name}/arrived", 1) == size:
        store.set(f"{name}/open", "")
    store.wait([f"{name}/open"])


def _linger(store: TCPStore) -> None:
    """Keep a store up a little longer, in the background: slower ranks may still be building."""

    def wait() -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < deadline and has_guests(store.port):
            time.sleep(0.05)

    _lingering[:] = [thread for thread in _lingering if thread.is_alive()]
    _lingering.append(threading.Thread(target=wait, name="meshkeeper-store", daemon=True))
    _lingering[-1].start()


def finish_lingering() -> None:
    for thread in _lingering:
        thread.join()


def has_guests(port: int) -> bool:
    sockets = psutil.Process().net_connections("tcp")
    ends = [(s.laddr.port, s.raddr.port) for s in sockets if s.raddr and s.status == "ESTABLISHED"]
    # This process is a client of its own store, too.
    return sum(local == port for local, _ in ends) > sum(remote == port for _, remote in ends)
