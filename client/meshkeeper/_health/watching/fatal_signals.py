"""Reports where a rank was when a fatal signal ended it, such as Gloo's abort after a mismatch.

Such a process can't report anything itself. But `faulthandler` can still write its stack to a
descriptor. So that is a socket to a neighbouring rank on the same host, which reports it.
"""

from __future__ import annotations

import faulthandler
import os
import re
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress

from meshkeeper_proto.protocol.messages import Crash

from . import other_processes

_TRIES = 40
"""A neighbour on this host opens its socket within a few polls. One on another host never does."""
_LONGEST_DUMP = 1 << 20
_DUMP = re.compile(r"(?P<rank>\d+) (?P<thread>\d+)\nFatal Python error: (?P<signal>.*)")
_CREDENTIALS = struct.Struct("3i")

_open: weakref.WeakSet[FatalSignals] = weakref.WeakSet()


class FatalSignals:
    """One rank's part in one generation. It needs Linux, for sockets that leave no file behind."""

    def __init__(self, generation: str, rank: int, training_thread: int) -> None:
        self._generation, self._rank, self._thread = generation, rank, training_thread
        self._tries = 0
        self._outgoing: socket.socket | None = None
        self._incoming: dict[socket.socket, bytes] = {}
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with suppress(OSError):
            self._listener.bind(self._address_of(rank))
            self._listener.listen()
        _open.add(self)

    def poll(self) -> list[Crash]:
        """The neighbours that a signal has ended since the last call."""
        with self._lock:
            if self._tries < _TRIES:
                self._tries += 1
                self._connect()
            return list(self._receive())

    def close(self) -> None:
        self._tries = _TRIES
        if self._outgoing and _is_ours():
            faulthandler.disable()
        for each in filter(None, (self._outgoing, self._listener, *self._incoming)):
            each.close()
        self._outgoing, self._incoming = None, {}

    def _address_of(self, rank: int) -> str:
        return f"\0meshkeeper {self._generation} {rank}"

    def _connect(self) -> None:
        # A script that has turned `faulthandler` on itself wants the stacks in its own log.
        if self._outgoing or faulthandler.is_enabled():
            return
        for neighbour in (self._rank + 1, self._rank - 1):
            connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)  # A dying process must not wait for a frozen neighbour.
            if connection.connect_ex(self._address_of(neighbour)) == 0 and _is_trusted(connection):
                connection.send(b"%d %d\n" % (self._rank, self._thread))
                self._outgoing = connection
                faulthandler.enable(_Target(connection))
                return
            connection.close()

    def _receive(self) -> Iterator[Crash]:
        with suppress(OSError):
            connection = self._listener.accept()[0]
            connection.setblocking(False)
            if _is_trusted(connection):
                self._incoming[connection] = b""
        for connection in list(self._incoming):
            with suppress(OSError):  # There is nothing to read, as nearly always.
                while more := connection.recv(_LONGEST_DUMP):
                    self._incoming[connection] = (self._incoming[connection] + more)[:_LONGEST_DUMP]
                connection.close()
                yield from _crash_in(self._incoming.pop(connection).decode("ascii", "replace"))


class _Target:
    """`faulthandler` holds on to its file, so this lives for as long as it is the one in use."""

    current: weakref.ref[_Target] | None = None

    def __init__(self, connection: socket.socket) -> None:
        self._connection, _Target.current = connection, weakref.ref(self)

    def fileno(self) -> int:
        return self._connection.fileno()


def _is_ours() -> bool:
    return bool(_Target.current and _Target.current())


def _is_trusted(connection: socket.socket) -> bool:
    """Any user of the host could have taken the socket's name."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def _crash_in(dump: str) -> Iterator[Crash]:
    if found := _DUMP.match(dump):
        stack = other_processes.read_dump(other_processes.section_of(dump, int(found["thread"])))
        calls = (f.function for f in stack.frames if f.path.endswith("distributed_c10d.py"))
        where = next((f", in {call}" for call in calls), "")
        # NCCL's watchdog aborts a process because of what another rank did.
        torch = sys.modules.get("torch")
        secondary = found["signal"] == "Aborted" and bool(torch and torch.cuda.is_initialized())
        text = f"a fatal signal: {found['signal']}{where}"
        yield Crash(text, stack.lines, stack.user_frame, secondary, rank=int(found["rank"]))


def _close_in_child() -> None:
    """The crash of a loader's worker is not that of its rank."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)
