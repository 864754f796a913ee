"""How anything reaches a coordinator: addresses, credentials, redirects and retries."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc

from .errors import (
    AccessDeniedError,
    CoordinatorUnavailableError,
    InvalidConfigError,
    MeshkeeperError,
    error_of_kind,
)
from .limits import MAX_MESSAGE_BYTES
from .text import printable, quoted

DEFAULT_ADDRESS = "127.0.0.1:7470"
LEADER_METADATA = "meshkeeper-leader"
ERROR_METADATA = "meshkeeper-error"

# Liveness is gRPC's keepalive, which goes on while Python holds the GIL.
KEEPALIVE_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
]
MESSAGE_SIZE_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    *KEEPALIVE_OPTIONS,
    *MESSAGE_SIZE_OPTIONS,
    # Each attempt gets a fresh channel, which must not inherit the last one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # Despite its name, this is how long connecting may take: a frozen server accepts and stalls.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_HOST_PORT = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")


def parse_addresses(text: str, what: str = "the address") -> tuple[str, ...]:
    """Split a comma-separated list of `host:port` and `unix:PATH`."""
    addresses = tuple(part.strip() for part in text.split(",") if part.strip())
    for address in addresses or ("",):
        match = _HOST_PORT.fullmatch(address)
        is_socket = address.startswith("unix:") and address != "unix:" and address.isprintable()
        if not is_socket and not (match and 0 < int(match[2]) < 65536):
            raise InvalidConfigError(f"{what} {quoted(address)} is neither HOST:PORT nor unix:PATH")
    return addresses


@dataclass(frozen=True)
class Credentials:
    token: str = field(default="", repr=False)

    @staticmethod
    def from_environment(environ: Mapping[str, str] = os.environ) -> Credentials:
        return Credentials(environ.get("MESHKEEPER_TOKEN", "").strip())


class Dialer:
    """Chooses where to try next, and judges why an attempt failed. It does no I/O itself."""

    def __init__(self, addresses: tuple[str, ...], credentials: Credentials) -> None:
        self.addresses = addresses
        self.target = addresses[0]
        self.last_problem = ""
        self._credentials = credentials
        self._failures = 0
        self._turn = 0

    def channel(self) -> grpc.Channel:
        return grpc.insecure_channel(self.target, _CHANNEL_OPTIONS)

    def aio_channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self.target, _CHANNEL_OPTIONS)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self._credentials.token
        return (("authorization", f"Bearer {token}"),) if token else ()

    def refusal(self, error: Any) -> MeshkeeperError | None:
        """The error for a failed call that trying again wouldn't mend, else None."""
        details = error.details() or ""
        kind = _trailing(error, ERROR_METADATA)
        if kind and kind != CoordinatorUnavailableError.__name__:
            return error_of_kind(kind, details)
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return AccessDeniedError(f"{self.target} refused the call: {printable(details)}")
        return None

    def failed(self, error: Any, lasted: float = 0.0) -> float:
        """Move on after a call that failed `lasted` seconds in. Returns the seconds to pause."""
        self.last_problem = f"{self.target}: {printable(error.details() or error.code().name)}"
        self._failures = 1 if lasted > 2 else self._failures + 1
        leader = _trailing(error, LEADER_METADATA)
        if leader and leader != self.target and _HOST_PORT.fullmatch(leader):
            self.target = leader
            return 0.0 if self._failures < 4 else 0.05
        self._turn += 1
        self.target = self.addresses[self._turn % len(self.addresses)]
        rounds = min(self._failures // len(self.addresses), 10)
        # The cap stays well under the coordinator's reconnect grace.
        return random.SystemRandom().uniform(0.5, 1) * min(0.02 * 2.0**rounds, 1.0)

    def unavailable(self, waited: float) -> CoordinatorUnavailableError:
        problem = f"\n  last attempt: {self.last_problem}" if self.last_problem else ""
        return CoordinatorUnavailableError(
            f"no coordinator at {','.join(self.addresses)} answered within {waited:g} s.{problem}\n"
            "Start one with `meshkeeper-server serve`, or set MESHKEEPER_ADDRESS to one that runs."
        )


def _trailing(error: Any, key: str) -> str:
    return next((str(value) for name, value in error.trailing_metadata() or () if name == key), "")
