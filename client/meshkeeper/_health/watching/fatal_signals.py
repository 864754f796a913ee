"""Reports where a rank was when a fatal signal ended it, such as Gloo's abort after a mismatch.

Such a process can't report anything itself, but `faulthandler` can still write its stack to a file.
So each rank hands a file in memory to a neighbouring rank on its host. The neighbour reads the file
when the connection between the two closes.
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
        self._own_file: weakref.ref[object] | None = None
        """Only `faulthandler` holds the file, so it is gone once the script sets another."""
        self._incoming: dict[socket.socket, list[int]] = {}
        """Each neighbour's connection, and the descriptor of its file once that has come."""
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
                with suppress(OSError):
                    self._connect()
            return list(self._receive())

    def close(self) -> None:
        self._tries = _TRIES
        if self._own_file and self._own_file():
            faulthandler.disable()
        for connection in list(self._incoming):
            self._drop(connection)
        for own in filter(None, (self._outgoing, self._listener)):
            own.close()

    def _address_of(self, rank: int) -> str:
        return f"\0meshkeeper {self._generation} {rank}"

    def _connect(self) -> None:
        # A script that has turned `faulthandler` on itself wants the stacks in its own log.
        if self._outgoing or faulthandler.is_enabled():
            return
        for neighbour in (self._rank + 1, self._rank - 1):
            connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)
            if connection.connect_ex(self._address_of(neighbour)) == 0 and _is_trusted(connection):
                self._outgoing, file = connection, _DumpFile()
                os.write(file.fileno(), b"%d %d\n" % (self._rank, self._thread))
                socket.send_fds(connection, [b"!"], [file.fileno()])
                faulthandler.enable(file)
                self._own_file = weakref.ref(file)
                return
            connection.close()

    def _receive(self) -> Iterator[Crash]:
        with suppress(OSError):
            connection = self._listener.accept()[0]
            connection.setblocking(False)
            if _is_trusted(connection):
                self._incoming[connection] = []
        for connection, files in list(self._incoming.items()):
            with suppress(OSError):  # There is nothing to read, as nearly always.
                while (received := socket.recv_fds(connection, 1, 1))[0]:
                    files += received[1]
                    for file in received[1]:
                        os.set_inheritable(file, False)
                for file in files:
                    yield from _crash_in(
                        os.pread(file, _LONGEST_DUMP, 0).decode("ascii", "replace")
                    )
                self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        connection.close()
        for file in self._incoming.pop(connection, ()):
            os.close(file)


class _DumpFile:
    def __init__(self) -> None:
        self._descriptor = os.memfd_create("meshkeeper-fatal-signal")
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def fileno(self) -> int:
        return self._descriptor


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
