"""A state as bytes in host memory, and a fresh state from those bytes.

The tensors' data lie side by side in one buffer, which is used again for later commits and travels
to another rank in one message. All else, the containers and plain values, is a small pickle that
refers to each tensor by its number.
"""

from __future__ import annotations

import collections
import datetime
import decimal
import enum
import fractions
import functools
import io
import math
import mmap
import pathlib
import pickle
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from xxhash import xxh3_64_intdigest

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError
from meshkeeper_proto.model.text import printable, quoted

from .._torch import dtensors
from .positions import Axis, Target, axes_of, root_dims

_ALIGNMENT = 64
_KEYS_SHOWN = 12
_PLAIN = (
    *(dict, list, tuple, set, frozenset, collections.deque, range, slice),
    *(int, float, complex, str, bytes, decimal.Decimal, fractions.Fraction, enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, pathlib.PurePath),
    *(numpy.ndarray, numpy.generic, numpy.dtype, torch.dtype, torch.device),
    # These go by name, and the pickles of the types above refer to some.
    *(type, types.FunctionType, types.BuiltinFunctionType),
)
_CUDA_HOST_REGISTER_PORTABLE = 1
_CHECKSUM_THREADS = 4
"""For tensors from a GPU, which arrive faster than one thread can read them."""


