"""Ends the operations that Gloo forgets when a connection breaks.

Gloo fails the operations that wait for a broken connection, but not those whose message was under
way. Such an operation lasts until the group's timeout. Whoever waits for it, in Python or in C++,
stays blocked, and it keeps its tensors and the group's threads and descriptors.

The functions that would end it have no Python binding, so they are called through ctypes, and only
on an object whose table of virtual functions proves its class. Memory is read through /proc, where
a wrong address is an error and no crash. On a build of torch that lacks the symbols, or whose
objects look different, nothing is called, and the operation lasts as long as in plain torch.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch.distributed import Work

log = logging.getLogger("meshkeeper")

_WORD = ctypes.sizeof(c_void_p)

_BACKEND = "N4c10d16ProcessGroupGloo"
_PAIR = "N4gloo9transport3tcp4Pair"
_BUFFER = "N4gloo9transport3tcp13UnboundBuffer"
_PREPARE_READ = f"_Z{_PAIR}11prepareReadERNS1_2OpERNS_12NonOwningPtrINS1_13UnboundBufferEEER5iovec"
_SIGNAL_EXCEPTION = f"_Z{_BUFFER}15signalExceptionENSt15__exception_ptr13exception_ptrE"
_COPY_EXCEPTION = "_ZNSt15__exception_ptr13exception_ptrC1ERKS0_"

# A connection is a `gloo::transport::tcp::Pair`. It ends with the `Op` that it is receiving, a
# `std::deque` of those that it is sending, and the exception that has closed it. Sizes and offsets
# are in words.
_PAIR_WORDS_AT_MOST = 128
_OP_WORDS, _OP_OPCODE, _OP_BUFFER, _OP_BYTES_READ = 13, 1, 7, 9
_PREAMBLE_WORDS, _SEND_UNBOUND_BUFFER = 6, 1
_DEQUE_WORDS = 10
_DEQUE_BLOCK_BYTES = 4 * _OP_WORDS * _WORD

Read = Callable[[int, int], tuple[int, ...]]
"""Returns a number of words from an address."""


class _SharedPointer(ctypes.Structure):
    # C++ returns one through memory, which ctypes does only for more than two words.
    _fields_ = (("target", c_void_p), ("counts", c_void_p), ("padding", c_void_p))


def abort_transfer(work: Work) -> None:
    """Make the wait for a send or a receive return False, now or when it starts."""
    address = _address_of(work)
    with _where_possible():
        for name in (f"{_BACKEND}8SendWork", f"{_BACKEND}8RecvWork"):
            if address and c_void_p.from_address(address).value == _vtable(name):
                _function(f"_Z{name}5abortEv")(c_void_p(address))


def fail_cut_messages(gloo: Any, contexts: int) -> None:
    """Fail the operations whose messages were cut off. All connections must have been closed."""
    with _where_possible(), _memory() as read:
        backend = _address_of(gloo)
        if read(backend, 1) != (_vtable(_BACKEND),):
            return
        get_context = _function(f"_Z{_BACKEND}10getContextEj", _SharedPointer)
        get_pair = _function("_ZN4gloo7Context7getPairEi", ctypes.POINTER(c_size_t))
        for index in range(contexts):
            context = get_context(c_void_p(backend), index)
            try:
                for peer in set(range(gloo.size())) - {gloo.rank()}:
                    _fail_messages_of(get_pair(c_void_p(context.target), peer)[0], read)
            finally:
                _assign(context)


def _fail_messages_of(pair: int, read: Read) -> None:
    words = read(pair, _PAIR_WORDS_AT_MOST)
    if words[0] != _vtable(_PAIR):
        raise ValueError("its connections are not plain TCP")
    places = range(_OP_WORDS, len(words) - _DEQUE_WORDS)
    queue = next((at for at in places if _is_deque_of_ops(words[at : at + _DEQUE_WORDS])), None)
    if queue is None:
        raise ValueError("its connections have an unknown layout")
    if not words[queue + _DEQUE_WORDS]:  # An open connection may change while it is read.
        return
    exception = c_void_p(words[queue + _DEQUE_WORDS])
    sending = _ops_in(words[queue : queue + _DEQUE_WORDS], read)
    for op in (pair + (queue - _OP_WORDS) * _WORD, *sending):
        target, counts = read(op + _OP_BUFFER * _WORD, 2)
        buffer = _SharedPointer()
        if target:
            _assign(buffer, target, counts)  # The operation may be ending, and freeing its buffer.
        try:
            if buffer.target and read(buffer.target, 1) == (_vtable(_BUFFER),):
                copy = c_void_p()
                _function(_COPY_EXCEPTION)(byref(copy), byref(exception))
                _function(_SIGNAL_EXCEPTION)(c_void_p(buffer.target), byref(copy))
        finally:
            _assign(buffer)


def _is_deque_of_ops(words: tuple[int, ...]) -> bool:
    """Each of a deque's two iterators has its element, and the start and the end of its block."""
    return all(
        end - start == _DEQUE_BLOCK_BYTES and start <= element < end
        for element, start, end in (words[2:5], words[6:9])
    )


def _ops_in(deque: tuple[int, ...], read: Read) -> Iterator[int]:
    _, _, op, _, block_end, block, end, *_ = deque
    while op != end:
        yield op
        op += _OP_WORDS * _WORD
        if op == block_end:
            block += _WORD
            (op,) = read(block, 1)
            block_end = op + _DEQUE_BLOCK_BYTES


def _assign(pointer: _SharedPointer, target: int = 0, counts: int = 0) -> None:
    """Do C++'s `pointer = weak.lock()`, for the weak pointer with these words or an expired one.

    That takes atomic instructions, and torch exports no function for it. But `Pair::prepareRead`
    does just that, and touches no pair, when it is given the payload of an empty message.
    """
    expired, op, unused = (c_size_t * 2)(), (c_size_t * _OP_WORDS)(), (c_size_t * 2)()
    op[_OP_OPCODE], op[_OP_BYTES_READ] = _SEND_UNBOUND_BUFFER, _PREAMBLE_WORDS * _WORD
    op[_OP_BUFFER], op[_OP_BUFFER + 1] = target, counts or ctypes.addressof(expired)
    _function(_PREPARE_READ)(None, op, byref(pointer), unused)


@contextmanager
def _where_possible() -> Iterator[None]:
    try:
        yield
    except (OSError, AttributeError, ValueError) as error:
        _warn_once(str(error))


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning(
        "with this build of Gloo, an operation whose message was cut off waits for the group's "
        "timeout: %s",
        cause,
    )


@contextmanager
def _memory() -> Iterator[Read]:
    def read(address: int, count: int) -> tuple[int, ...]:
        data = os.pread(file.fileno(), count * _WORD, address)
        return struct.unpack(f"{len(data) // _WORD}N", data)

    with open("/proc/self/mem", "rb", buffering=0) as file:
        yield read


def _address_of(bound: object) -> int:
    """pybind11 keeps the address of the C++ object right behind Python's header."""
    return c_size_t.from_address(id(bound) + object.__basicsize__).value


@functools.cache
def _vtable(name: str) -> int:
    """The first word of the objects of a class."""
    return ctypes.addressof(c_void_p.in_dll(_library(), f"_ZTV{name}E")) + 2 * _WORD


@functools.cache
def _function(symbol: str, result: Any = None) -> Any:
    function = _library()[symbol]
    function.restype = result
    return function


@functools.cache
def _library() -> ctypes.CDLL:
    (path,) = Path(torch.__file__).parent.glob("lib/libtorch_cpu.*")
    return ctypes.CDLL(str(path))
