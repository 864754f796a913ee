"""Counts what a process starts on its groups, so that a recovery can tell which are quiet.

torch only has a sequence number, which sends and receives move as well on Gloo. So those are
counted, by `transfer_log`, and taken out of it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from meshkeeper_proto.protocol.messages import Traffic

from .. import groups, severing, transfers
from . import failed_collectives, transfer_log, waits

# What compiled code calls. They reach the group from C++.
_FUNCTIONAL_TRANSFERS = ("isend", "irecv", "batch_p2p_ops")


@dataclass(slots=True)
class _Ledger:
    rank: int
    device: torch.device
    """Where a probe's tensors go. The current CUDA device is not the same in every thread."""
    other_steps: int = 0
    """The steps of the sequence number that were neither collectives nor the user's transfers."""
    balance: int = 0
    """Of the receives from anyone."""
    from_anyone: list[tuple[Any, int]] = field(default_factory=list)
    """Receives whose sender isn't known yet, with their tags."""
    certain: bool = True

    def settle(self) -> None:
        """Enter the receives from anyone that have found their sender."""
        for entry in [entry for entry in self.from_anyone if entry[0].is_completed()]:
            self.from_anyone.remove(entry)
            self.balance -= transfers.mark(entry[0]._source_rank(), self.rank, entry[1])


_ledgers: dict[ProcessGroup, _Ledger] = {}
_lock = threading.Lock()


def start_counting(group: ProcessGroup, backend: str) -> None:
    """Start counting, on a Gloo or NCCL group that nothing has used."""
    install()
    device = "cpu" if backend == "gloo" else f"cuda:{torch.cuda.current_device()}"
    _ledgers[group] = _Ledger(group.rank(), torch.device(device))


def forget(group: ProcessGroup) -> None:
    _ledgers.pop(group, None)


def device_of(group: ProcessGroup) -> torch.device:
    return _ledgers[group].device


def measure(group: ProcessGroup) -> Traffic | None:
    """None if the group isn't counted, or its traffic can't be known."""
    ledger = _ledgers.get(group)
    if ledger is None:
        return None
    # In this order, a transfer that is just starting can't pass for a collective.
    sequence: int = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    log = transfers.log_of(group)
    started = sum(route.started for route in transfer_log.routes_of(group))
    with _lock:
        ledger.settle()
        # NCCL's transfers have communicators of their own, which a probe doesn't reach.
        unreached = started and ledger.device.type != "cpu"
        if ledger.from_anyone or unreached or log.refused or not ledger.certain:
            return None
        collectives = max(sequence - started - ledger.other_steps, 0)
        return Traffic(collectives, (log.balance + ledger.balance) % 2**64)


def has_broken(group: ProcessGroup, peers: Iterable[int] | None = None) -> bool:
    """Whether a Gloo connection to one of these members, or to any, is known to be closed."""
    others = set(range(group.size()) if peers is None else peers) - {group.rank()}
    try:
        for gloo in groups.gloo_backends_of(group):
            for context in range(severing.contexts(gloo)):
                for peer in others:
                    with _counting(group, 1):
                        severing.receive_nothing(gloo, peer, context)
    except RuntimeError:
        return True
    return False


def is_cut_off(route: transfers.Route) -> bool:
    """Whether the transfers on a route over Gloo can't end well any more."""
    group = route.group()
    if group is None or not route.on_cpu:
        return False
    others = (rank for rank in range(group.size()) if rank != group.rank())
    return all(
        has_broken(group, [peer]) for peer in (others if route.peer is None else [route.peer])
    )


def has_closed(rank: int) -> bool | None:
    """Whether a connection to a rank of the world has closed. None if no Gloo group has it.

    That is so once the rank has died, left or begun to recover, but not while it is frozen.
    """
    answers = [
        has_broken(group, [places[rank]])
        for group, places in c10d._world.pg_group_ranks.copy().items()
        if rank in places
        and groups.gloo_backends_of(group)
        and not severing.is_severed(group)
        and group not in severing.independent
    ]
    return any(answers) if answers else None


@functools.cache
def install() -> None:
    """Put the counting between the user and torch, once for the whole process."""
    transfer_log.install()
    failed_collectives.install(has_broken)
    cls: Any = ProcessGroup
    plain_recv_anysource, plain_monitored_barrier = cls.recv_anysource, cls.monitored_barrier

    # pybind11 tells a subclass's override from a call to its base by these functions' names.
    def recv_anysource(self: ProcessGroup, tensors: Any, tag: Any) -> Any:
        work = plain_recv_anysource(self, tensors, tag)
        if ledger := _ledgers.get(self):
            with _lock:
                ledger.settle()
                ledger.from_anyone.append((work, tag))
        return work

    def monitored_barrier(self: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        # Rank 0 exchanges two messages with each of the others. They all count one collective.
        steps = 2 * (self.size() - 1 if self.rank() == 0 else 1)
        with _counting(self, 0):
            plain_monitored_barrier(self, *args, **kwargs)
        with _counting(self, steps - 1):
            pass

    for method in (recv_anysource, monitored_barrier):
        setattr(cls, method.__name__, waits.uncompiled(method))
    _doubt_functional_transfers()


@contextmanager
def _counting(group: ProcessGroup, steps: int) -> Iterator[None]:
    if ledger := _ledgers.get(group):
        with _lock:
            ledger.other_steps += steps
    try:
        yield
    except BaseException:
        _doubt(group)
        raise


def _doubt(group: ProcessGroup) -> None:
    if ledger := _ledgers.get(group):
        ledger.certain = False


@functools.cache  # The kernels last as long as the library does.
def _doubt_functional_transfers() -> torch.library.Library:
    """Uncounted, two sends that nobody receives would look like one collective."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _FUNCTIONAL_TRANSFERS:
        if packet := getattr(torch.ops._c10d_functional, name, None):
            for device in ("CPU", "CUDA"):
                library.impl(name, functools.partial(_functional_transfer, packet.default), device)
    return library


def _functional_transfer(op: Any, *args: Any) -> Any:
    named = args[-1]
    group = named if isinstance(named, dist.ProcessGroup) else c10d._resolve_process_group(named)
    _doubt(group)
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)
