"""How workers and agents talk about checkpoints: JSON messages, and after some of them raw bytes.

gRPC would copy each byte several times, and can't pass a worker the descriptor of a buffer.
"""

from __future__ import annotations

import errno
import json
import os
import socket
import time
from typing import Any

import xxhash

SOCKET_VARIABLE = "MESHKEEPER_MEMORY"
BLOCK = 1 << 20
"""Each so many bytes of a file have a checksum."""
SILENCE_SECONDS = 15.0
"""An agent that works on a request says so now and then. One that is silent this long is gone."""
BUSY = {"busy": True}

_REUSE_SECONDS = 5.0
_LONGEST_MESSAGE = 64 << 20


class Unreachable(OSError):
    """The other side has died, or is silent. An error that it has sent is a plain `OSError`."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: list[int] = []
        """Those that the other side has passed."""
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @staticmethod
    def to(address: str, patience: float = SILENCE_SECONDS) -> Channel:
        """`address` is the path of the node's own socket, or a peer's host:port."""
        try:
            if not address.startswith("/"):
                host, _, port = address.rpartition(":")
                return Channel(socket.create_connection((host, int(port)), patience))
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address)
                return Channel(connection.dup())
        except OSError as error:
            raise Unreachable(f"the agent at {address} can't be reached: {error}") from None

    def close(self) -> None:
        self.socket.close()

    __del__ = close

    def call(self, operation: str, **arguments: Any) -> Any:
        self.send({"operation": operation, **arguments})
        while (reply := self.receive()) == BUSY:
            pass
        if "error" in reply:
            raise OSError(*reply["error"])
        return reply["result"]

    def send(self, message: Any, descriptor: int | None = None) -> None:
        body = json.dumps(message).encode()
        data = len(body).to_bytes(4, "big") + body
        try:
            if descriptor is not None:
                data = data[socket.send_fds(self.socket, [data], [descriptor]) :]
            self.socket.sendall(data)
        except OSError as error:
            raise Unreachable(f"the connection to an agent broke: {error}") from None

    def receive(self) -> Any:
        header = bytearray(4)
        self.receive_into(memoryview(header))
        if (length := int.from_bytes(header, "big")) > _LONGEST_MESSAGE:
            raise Unreachable("what answers at an agent's address is no agent")
        body = bytearray(length)
        self.receive_into(memoryview(body))
        return json.loads(body)

    def receive_into(self, target: memoryview) -> None:
        try:
            while target:
                count, extras, _, _ = self.socket.recvmsg_into(
                    [target], socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
                )
                if not count:
                    raise ConnectionResetError("the other side has closed it")
                self.descriptors += (memoryview(data).cast("i")[0] for _, _, data in extras)
                target = target[count:]
        except OSError as error:
            raise Unreachable(f"the connection to an agent broke: {error}") from None

    def receive_blocks(self, target: memoryview, checksums: list[int]) -> None:
        """Each block is checked as it arrives, while it is still in the CPU's cache."""
        for index, expected in enumerate(checksums):
            block = target[index * BLOCK : (index + 1) * BLOCK]
            self.receive_into(block)
            verify(block, expected)


_idle: dict[str, tuple[Channel, float]] = {}
"""By address: a connection and when it was last used. A new one costs the other side a thread."""
os.register_at_fork(after_in_child=_idle.clear)


def call(address: str, operation: str, **arguments: Any) -> Any:
    for other, (_, used_at) in _idle.copy().items():
        if time.monotonic() - used_at > _REUSE_SECONDS and (old := _idle.pop(other, None)):
            old[0].close()
    kept = _idle.pop(address, None)
    channel = kept[0] if kept else Channel.to(address)
    try:
        result = channel.call(operation, **arguments)
    except BaseException:
        channel.close()
        raise
    if _idle.setdefault(address, (channel, time.monotonic()))[0] is not channel:
        channel.close()
    return result


def checksum(block: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(block)


def verify(block: bytes | memoryview, expected: int) -> None:
    if checksum(block) != expected:
        raise OSError(errno.EBADMSG, "a copy in memory is damaged")


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


class AgentLink:
    """A worker's way to its node's agent."""

    def __init__(self, description: str) -> None:
        """`description` is the value of `SOCKET_VARIABLE`: the round's number, and the socket."""
        number, _, self.address = description.partition(":")
        self.round = int(number)

    def call(self, operation: str, **arguments: Any) -> Any:
        return call(self.address, operation, round=self.round, **arguments)
