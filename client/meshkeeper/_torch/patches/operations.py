"""Calls a listener just before each operation on a process group starts.

Patching `ProcessGroup`'s methods would miss whatever reaches a group from C++, such as functional
collectives and DDP's reducer, and torch's own hooks came only in 2.14 and don't give a transfer's
tag. But all of these paths end in one of the dispatcher's `c10d::` operators. So each operator
gets a kernel at `BackendSelect`, the last stop before the backend's own. Once anything listens,
that costs every operation of the process some microseconds.

What bypasses those operators is not seen:

- calls on a group's backend object, such as the messages inside a `monitored_barrier`;
- groups that are Python subclasses of `ProcessGroup`;
- the replay of a CUDA graph, though its capture is seen;
- symmetric memory, and libraries that use a communicator directly.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from . import waits


class IssuedOperation(NamedTuple):
    kind: str
    """`send`, `recv`, or a collective, named as in `torch.distributed`: `all_reduce`, say."""
    peer: int | None = None
    """A transfer's other end, as a rank of the group. None in a receive from anyone."""
    tag: int | None = None
    """None in a collective. NCCL ignores a transfer's tag."""
    timeout: float | None = None
    """In seconds. None except in a `monitored_barrier`."""

    @property
    def is_transfer(self) -> bool:
        return self.tag is not None


Listener = Callable[[IssuedOperation], Callable[[], None] | None]
Gate = Callable[[IssuedOperation, bool, Callable[..., Any]], Any]
"""Gets an operation, whether its tensors are on the CPU, and `start`, whose result it returns.

`start` may be given another `tag`, or a `timeout` in milliseconds for an operation that has none.
"""

_NO_TIMEOUT = -1

# An operator that is not named here is reported under its own name.
_KINDS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "recv_any_source_": "recv",
}

_listeners: weakref.WeakKeyDictionary[ProcessGroup, tuple[Listener, ...]]
_listeners = weakref.WeakKeyDictionary()
_gates: weakref.WeakKeyDictionary[ProcessGroup, Gate] = weakref.WeakKeyDictionary()
_screens: list[Callable[[ProcessGroup], None]] = []
_libraries: list[torch.library.Library] = []  # The kernels last as long as their library does.
_lock = threading.RLock()


def listen(group: ProcessGroup, callback: Listener) -> None:
    """Call `callback` on the thread that starts an operation, after any earlier listeners.

    It may block. If it raises, the operation doesn't start, and its caller gets the exception.
    It may return a function, which is called once the operation has started.
    The group is held weakly, so a callback that refers to it keeps it alive until `forget`.
    """
    with _lock:
        _install()
        _listeners[group] = (*_listeners.get(group, ()), callback)


def set_gate(group: ProcessGroup, gate: Gate | None) -> None:
    """Leave the start of each of the group's operations to `gate`, after its listeners."""
    with _lock:
        _install()
        if gate:
            _gates[group] = gate
        else:
            _gates.pop(group, None)


def screen(callback: Callable[[ProcessGroup], None]) -> None:
    """Call `callback` before each operation on any group. It may raise to refuse it."""
    with _lock:
        _install()
        _screens.append(callback)


def forget(group: ProcessGroup, callback: Listener | None = None) -> None:
    """Remove one of the group's listeners, or all of them."""
    with _lock:
        others = [other for other in _listeners.get(group, ()) if callback not in (None, other)]
        if others:
            _listeners[group] = tuple(others)
        else:
            _listeners.pop(group, None)


def _install() -> None:
    if not _libraries:
        _libraries.append(_register_kernels())


def _register_kernels() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "c10d":
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.c10d, packet), overload or "default")
        arguments = [argument.name for argument in operator._schema.arguments]
        if "process_group" in arguments:
            kernel = _kernel(operator, _KINDS.get(packet, packet.strip("_")), arguments)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@cache  # Calls on a keyset are slow, and a process meets only a few different ones.
def _read_keys(raw: int) -> tuple[Any, bool, bool]:
    """The keys below ours, whether the tensors are the meta tensors of tracing, and on the CPU."""
    keys: Any = torch.DispatchKey
    keyset = torch.DispatchKeySet.from_raw_repr(raw)
    below = keyset & torch._C._dispatch_keyset_full_after(keys.BackendSelect)
    return below, keyset.has(keys.Meta), keyset.has(keys.CPU)


def _kernel(operator: Any, kind: str, arguments: list[str]) -> Any:
    places = {name: place for place, name in enumerate(arguments)}
    group_at, tag_at = places["process_group"], places.get("tag")
    peer_at = places.get("dst", places.get("src"))
    collective = IssuedOperation(kind)
    unbox, redispatch = ProcessGroup.unbox, operator._handle.redispatch_boxed

    def start(keyset: Any, args: Any, kwargs: Any, **changes: int) -> Any:
        if not changes:
            return redispatch(keyset, *args, **kwargs)
        named = dict(zip(arguments, args, strict=False), **kwargs)
        if "timeout" not in places or named.get("timeout", _NO_TIMEOUT) != _NO_TIMEOUT:
            changes.pop("timeout", None)
        return redispatch(keyset, **(named | changes))

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset, is_traced, on_cpu = _read_keys(keyset.raw_repr())
        if is_traced:
            return redispatch(keyset, *args, **kwargs)
        group, operation = unbox(args[group_at]), collective
        if tag_at is not None:
            peer = None if peer_at is None else args[peer_at]
            operation = IssuedOperation(kind, peer, args[tag_at])
        elif kind == "monitored_barrier":
            operation = IssuedOperation(kind, timeout=args[places["timeout"]] / 1000)
        for check in _screens:
            check(group)
        followers = []
        for listener in _listeners.get(group, ()):
            if follower := listener(operation):
                followers.append(follower)
        if gate := _gates.get(group):
            started = gate(operation, on_cpu, partial(start, keyset, args, kwargs))
        else:
            started = redispatch(keyset, *args, **kwargs)
        for follower in followers:
            follower()
        return started

    return waits.uncompiled(kernel)
