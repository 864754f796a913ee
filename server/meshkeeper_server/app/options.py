"""The flags of `meshkeeper-server serve`, checked before anything is opened."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.meshfile import read_mesh_file
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.text import quoted
from meshkeeper_proto.transport.dialing import DEFAULT_ADDRESS

from ..addresses import is_wildcard, split_address
from ..core.state import Timing
from ..security.tls import Tls
from ..security.tokens import Tokens
from ..store import EtcdAccess

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhd])"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="gRPC (%(default)s)")
    add("--metrics", default="127.0.0.1:7471", metavar="HOST:PORT", help="HTTP (%(default)s)")
    add("--advertise", metavar="HOST:PORT", help="where standbys send clients (as --listen)")
    add(
        "--store",
        default="sqlite:meshkeeper.db",
        metavar="URL",
        help="sqlite:PATH or etcd://HOST:PORT,HOST:PORT[/PREFIX] (%(default)s)",
    )
    add("--meshes", metavar="FILE", help="a mesh file to apply on becoming the leader")
    add("--retention", metavar="DURATION", help="delete jobs idle this long, such as 30d (never)")
    add(
        "--reconnect-grace",
        default=f"{Timing().reconnect_grace:g}s",
        metavar="DURATION",
        help="how long a worker may be disconnected before it is lost (%(default)s)",
    )

    add = parser.add_argument_group("watching").add_argument
    add(
        "--stall-after",
        default=f"{Timing().stall_after:g}s",
        metavar="DURATION",
        help="how long ranks may be blocked before their job counts as hung (%(default)s)",
    )
    add(
        "--slow-after",
        default=f"{Timing().slow_after:g}s",
        metavar="DURATION",
        help="how long a rank may lag before its job counts as slow (%(default)s)",
    )
    add(
        "--quiet-after",
        default=f"{Timing().quiet_after:g}s",
        metavar="DURATION",
        help="how long all ranks may issue no operation before their job is quiet (%(default)s)",
    )
    add(
        "--start-exit-after",
        default=f"{Timing().start_exit_after:g}s",
        metavar="DURATION",
        help="as --stall-after, for a rank that is late to start or to exit (%(default)s)",
    )

    add = parser.add_argument_group("access").add_argument
    add(
        "--token-file",
        metavar="FILE",
        help="require a token: lines of TOKEN [jobs=JOB,JOB [templates=NAME,NAME] [QUOTA=N ...]]",
    )
    add("--tls-cert", metavar="FILE", help="serve TLS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--tls-client-ca", metavar="FILE", help="require client certificates from this authority")

    add = parser.add_argument_group("etcd").add_argument
    add("--etcd-ca", metavar="FILE", help="reach etcd over TLS, trusting this authority")
    add("--etcd-cert", metavar="FILE", help="a client certificate for etcd")
    add("--etcd-key", metavar="FILE", help="its private key")
    add("--etcd-user", default="", metavar="NAME", help="log in to etcd as this user")
    add("--etcd-password-file", metavar="FILE", help="that user's password")
    add("--etcd-compact", action="store_true", help="compact its history, other programs' too")


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    metrics: str
    advertise: str
    store: str
    etcd: EtcdAccess
    meshes: tuple[Mesh, ...]
    retention: float | None
    timing: Timing
    tokens: Tokens
    tls: Tls | None

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> Options:
        def path(flag: str) -> Path | None:
            value = getattr(args, flag[2:].replace("-", "_"))
            # An unset variable in a script must not switch a protection off.
            if value == "":
                raise InvalidConfigError(f"{flag} is empty")
            return None if value is None else Path(value)

        host, port = split_address("--listen", args.listen)
        split_address("--metrics", args.metrics)
        tls_files = path("--tls-cert"), path("--tls-key"), path("--tls-client-ca")
        etcd_files = path("--etcd-ca"), path("--etcd-cert"), path("--etcd-key")
        return Options(
            host=host,
            port=port,
            metrics=args.metrics,
            advertise="" if args.advertise is None else _advertised(args.advertise),
            store=args.store,
            etcd=EtcdAccess(
                *etcd_files, args.etcd_user, path("--etcd-password-file"), args.etcd_compact
            ),
            meshes=tuple(read_mesh_file(args.meshes)) if path("--meshes") else (),
            retention=None if args.retention is None else _seconds("--retention", args.retention),
            timing=_timing(args),
            tokens=Tokens(path("--token-file")),
            tls=Tls(*tls_files) if any(tls_files) else None,
        )


def _advertised(address: str) -> str:
    host, port = split_address("--advertise", address)
    if is_wildcard(host) or port == 0:
        raise InvalidConfigError(f"--advertise {quoted(address)} is no address for clients to dial")
    return f"{host}:{port}"


def _seconds(flag: str, text: str) -> float:
    is_duration = re.fullmatch(f"(?:{_DURATION_PART})+", text.strip())
    parts = re.findall(_DURATION_PART, text) if is_duration else []
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds < 1:
        raise InvalidConfigError(
            f"{flag} {quoted(text)} is no duration of a second or more, such as 10s, 1h30m or 30d"
        )
    return seconds


def _timing(args: argparse.Namespace) -> Timing:
    reconnect_grace = _seconds("--reconnect-grace", args.reconnect_grace)
    usual = Timing()
    takeover_grace = usual.takeover_grace + reconnect_grace - usual.reconnect_grace
    return Timing(
        reconnect_grace=reconnect_grace,
        takeover_grace=takeover_grace,
        stall_after=_seconds("--stall-after", args.stall_after),
        slow_after=_seconds("--slow-after", args.slow_after),
        quiet_after=_seconds("--quiet-after", args.quiet_after),
        start_exit_after=_seconds("--start-exit-after", args.start_exit_after),
    )
