"""Breaking a group's connections, which frees whoever is blocked on it.

On Gloo the blocked operation raises, here and in the peers. On NCCL only this process is freed, and
the operation ends without an error, with rubbish in its output; only later ones raise. So whoever
relies on a result has to ask `failure` first.
"""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import captures, gloo_internals, groups, transfers

_UNUSED_TAG = 0x7FFF4D00
_DRAIN = timedelta(seconds=0.25)
_ABORT_SECONDS = 60.0
_WIND_DOWN_SECONDS = 5.0
_NO_DEVICE = "cuda:127"

_plain_wait: Any = dist.Work.wait  # Not the patched one: the waits in here are meant to fail.

independent: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
"""Groups whose failure is not the job's, such as a link's. Their maker adds them."""
_failures: weakref.WeakKeyDictionary[ProcessGroup, str] = weakref.WeakKeyDictionary()
_failed_operations: weakref.WeakKeyDictionary[ProcessGroup, str] = weakref.WeakKeyDictionary()
_aborts: weakref.WeakKeyDictionary[ProcessGroup, list[threading.Thread]]
_aborts = weakref.WeakKeyDictionary()
"""Has every severed group."""
_lock = threading.RLock()

_severed: set[Any] = set()
"""The Gloo backends that were severed since the last `sweep`."""
_stuck: list[tuple[Any, dist.Work]] = []
"""Each with a barrier that ends when its stuck operation has timed out."""
_winding_down: list[Any] = []
"""Aborted backends whose watchdog may still run. Freeing one waits for that, for minutes."""
# Leaked on purpose: freeing a stuck backend would hold up the interpreter's exit until then.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_severed, _stuck, _winding_down)))


def sever(
    doomed: Iterable[ProcessGroup],
    reason: str = "its connections were closed",
    *,
    gloo_only: bool = False,
) -> None:
    """May be called from any thread, and again. Returns when all of the groups are broken."""
    doomed = list(doomed)
    if gloo_only:  # A group with another backend stays half alive, so it doesn't count as severed.
        for group in [group for group in doomed if not is_on_gloo(group)]:
            doomed.remove(group)
            for gloo in groups.gloo_backends_of(group):
                _sever_gloo(gloo)
                _severed.add(gloo)
    with _lock:
        fresh = [group for group in dict.fromkeys(doomed) if group not in _aborts]
        for group in fresh:
            note_failure(group, reason)  # Before any thread is freed, and asks.
            _aborts[group] = []
        # Gloo first, or a thread that NCCL sets free could still send its rubbish over Gloo.
        for group in fresh:
            for gloo in groups.gloo_backends_of(group):
                _sever_gloo(gloo)
                _severed.add(gloo)
        # One after another, NCCL's aborts can wait for each other for ever. ncclGroupStart is no
        # help: it holds for one thread, and torch makes each abort on a thread of its own.
        for group in fresh:
            for backend in groups.backends_of(group):
                if not isinstance(backend, dist.ProcessGroupGloo) and hasattr(backend, "abort"):
                    _aborts[group].append(_start_abort(backend))
        aborts = [thread for group in doomed for thread in _aborts[group]]
    captures.reset_graphs_of([group for group in fresh if _aborts[group]])
    transfers.interrupt_all(fresh)
    deadline = time.monotonic() + _ABORT_SECONDS
    for thread in aborts:
        thread.join(max(deadline - time.monotonic(), 0))


def is_on_gloo(group: ProcessGroup) -> bool:
    return groups.backends_of(group) == groups.gloo_backends_of(group)


def is_severed(group: ProcessGroup) -> bool:
    return group in _aborts


def failure(group: ProcessGroup) -> str | None:
    """Why the group's results can't be trusted: it was severed, or an operation on it failed."""
    return _failures.get(group) or watchdog_error(group)


def note_failure(group: ProcessGroup, reason: str) -> None:
    _failures.setdefault(group, reason)


def note_failed_operation(group: ProcessGroup, reason: str) -> None:
    note_failure(group, reason)
    _failed_operations.setdefault(group, reason)


def failed_operation(group: ProcessGroup) -> str | None:
    """How an operation on the group has failed. A group that was severed while idle has none."""
    return _failed_operations.get(group) or (None if is_severed(group) else watchdog_error(group))


