"""How anything reaches a coordinator: addresses, credentials, redirects and retries."""

from __future__ import annotations

import contextlib
import os
import random
import re
from collections import Counter
from typing import Any

import grpc

from ..errors import (
    AccessDeniedError,
    CoordinatorUnavailableError,
    InvalidConfigError,
    InvalidMeshError,
    MeshkeeperError,
    error_of_kind,
)
from ..limits import MAX_ANSWER_BYTES, MAX_MESSAGE_BYTES
from ..model.text import printable, quoted
from .credentials import Credentials as Credentials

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
SERVER_SIZE_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_ANSWER_BYTES),
]
_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    *KEEPALIVE_OPTIONS,
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_ANSWER_BYTES),
    # Each attempt gets a fresh channel, which must not inherit the last one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # Despite its name, this is how long connecting may take: a frozen server accepts and stalls.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_HOST_PORT = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")
_IP_ADDRESS = re.compile(r"[0-9.]+|.*:.*")

# gRPC enforces the limits on sizes itself, and gives the size and the limit only in words.
_TOO_LONG = re.compile(r"message larger than max \((\d+) vs\. (\d+)\)")
# gRPC reports every failure to connect as UNAVAILABLE, and tells them apart only in words.
_UNTRUSTED = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|Hostname Verification Check failed|is not in peer certificate"
)
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER")
_HUNG_UP = re.compile(
    r"failed to connect(?!.*(andshake|remote host)).*(Socket closed|reset by peer|Broken pipe)"
)
# Under TLS 1.3 a server refuses a client's certificate by hanging up after the handshake. A server
# that dies at that instant looks the same, but not several times in a row.
_HANG_UPS_THAT_REFUSE = 3


def parse_addresses(text: str, what: str = "the address") -> tuple[str, ...]:
    """Split a comma-separated list of `host:port` and `unix:PATH`."""
    addresses = tuple(part.strip() for part in text.split(",") if part.strip())
    for address in addresses or ("",):
        match = _HOST_PORT.fullmatch(address)
        is_socket = address.startswith("unix:") and address != "unix:" and address.isprintable()
        if not is_socket and not (match and 0 < int(match[2]) < 65536):
            raise InvalidConfigError(f"{what} {quoted(address)} is neither HOST:PORT nor unix:PATH")
    return addresses


def addresses_from_environment() -> tuple[str, ...]:
    text = os.environ.get("MESHKEEPER_ADDRESS", "").strip() or DEFAULT_ADDRESS
    return parse_addresses(text, "MESHKEEPER_ADDRESS")


