"""`export` and `import`. What is in an archive is the coordinator's business."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.limits import MAX_ARCHIVE_BYTES
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from ..coordinator import RemoteCoordinator

_TIMEOUT = 300.0
_PIECE_BYTES = 1 << 20


def export(args: argparse.Namespace) -> None:
    if args.file == "-" and sys.stdout.isatty():
        raise InvalidConfigError("an archive is not for a terminal: name a file, or redirect it")
    pieces = RemoteCoordinator.named_by(args).stream("Export", pb.ExportRequest(), _TIMEOUT)
    data = b"".join(piece.data for piece in pieces)
    if args.file == "-":
        sys.stdout.buffer.write(data)
        return
    try:
        _replace(Path(args.file), data)
    except OSError as error:
        raise InvalidConfigError(f"can't write {printable(args.file)}: {error.strerror}") from None
    print(f"exported {len(data)} bytes to {printable(args.file)}", file=sys.stderr)


def load(args: argparse.Namespace) -> None:
    coordinator = RemoteCoordinator.named_by(args)
    pieces = _read_pieces(args.file)
    reply = coordinator.retrying("Import", lambda rpc: rpc(iter(pieces)), _TIMEOUT)
    for job in reply.jobs:
        print(f"job {printable(job)} imported")
    for template in reply.templates:
        print(f"template {printable(template)} imported")
    if not reply.jobs and not reply.templates:
        print("No job was imported.")


def _read_pieces(path: str) -> list[pb.ArchivePiece]:
    """The whole archive, since a second attempt can't read a pipe again."""
    pieces: list[pb.ArchivePiece] = []
    try:
        with open(0 if path == "-" else path, "rb") as file:
            while data := file.read(_PIECE_BYTES):
                if len(pieces) * _PIECE_BYTES >= MAX_ARCHIVE_BYTES:
                    raise InvalidConfigError(
                        f"an archive is limited to {MAX_ARCHIVE_BYTES >> 20} MiB"
                    )
                pieces.append(pb.ArchivePiece(data=data))
    except OSError as error:
        raise InvalidConfigError(f"can't read {printable(path)}: {error.strerror}") from None
    return pieces


def _replace(path: Path, data: bytes) -> None:
    """Leave the old file or the whole new one, whatever happens meanwhile."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # Renaming over a pipe or a device would destroy it.
        return
    path = Path(os.path.realpath(path))
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".meshkeeper-export-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