class HostBuffer:
    def __init__(self, size: int) -> None:
        # A shared mapping, or each write would copy a page for every forked data loader.
        self.memory = memoryview(mmap.mmap(-1, _aligned(max(size, 1))))
        self.data = torch.frombuffer(self.memory, dtype=torch.uint8)
        self._pinned = False
        self._views: dict[torch.dtype, torch.Tensor] = {}

    def viewed_as(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._views:
            self._views[dtype] = self.data.view(dtype)
        return self._views[dtype]

    def pin(self) -> None:
        """Let a GPU write here directly. torch's pinned allocator rounds up to a power of two."""
        if not self._pinned:
            cuda, address = torch.cuda.cudart(), self.data.data_ptr()
            status = cuda.cudaHostRegister(address, len(self.data), _CUDA_HOST_REGISTER_PORTABLE)
            torch.cuda.check_error(status)
            # The finalizer's reference keeps the memory mapped until it has been unpinned.
            weakref.finalize(self, _unpin, self.data).atexit = False
            self._pinned = True


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _unpin(data: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())


@dataclass(frozen=True, slots=True)
class Spread:
    """How a DTensor lies on its mesh."""

    axes: tuple[Axis, ...]
    spans: tuple[tuple[str, ...], ...]
    """For each axis, the dims of the root mesh that it stands for."""
    placements: tuple[Placement, ...]

    def mesh_in(self, target: Target) -> DeviceMesh:
        """The mesh on which a local shard that was copied with this spread is still right."""
        names = tuple(axis.name for axis in self.axes)
        split = [i for i, placement in enumerate(self.placements) if not placement.is_replicate()]
        for i in split:
            if along := target.replicated.intersection(self.spans[i]):
                raise InvalidMeshError(
                    f"is {self.placements[i]!r} on {names[i]!r}, but a DTensor's shard must be "
                    f"equal along the replicated dim {min(along)!r}. It can't be split along it."
                )
        try:
            mesh = dtensors.sub_mesh(target.root, names)
        except KeyError:
            raise InvalidMeshError(
                f"is on the dims {names}, but the mesh that restore was passed has "
                f"{target.position.dim_names}. Flatten a dim before restore, not after it."
            ) from None
        now = axes_of(mesh)
        for i in split:
            if now[i] != self.axes[i]:
                raise InvalidMeshError(
                    f"is the shard at {self.axes[i]}, but in the mesh that restore was passed "
                    f"this rank is at {now[i]}"
                )
        return mesh


@dataclass(eq=False, slots=True)
class StoredTensor:
    """One tensor, or the local shard of one DTensor."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    device: str
    """Only the type, since another rank has another index."""
    requires_grad: bool
    is_parameter: bool
    spread: Spread | None = None
    whole: tuple[torch.Size, tuple[int, ...]] | None = None
    """A DTensor's shape and stride, which uneven shards don't tell."""
    checksum: int = 0

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: HostBuffer) -> torch.Tensor:
        start = self.offset // self.dtype.itemsize
        return buffer.viewed_as(self.dtype).as_strided(self.shape, self.stride, start)

    def take_checksum(self, buffer: HostBuffer) -> None:
        layout = self.spread and self.spread.placements, self.whole, self.shape, self.stride
        kind = self.dtype, self.device, self.requires_grad, self.is_parameter
        seed = _checksum_of_repr((layout, kind))
        self.checksum = xxh3_64_intdigest(buffer.memory[self.offset : self.end], seed)


@functools.lru_cache(maxsize=4096)
def _checksum_of_repr(value: object) -> int:
    """Cached, since for a small tensor this takes longer than the checksum of its data."""
    return xxh3_64_intdigest(repr(value).encode())


@dataclass(slots=True)
class Outline:
    """All of a state but its tensors' data."""

    pickled: bytes
    tensors: list[StoredTensor]

    @property
    def size(self) -> int:
        """Of the data, if it has no gaps."""
        return self.tensors[-1].end if self.tensors else 0

    def skeleton(self) -> Any:
        """The state, with a `StoredTensor` in place of each tensor."""
        return _Assembler(self.pickled, self.tensors).load()

    @staticmethod
    def of_skeleton(skeleton: object) -> Outline:
        """For a part of a state. Its tensors stay where they are in the buffer, with gaps."""
        file = io.BytesIO()
        pickler = _SkeletonPickler(file)
        pickler.dump(skeleton)
        return Outline(file.getvalue(), pickler.tensors)

    def runs(self) -> list[tuple[int, int]]:
        """For each stretch of data with no gap, the number of its first tensor and its length."""
        lengths: dict[int, int] = {}
        first = 0
        for number, tensor in enumerate(self.tensors):
            if tensor.offset != _aligned(self.tensors[number - 1].end):
                first = number
            lengths[first] = tensor.end - self.tensors[first].offset
        return [(first, length) for first, length in lengths.items() if length]

    def close_gaps(self) -> None:
        end = 0
        for tensor in self.tensors:
            tensor.offset = _aligned(end)
            end = tensor.end


class Dissection(pickle.Pickler):
    """Takes a state apart. A state that can't be copied raises, before anything is written."""

    def __init__(self, state: object, target: Target | None, checked: set[Spread]) -> None:
        """With a `target`, DTensors that it could not restore are refused, unless `checked`."""
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._target, self._checked = target, checked
        self._sources: list[torch.Tensor] = []
        self._spreads: dict[tuple[int, tuple[Placement, ...]], Spread] = {}
        self._at: object = state
        self.outline = Outline(b"", [])
        try:
            self.dump(state)
        except (InvalidConfigError, InvalidMeshError) as error:
            raise type(error)(f"{_path_to(self._at, state)} {error}") from None
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise InvalidConfigError(
                f"{_path_to(self._at, state)} can't be copied: {printable(str(error))}"
            ) from error
        self.outline.pickled = file.getvalue()

    def write(self, buffer: HostBuffer, with_checksums: bool) -> None:
        """A checksum is taken right after its copy, while the bytes are still in a cache."""
        if any(source.is_cuda for source in self._sources):
            buffer.pin()
        arriving = []
        for stored, source in zip(self.outline.tensors, self._sources, strict=True):
            stored.within(buffer).copy_(source, non_blocking=source.is_cuda)
            if source.is_cuda:
                arriving.append((stored, torch.cuda.current_stream(source.device).record_event()))
            elif with_checksums:
                stored.take_checksum(buffer)
        with ThreadPoolExecutor(_CHECKSUM_THREADS, "meshkeeper-checksums") as pool:
            jobs = []
            for stored, arrival in arriving:
                arrival.synchronize()
                if with_checksums:
                    jobs.append(pool.submit(stored.take_checksum, buffer))
            for job in jobs:
                job.result()

    def reducer_override(self, value: Any) -> Any:
        """pickle asks this once about each object that is not of its most basic types."""
        self._at = value
        if isinstance(value, torch.Tensor):
            self._add(value)
            return _tensor_number, (len(self._sources) - 1,)
        if isinstance(value, _PLAIN):
            return NotImplemented
        advice = ""
        if hasattr(value, "state_dict"):
            advice = " Commit its state_dict() instead."
        if is_stateful(value):
            advice += " Only at the top level of the state does commit call that itself."
        raise InvalidConfigError(
            f"can't be copied: it is of the type {type(value).__name__}, and a state is made of "
            f"dicts, lists, tuples, tensors, DTensors and plain values.{advice}"
        )

    def _add(self, tensor: torch.Tensor) -> None:
        local = dtensors.arrived(tensor.to_local() if isinstance(tensor, DTensor) else tensor)
        if kind := _unusual(local):
            raise InvalidConfigError(f"can't be copied: it is {kind}")
        # The stride that torch gives a copy: the same, unless there are gaps or overlaps.
        dense = local if local.is_contiguous() else torch.empty_like(local, device="meta")
        stored = StoredTensor(
            _aligned(self.outline.size),
            local.dtype,
            tuple(local.shape),
            dense.stride(),
            local.device.type,
            tensor.requires_grad and tensor.is_leaf,
            isinstance(tensor, torch.nn.Parameter),
        )
        if isinstance(tensor, DTensor):
            stored.spread, stored.whole = self._spread_of(tensor), (tensor.shape, tensor.stride())
        self.outline.tensors.append(stored)
        self._sources.append(local)

    def _spread_of(self, tensor: DTensor) -> Spread:
        mesh, placements = tensor.device_mesh, tuple(tensor.placements)
        if known := self._spreads.get((id(mesh), placements)):
            return known
        axes = axes_of(mesh)
        if not axes:
            raise InvalidMeshError(
                "can't be copied: its mesh has no names for its dims, or lacks this rank"
            )
        spread = Spread(axes, tuple(root_dims(mesh, axis.name) for axis in axes), placements)
        if self._target and spread not in self._checked:
            spread.mesh_in(self._target)
            self._checked.add(spread)
        self._spreads[id(mesh), placements] = spread
        return spread


def is_stateful(value: object) -> bool:
    """Whether it fits torch's `Stateful`, which is slow to import, and can't be copied as it is."""
    methods = ("state_dict", "load_state_dict")
    return not isinstance(value, _PLAIN) and all(hasattr(value, name) for name in methods)


def _unusual(tensor: torch.Tensor) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}, and only torch's own tensors and DTensors can be"
    if tensor.is_meta:
        return "on the meta device, where it has no data"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    return ""