class Dialer:
    """Chooses where to try next, and judges why an attempt failed. It makes no calls itself."""

    def __init__(self, addresses: tuple[str, ...], credentials: Credentials) -> None:
        self.addresses = addresses
        self.target = addresses[0]
        self.last_problem = ""
        self._credentials = credentials
        self._token = credentials.read_token()
        self._tls = credentials.read_tls()
        self._failures = 0
        self._index = 0
        # By target: its last problem, and whether a coordinator told of it.
        self._problems: dict[str, tuple[str, bool]] = {}
        self._saw_standby = False
        self._hang_ups: Counter[str] = Counter()

    def channel(self) -> grpc.Channel:
        if tls := self._current_tls():
            return grpc.secure_channel(self.target, tls, self._tls_options())
        return grpc.insecure_channel(self.target, _CHANNEL_OPTIONS)

    def aio_channel(self) -> grpc.aio.Channel:
        if tls := self._current_tls():
            return grpc.aio.secure_channel(self.target, tls, self._tls_options())
        return grpc.aio.insecure_channel(self.target, _CHANNEL_OPTIONS)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        # A file that is being replaced may be missing or half written: go on with the last one.
        with contextlib.suppress(InvalidConfigError):
            self._token = self._credentials.read_token()
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()

    def refusal(self, error: Any) -> MeshkeeperError | None:
        """The error for a failed call that trying again wouldn't cure, else None."""
        details = error.details() or ""
        kind = _trailing(error, ERROR_METADATA)
        if kind and kind != CoordinatorUnavailableError.__name__:
            return error_of_kind(kind, details)
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return AccessDeniedError(f"{self.target} refused the call: {printable(details)}")
        if sizes := _TOO_LONG.search(details):
            return InvalidMeshError(
                f"a message has {sizes[1]} bytes; the limit is {int(sizes[2]) >> 20} MiB.\n"
                "Rank lists in no regular order take 7 bytes a rank: send fewer of them at once."
            )
        return self._tls_refusal(details) if self._uses_tls() else None

    def failed(self, error: Any, lasted: float = 0.0) -> float:
        """Move on after a call that failed `lasted` seconds in. Returns the seconds to pause."""
        leader = _trailing(error, LEADER_METADATA)
        is_redirect = leader != self.target and bool(_host(leader))
        details = f"points to the leader, {leader}" if is_redirect else error.details()
        self.last_problem = f"{self.target}: {printable(details or error.code().name)}"
        answered = is_redirect or bool(_trailing(error, ERROR_METADATA))
        relevant = (*self.addresses, leader)
        self._problems = {t: problem for t, problem in self._problems.items() if t in relevant}
        # The caller's own deadline may cut its last try short, which must not hide a known cause.
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED or self.target not in self._problems:
            self._problems[self.target] = self.last_problem, answered
        if _HUNG_UP.search(error.details() or ""):
            self._hang_ups[self.target] += 1
        else:
            del self._hang_ups[self.target]
        self._failures = 1 if lasted > 2 else self._failures + 1
        if is_redirect:
            self._saw_standby = True
            self.target = leader
            return 0.0 if self._failures < 4 else 0.05
        # After a redirect, the next address may be the leader that just failed, and be frozen.
        self._index += 1 + (self.addresses[(self._index + 1) % len(self.addresses)] == self.target)
        self.target = self.addresses[self._index % len(self.addresses)]
        rounds = min(self._failures // len(self.addresses), 10)
        # The cap stays well under the coordinator's reconnect grace, and adds little to a failover.
        cap = 0.5 if self._saw_standby or len(self.addresses) > 1 else 1.0
        return random.SystemRandom().uniform(0.5, 1) * min(0.02 * 2.0**rounds, cap)

    def unavailable(self, waited: float) -> CoordinatorUnavailableError:
        lines = [f"  {problem}" for problem, _ in self._problems.values()]
        if any(answered for _, answered in self._problems.values()):
            outcome = "could serve the request"
            lines.append("Check the coordinator's log and its /readyz, and try again.")
        else:
            outcome = "answered"
            if self._hang_ups and not self._tls:
                lines.append("  it hung up at once: if it serves TLS, set MESHKEEPER_TLS_CA")
            lines.append(
                "Start one with `meshkeeper-server serve`, or set MESHKEEPER_ADDRESS to one that "
                "runs."
            )
        headline = f"no coordinator at {','.join(self.addresses)} {outcome} within {waited:g} s."
        return CoordinatorUnavailableError("\n".join([headline, *lines]))

    def _uses_tls(self) -> bool:
        return self._tls is not None and not self.target.startswith("unix:")

    def _current_tls(self) -> grpc.ChannelCredentials | None:
        if not self._uses_tls():
            return None
        with contextlib.suppress(InvalidConfigError):
            self._tls = self._credentials.read_tls()
        return self._tls

    def _tls_options(self) -> list[tuple[str, Any]]:
        return [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", self._server_name())]

    def _server_name(self) -> str:
        """What the certificate must name. A pod's IP address is in none, so a redirect to an
        IP address keeps the name that led there."""
        host, origin = _host(self.target), _host(self.addresses[self._index % len(self.addresses)])
        keeps_origin = origin and _IP_ADDRESS.fullmatch(host) and not _IP_ADDRESS.fullmatch(origin)
        return self._credentials.server_name or (origin if keeps_origin else host)

    def _tls_refusal(self, details: str) -> MeshkeeperError | None:
        if found := _UNTRUSTED.search(details):
            return AccessDeniedError(
                f"the certificate of {self.target} is not trusted for the name "
                f"{self._server_name()}: {printable(details[found.start() :])}\n"
                "Check MESHKEEPER_TLS_CA and MESHKEEPER_TLS_SERVER_NAME."
            )
        if _NOT_TLS.search(details):
            return AccessDeniedError(
                f"{self.target} doesn't serve TLS, so it has no certificate to check.\n"
                "Start it with --tls-cert and --tls-key, or unset the MESHKEEPER_TLS_* variables."
            )
        if _HUNG_UP.search(details) and self._hang_ups[self.target] + 1 >= _HANG_UPS_THAT_REFUSE:
            cause = "doesn't trust this" if self._credentials.cert else "requires a"
            return AccessDeniedError(
                f"{self.target} hangs up after each TLS handshake: it {cause} client certificate.\n"
                "Set MESHKEEPER_TLS_CERT and MESHKEEPER_TLS_KEY to one from its --tls-client-ca."
            )
        return None


def _host(address: str) -> str:
    match = None if address.startswith("unix:") else _HOST_PORT.fullmatch(address)
    return match[1].strip("[]") if match else ""


def _trailing(error: Any, key: str) -> str:
    return next((str(value) for name, value in error.trailing_metadata() or () if name == key), "")
