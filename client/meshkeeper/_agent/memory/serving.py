"""The sockets of a node's memory. Each connection has a thread, and one request at a time."""

from __future__ import annotations

import errno
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ...checkpoint._wire import BUSY, SILENCE_SECONDS, Channel, Unreachable
from .primary_state import in_background

ANSWERED = object()
"""What a handler returns if it has sent its own answer."""

Answerer = Callable[[Channel, dict[str, Any]], Any]


class MemoryListener:
    def __init__(
        self, listener: socket.socket, answer: Answerer, on_end: Callable[[Channel], None]
    ) -> None:
        self._listener, self._answer, self._on_end = listener, answer, on_end
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._busy: set[Channel] = set()
        self._closed = threading.Event()
        in_background("memory", self._accept)
        in_background("memory", self._reassure)

    @contextmanager
    def busy_with(self, channel: Channel) -> Iterator[None]:
        """For work that may take long: meanwhile the caller hears that this node is alive."""
        with self._lock:
            self._busy.add(channel)
        try:
            yield
        finally:
            with self._lock:
                self._busy.remove(channel)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for each in (self._listener, *(channel.socket for channel in self._channels)):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _reassure(self) -> None:
        while not self._closed.wait(SILENCE_SECONDS / 5):
            with self._lock:
                for channel in self._busy:
                    with suppress(OSError):
                        channel.send(BUSY)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for the moment.
                if self._closed.wait(0.1):
                    return
            else:
                in_background("memory", self._converse, connection)

    def _converse(self, connection: socket.socket) -> None:
        with closing(connection), suppress(OSError, ValueError):
            with self._lock:
                self._channels.add(channel := Channel(connection))
            try:
                while True:
                    if (reply := self._reply(channel, channel.receive())) is not None:
                        channel.send(reply)
            finally:
                with self._lock:
                    self._channels.remove(channel)
                self._on_end(channel)

    def _reply(self, channel: Channel, request: Any) -> Any:
        try:
            result = self._answer(channel, request)
        except Unreachable:
            raise
        except OSError as error:
            return {
                "error": [error.errno or errno.EIO, error.strerror or str(error), error.filename]
            }
        except Exception as error:  # Remote file systems raise errors of their own.
            return {"error": [errno.EIO, f"{type(error).__name__}: {error}"]}
        return None if result is ANSWERED else {"result": result}