def watchdog_error(group: ProcessGroup) -> str | None:
    """What torch's watchdog has found. It raises nothing in the thread that made the operation."""
    for backend in groups.backends_of(group):
        if not isinstance(backend, dist.ProcessGroupGloo):
            with suppress(AttributeError, RuntimeError):  # Other backends need not tell.
                if (error := backend.get_error().name) != "SUCCESS":
                    return f"an operation {'timed out' if error == 'TIMEOUT' else 'failed'}"
    return None


def close_open_batches() -> None:
    """Call it on the training thread, after a failure and before it uses NCCL again.

    If `batch_isend_irecv` raises, torch leaves its ncclGroupStart open. NCCL would then hold back
    every later operation of the thread, on any group, and report no error.
    """
    while c10d._world.pg_coalesce_state:
        group, _ = c10d._world.pg_coalesce_state.popitem()
        for backend in groups.backends_of(group):
            with suppress(AttributeError, RuntimeError):  # Only the older NCCL backend has it.
                backend._group_end()
    close_refused_transfers()


def close_refused_transfers() -> None:
    """A single send or receive has an ncclGroupStart too, which stays open if NCCL refuses it.

    NCCL does so once it has seen a network error. torch doesn't count these starts, and its own
    `_group_end` would make its count negative. A build that links NCCL statically is out of reach.
    """
    if torch.cuda.is_initialized() and (end := getattr(ctypes.CDLL(None), "ncclGroupEnd", None)):
        while end() == 0:  # The outermost repeats the refusal, and one too many is an error too.
            pass


def receive_nothing(gloo: Any, peer: int, context: int) -> dist.Work:
    """Start a receive that no send will meet. Raises if the connection to the peer has broken."""
    buffer = torch.empty(1, dtype=torch.uint8, device="cpu")
    work: dist.Work = gloo.recv([buffer], peer, _UNUSED_TAG + context)
    return work


def contexts(gloo: Any) -> int:
    """Gloo has a set of connections for each network interface. An operation's tag picks one."""
    return max(1, len(gloo.options._devices))


def sweep(only: Iterable[Any] | None = None) -> None:
    """Let go of the severed groups.

    One with an operation that `gloo_internals` couldn't end stays, since freeing it would wait for
    the group's timeout.
    """
    with _lock:
        _stuck[:] = [(gloo, barrier) for gloo, barrier in _stuck if not barrier.is_completed()]
    for gloo in list(_severed if only is None else only):
        if gloo in _severed and (barrier := _unfinished_barrier(gloo)):
            with _lock:
                _stuck.append((gloo, barrier))
        _severed.discard(gloo)


def _sever_gloo(gloo: Any) -> None:
    """Gloo's abort() does nothing, but a receive that times out closes all of its context's pairs.

    A pair that is closed already fails the receive without that effect, so every peer is tried.
    """
    for context in range(contexts(gloo)):
        for peer in range(gloo.size()):
            if peer != gloo.rank():
                with suppress(RuntimeError):
                    _plain_wait(receive_nothing(gloo, peer, context), timedelta(milliseconds=1))
    gloo_internals.fail_cut_messages(gloo, contexts(gloo))


def _start_abort(backend: Any) -> threading.Thread:
    def abort() -> None:
        # An abort ends only the communicators that exist. torch would still make a new one for a
        # first operation, and wait in it for ever. It refuses to on any but the bound device.
        if hasattr(backend, "_is_initialized"):
            backend.bound_device_id = torch.device(_NO_DEVICE)
        # After an abort that outlasts the group's timeout, torch leaves its monitor running.
        with suppress(AttributeError, RuntimeError):
            backend.set_timeout(timedelta(seconds=_ABORT_SECONDS))
        with suppress(RuntimeError):
            backend.abort()
        _winding_down.append(backend)
        letting_go = threading.Timer(_WIND_DOWN_SECONDS, _winding_down.pop, [0])
        letting_go.name, letting_go.daemon = "meshkeeper-abort", True
        letting_go.start()

    thread = threading.Thread(target=abort, name="meshkeeper-abort", daemon=True)
    thread.start()
    return thread


def _unfinished_barrier(gloo: Any) -> dist.Work | None:
    # A barrier waits for the operations before it, but only up to the first that fails.
    for _ in range(2):
        barrier: dist.Work = gloo.barrier()
        with suppress(RuntimeError):
            _plain_wait(barrier, _DRAIN)
        if not barrier.is_completed():
            return barrier
    return None
