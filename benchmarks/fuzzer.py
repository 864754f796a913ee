"""Sends random messages up to the limits, and finds the one that holds the event loop longest."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from meshkeeper_proto.limits import MAX_MESSAGE_BYTES
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.servers import Server
from tests.support.streams import Raw, channel_to
from tests.support.stuffing import stuffings

from . import holds
from .processes import peak_mebibytes
from .random_messages import KINDS, SMALL_WORLD, Dice
from .results import Figure, Row
from .scale import coordinator

_LAST_WORKER = 2**40
_SHARE_STUFFED = 0.25
_OWN = "meshkeeper.v1.Coordinator"
_METHODS = {
    pb.ApplyRequest: f"{_OWN}/Apply",
    pb.ArchivePiece: f"{_OWN}/Import",
    pb.EvictRequest: f"{_OWN}/Evict",
    pb.ListRequest: f"{_OWN}/ListGroups",
    pb.NameRequest: f"{_OWN}/DescribeJob",
    health_pb2.HealthCheckRequest: "grpc.health.v1.Health/Check",
    reflection_pb2.ServerReflectionRequest: (
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    ),
}


def measure(folder: Path, seed: int, count: int, large_size: int) -> list[Row]:
    """Every other message comes from a job of `large_size`, whose long lists have to be read."""
    chance = random.Random(seed)
    found: dict[str, list[tuple[float, int]]] = defaultdict(list)
    with (
        coordinator(folder, "SQLite", holds.__name__) as server,
        Raw(server, timeout=None).join("large", large_size) as large,
    ):
        for number in range(count):
            # A stuffed batch may end its stream, so none is the large job's.
            is_stuffed = chance.random() < _SHARE_STUFFED
            kind, is_large = chance.choice(list(KINDS)), number % 2 == 1 and not is_stuffed
            job = "large" if is_large else f"fuzzed-{number}"
            if is_large:
                dice = Dice(chance, large_size, number % large_size, large.generation)
            else:
                dice = Dice(chance, SMALL_WORLD)
            message: Any = KINDS[kind](dice, job)
            if is_stuffed and chance.random() < 0.3:
                message = chance.choice(list(_METHODS))()
            room = MAX_MESSAGE_BYTES - message.ByteSize() - 100
            if room < 0:
                continue
            if is_stuffed:
                stuffing = chance.choice(list(stuffings(message)))
                kind, data = "stuffed messages", stuffing.encode(message, room)
                label = f"{type(message).__name__} with {stuffing}"
            else:
                label, data = kind, message.SerializeToString()
            if method := _METHODS.get(type(message)):
                send = functools.partial(_call, server, method, data)
            elif is_large:
                send = functools.partial(_work, large, data)
            else:
                send = functools.partial(_join_and_work, server, job, data, is_stuffed)
            seconds = holds.longest_hold(server, send)
            found[kind].append((seconds, len(data)))
            print(f"{label}, {len(data):,} bytes, from {job}: {seconds:.3f} s", file=sys.stderr)
        peak = peak_mebibytes(server.process.pid)
    longest = [
        Row(
            f"The longest hold by {len(seen)} {kind}, at {max(seen)[1]:,} bytes",
            Figure([max(seen)[0]], "s"),
            limit=holds.GOAL_SECONDS,
        )
        for kind, seen in sorted(found.items())
    ]
    return [*longest, Row("Peak memory", Figure([peak], "MiB"))]


def _call(server: Server, method: str, data: bytes) -> None:
    with channel_to(server) as channel, contextlib.suppress(grpc.RpcError):  # It may be refused.
        list(channel.stream_stream(f"/{method}")(iter([data])))


def _join_and_work(server: Server, job: str, data: bytes, is_malformed: bool) -> None:
    ends = (grpc.RpcError,) if is_malformed else ()
    with Raw(server).join(job, SMALL_WORLD) as raw, contextlib.suppress(*ends):
        _work(raw, data)


def _work(raw: Raw, data: bytes) -> None:
    """A request that is always refused follows the batch, and shows when that has been handled."""
    raw.send_bytes(data)
    raw.send(pb.WorkerMessage(worker=_LAST_WORKER, acquire=pb.Acquire(request=1)))
    while raw.read().worker != _LAST_WORKER:
        pass
