"""Closes a forked child's copy of its parent's connection to the coordinator.

A `DataLoader`'s worker inherits every socket, and outlives its dead parent by some seconds. The
connection would stay open that long, and the coordinator would not notice the death. gRPC doesn't
say which descriptor it uses, so the child finds it by the address at its other end.
"""

from __future__ import annotations

import os
import socket
import weakref
from contextlib import suppress

from meshkeeper_proto.transport.dialing import Dialer

_dialers: weakref.WeakSet[Dialer] = weakref.WeakSet()


def hang_up_in_children(dialer: Dialer) -> None:
    _dialers.add(dialer)


def _hang_up() -> None:
    targets = [dialer.target for dialer in _dialers]
    _dialers.clear()
    for descriptor in map(int, os.listdir("/dev/fd") if targets else ()):
        with suppress(OSError):
            # gRPC's sockets don't block. Wrapping one that does could change that for the parent.
            if not os.get_blocking(descriptor) and _leads_to(descriptor, targets):
                # gRPC still refers to the number, so no other file may get it.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _leads_to(descriptor: int, targets: list[str]) -> bool:
    connection = socket.socket(fileno=descriptor)
    try:
        peer = connection.getpeername()
    finally:
        connection.detach()
    if isinstance(peer, tuple):
        return any(target.endswith(f":{peer[1]}") for target in targets)
    # The sidecar may see its socket in another folder than this container does.
    paths = (target.removeprefix("unix:") for target in targets)
    return os.path.basename(peer) in map(os.path.basename, paths)


os.register_at_fork(after_in_child=_hang_up)
