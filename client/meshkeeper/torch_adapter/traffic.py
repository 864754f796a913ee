"""Counts what a process starts on its groups, so that a recovery can tell which are quiet.

torch only has a sequence number, which sends and receives move as well on Gloo. So those are
counted on their way through `ProcessGroup`, and taken out of it.
"""

from __future__ import annotations

import functools
import hashlib
import struct
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from meshkeeper_proto.messages import Traffic


@dataclass(slots=True)
class _Ledger:
    rank: int
    moves_sequence: bool
    transfers: int = 0
    balance: int = 0
    certain: bool = True


_ledgers: dict[ProcessGroup, _Ledger] = {}
_lock = threading.Lock()


def watch(group: ProcessGroup, backend: str) -> None:
    _install()
    _ledgers[group] = _Ledger(group.rank(), moves_sequence=backend == "gloo")


def forget(group: ProcessGroup) -> None:
    _ledgers.pop(group, None)


def measure(group: ProcessGroup) -> Traffic | None:
    """None if the group isn't watched, or its traffic can't be known."""
    ledger = _ledgers.get(group)
    if ledger is None or not ledger.certain:
        return None
    # In this order, a transfer that is just starting can't pass for a collective.
    sequence: int = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    collectives = sequence - (ledger.transfers if ledger.moves_sequence else 0)
    return Traffic(max(collectives, 0), ledger.balance % 2**64)


class Probe:
    """An exchange between every two members, behind whatever the group still had to do."""

    def __init__(self, group: ProcessGroup, backend: str, nonce: int, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        size, rank = group.size(), group.rank()
        device = "cpu" if backend == "gloo" else "cuda"
        peers = torch.arange(size, device=device)
        self._expected = nonce + peers * size + rank
        self._received = torch.zeros_like(peers)
        self._works: list[Any] = []
        barrier, exchange = dist.BarrierOptions(), dist.AllToAllOptions()
        barrier.timeout = exchange.timeout = self._timeout
        try:
            if backend == "gloo":  # NCCL runs a group's operations in order anyway.
                barrier.device = torch.device("cpu")
                self._works.append(group.barrier(barrier))
            sent = nonce + rank * size + peers
            self._works.append(group.alltoall_base(self._received, sent, [], [], exchange))
        except RuntimeError:
            self._works = []

    def passed(self) -> bool:
        try:
            done = [work.wait(self._timeout) for work in self._works]
            return bool(done) and all(done) and torch.equal(self._received, self._expected)
        except RuntimeError:
            return False


@functools.lru_cache(maxsize=4096)
def _mark(source: int, destination: int, tag: int) -> int:
    packed = struct.pack("<3q", source, destination, tag)
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def _count(
    group: ProcessGroup, sending: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if ledger := _ledgers.get(group):
        values = [*args[1:], *(v for name, v in sorted(kwargs.items()) if name != "tensors")]
        with _lock:
            ledger.transfers += 1
            if len(values) != 2 or not all(isinstance(value, int) for value in values):
                ledger.certain = False
            elif sending:
                ledger.balance += _mark(ledger.rank, values[0], values[1])
            else:
                ledger.balance -= _mark(values[0], ledger.rank, values[1])


@functools.cache
def _install() -> None:
    cls: Any = ProcessGroup
    plain_send, plain_recv, plain_recv_anysource = cls.send, cls.recv, cls.recv_anysource

    # pybind11 tells a subclass's override from a call to its base by these functions' names.
    def send(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        _count(self, True, args, kwargs)
        return plain_send(self, *args, **kwargs)

    def recv(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        _count(self, False, args, kwargs)
        return plain_recv(self, *args, **kwargs)

    def recv_anysource(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if ledger := _ledgers.get(self):
            ledger.certain = False
        return plain_recv_anysource(self, *args, **kwargs)

    cls.send, cls.recv, cls.recv_anysource = send, recv, recv_anysource
