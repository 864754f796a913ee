"""The address at which other hosts reach this one.

torch and Gloo take whatever the host's name resolves to. But often it doesn't resolve, or resolves
to loopback, as on Debian. All hosts of a job reach its coordinator, so the address from which this
one does is then likely to be on a network that they share.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

from .._arguments import launchers
from .._arguments.variables import variable

HOST = "MESHKEEPER_HOST"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
# These are reserved for documentation, so only a default route leads there.
_FAR_AWAY = ("203.0.113.1", "2001:db8::1")


def of_node(coordinators: tuple[str, ...]) -> str:
    """For the agent of a launch."""
    remote, name = list(_hosts_of(coordinators)), socket.gethostname()
    if found := _chosen() or _first_routable(map(_source_for, [*remote, name])):
        return found
    # The coordinator runs here, and the other nodes find it by this host's name.
    if any(host.partition(".")[0] == name.partition(".")[0] for host in remote):
        return name
    return _behind_a_sidecar(coordinators) or _LOOPBACK


def of_worker(coordinators: tuple[str, ...]) -> str:
    if found := _chosen() or _first_routable(_resolve(socket.gethostname())[:1]):
        return found
    if launchers.spans_hosts():  # A scheduler's hosts know each other by name.
        return socket.gethostname()
    toward_coordinator = _first_routable(map(_source_for, _hosts_of(coordinators)))
    return toward_coordinator or _behind_a_sidecar(coordinators) or _LOOPBACK


def guide_gloo(own: str) -> None:
    """Have Gloo listen on the interface of `own`, if it would otherwise fall back to loopback."""
    if variable(_GLOO_INTERFACE) or is_loopback(own):
        return
    interfaces = _interfaces()
    if not any(address in interfaces for address in _resolve(socket.gethostname())[:1]):
        address = _first_routable(_resolve(own)) or _likeliest()
        if address in interfaces:
            os.environ[_GLOO_INTERFACE] = interfaces[address]


def is_own(host: str) -> bool:
    return any(is_loopback(address) or address in _interfaces() for address in _resolve(host)[:1])


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_address(host) else host == "localhost"


def _chosen() -> str:
    return variable(HOST).strip("[]")


def _hosts_of(coordinators: tuple[str, ...]) -> Iterator[str]:
    over_tcp = (address for address in coordinators if not address.startswith("unix:"))
    return (address.rpartition(":")[0].strip("[]") for address in over_tcp)


def _behind_a_sidecar(coordinators: tuple[str, ...]) -> str:
    """A sidecar's socket doesn't show where the coordinator is, only that it may be elsewhere."""
    return "" if any(_hosts_of(coordinators)) else _likeliest()


def _likeliest() -> str:
    """The address on the default route, or else that of the first interface."""
    return _first_routable([*map(_source_for, _FAR_AWAY), *_interfaces()])


def _interfaces() -> dict[str, str]:
    """The name of each routable address's interface."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and _first_routable([entry.address])
    }


def _first_routable(addresses: Iterable[str]) -> str:
    # Other hosts can't dial a link-local address of IPv6, since it needs their own interface.
    usable = (a for a in addresses if a and not is_loopback(a) and not a.startswith("fe80:"))
    return next(usable, "")


def _resolve(host: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        return [str(found[4][0]) for found in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    return []


def _source_for(host: str) -> str:
    """The address from which this host would reach another. Connecting for UDP sends nothing."""
    with suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return ""