def name_path(keys: Sequence[object]) -> str:
    """Such as `state['optimizer'][0]`."""
    return "state" + "".join(f"[{quoted(key)}]" for key in keys[:_KEYS_SHOWN])


def _path_to(wanted: object, state: object) -> str:
    seen: set[int] = set()
    queue: collections.deque[tuple[tuple[object, ...], object]] = collections.deque([((), state)])
    while queue:
        keys, value = queue.popleft()
        if value is wanted:
            return name_path(keys)
        if id(value) not in seen:
            seen.add(id(value))
            queue.extend(((*keys[:_KEYS_SHOWN], key), part) for key, part in _parts(value))
    return "a part of the state"


def _parts(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _tensor_number(number: int) -> int:
    """Marks a tensor's place in the pickle. `_Assembler` puts the tensor there instead."""
    return number


class _SkeletonPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[StoredTensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return NotImplemented
        self.tensors.append(value)
        return _tensor_number, (len(self.tensors) - 1,)


class _Assembler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor_number else found


def rebuild(outline: Outline, buffer: HostBuffer, target: Target) -> Any:
    """A state that shares no memory with the buffer, with its DTensors on the target's mesh."""
    meshes: dict[Spread, DeviceMesh] = {}
    tensors = []
    for stored in outline.tensors:
        tensor = stored.within(buffer).to(stored.device, copy=True)
        if (spread := stored.spread) and stored.whole:
            if spread not in meshes:
                try:
                    meshes[spread] = spread.mesh_in(target)
                except InvalidMeshError as error:
                    raise InvalidMeshError(f"a DTensor of the committed state {error}") from None
            shape, stride = stored.whole
            tensor = DTensor.from_local(
                tensor, meshes[spread], spread.placements, shape=shape, stride=stride
            )
        if stored.is_parameter:
            tensor = torch.nn.Parameter(tensor, stored.requires_grad)
        tensors.append(tensor.requires_grad_(stored.requires_grad))
    return _Assembler(outline.pickled, tensors).load()
