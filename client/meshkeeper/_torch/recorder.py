"""Reads torch's flight recorders, which note each operation as it starts and as it ends.

There is one for Gloo and one for NCCL, and each can be read in two ways. Its counts cost some
microseconds, but don't say which group they belong to. Its entries say everything, and hold the GIL
for tens of milliseconds.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from meshkeeper_proto.model.ranks import Ranks

from . import captures, groups
from .patches import graphs, transfer_log

GLOO = "gloo"

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_ON_BY_DEFAULT = torch.__version__ >= "2.11.0a0.dev0"
_DEFAULT_SIZE = 2000
_CPU_HALF = "/cpu"

# Such as "gloo:all_reduce", "nccl:_all_gather_base" and "nccl:recv 0<-1".
_TITLE = re.compile(r"(?:\w+:)?_?(?P<kind>\w*)(?: \d+(?:->|<-)(?P<peer>\d+))?")
_KIND = re.compile(r"barrier$|^(all_reduce|all_gather|reduce_scatter|all_to_all)")
_FINISHED = rb'"(\d+)":\{"last_completed_collective":"(-?\d+)","last_enqueued_collective":"'
_COUNT = re.compile(_FINISHED + rb"(-?\d+)")
_UNEQUAL_COUNT = re.compile(_FINISHED + rb'(?!\2")(-?\d+)')
_FINISHED_COUNT = re.compile(rb'"last_completed_collective":"(-?\d+)')
_EQUAL_INPUTS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


Key = tuple[str, str]
"""A recorder, and the number that it has given a group."""


class Count(NamedTuple):
    """The latest operation of one group to start, and the latest to end."""

    started: int
    finished: int


@dataclass(slots=True)
class Recorded:
    key: Key
    group: str
    kind: str
    number: int
    """Among the group's collectives. A transfer has that of the collective before it."""
    size: str
    peer: int | None
    """A rank of the group."""
    is_transfer: bool
    finished: bool
    started_at: float
    """Seconds since the Unix epoch."""

    @property
    def owner(self) -> tuple[str, bool]:
        return self.group, self.key[0] == GLOO


@dataclass(frozen=True, slots=True)
class GroupFacts:
    """What is known of a group without the recorder."""

    name: str
    """torch's. Each backend numbers its own operations, so of two, Gloo adds "/cpu" to the name."""
    is_gloo: bool
    description: str
    members: Ranks
    place: int
    """This process's rank in the group."""
    collectives: int
    """How many it has started. On Gloo it may be too high, since other things move the count."""
    routes: tuple[transfer_log.Route, ...]
    is_connecting: bool
    """NCCL has been given its first collective, which it records once all members are there."""
    recorder_id: str | None = None
    """Where it is known, this tells the group's entries from those of an earlier namesake."""

    @property
    def owner(self) -> tuple[str, bool]:
        """Equal to that of its entries."""
        return self.name.removesuffix(_CPU_HALF), self.is_gloo


def turn_on() -> None:
    """Before 2.11 the recorders are off by default. They read their size with the first group."""
    if not _ON_BY_DEFAULT and not any(map(os.getenv, _SIZE_VARIABLES)) and not groups.registered():
        os.environ[_SIZE_VARIABLES[0]] = str(_DEFAULT_SIZE)


def is_on() -> bool:
    size = next(filter(None, map(os.getenv, _SIZE_VARIABLES)), None)
    return _ON_BY_DEFAULT if size is None else bool(re.match(r"\s*\+?0*[1-9]", size))


@functools.cache
def _dumps() -> dict[str, Callable[[bool, bool], bytes]]:
    module: Any = torch._C._distributed_c10d
    dumps = {GLOO: module._dump_fr_trace_json}
    if hasattr(module, "_dump_nccl_trace_json"):
        graphs.note_captures()
        dumps["nccl"] = module._dump_nccl_trace_json
        if "backend:" in module._dump_fr_trace_json.__doc__:  # Then "nccl" is a new backend.
            dumps["nccl2"] = functools.partial(module._dump_fr_trace_json, backend="nccl2")
    return dumps


def counts() -> dict[Key, Count]:
    """Of every group that this process has ever used."""
    return _read_counts(_COUNT, statuses())


def statuses() -> dict[str, bytes]:
    """By recorder that has seen any operation: its counts, unread."""
    # What comes before lists every member of every group, and can be a megabyte long.
    found = {name: d(False, False).rpartition(b'"pg_status":')[2] for name, d in _dumps().items()}
    return {name: text for name, text in found.items() if not text.startswith(b"{}")}


def unfinished(texts: Mapping[str, bytes]) -> dict[Key, Count]:
    """A recorder never forgets a group, so this passes over the idle ones without reading them."""
    return _read_counts(_UNEQUAL_COUNT, texts)


def total_finished(texts: Mapping[str, bytes]) -> int:
    """This is equal on ranks that have come equally far in the same program."""
    return sum(max(int(n), 0) for text in texts.values() for n in _FINISHED_COUNT.findall(text))


def _read_counts(pattern: re.Pattern[bytes], texts: Mapping[str, bytes]) -> dict[Key, Count]:
    return {
        (recorder, number.decode()): Count(int(started), int(finished))
        for recorder, text in texts.items()
        for number, finished, started in pattern.findall(text)
    }


def entries() -> list[Recorded]:
    """The latest operations, oldest first. Gloo's transfers are not among them.

    Nor are NCCL's operations while a CUDA graph is captured, since their dump queries events.
    """
    found = []
    for recorder, dump in _dumps().items():
        with captures.beginning:
            text = b"{}" if captures.under_way and recorder != GLOO else dump(True, False)
        found += _read_entries(recorder, json.loads(text).get("entries", []))
    return sorted(found, key=lambda entry: entry.started_at)


def _read_entries(recorder: str, records: list[Any]) -> list[Recorded]:
    # A destroyed group's entries stay, and a later group may have its name.
    newest = {record["process_group"][0]: record["pg_id"] for record in records}
    found: list[Recorded] = []
    batches: dict[tuple[int, int], list[Recorded]] = {}
    last_operation = None
    for record in records:
        name, (kind, peer) = record["process_group"][0], _read_title(record["profiling_name"])
        is_transfer = kind in ("send", "recv")
        if record["pg_id"] != newest[name] or (is_transfer and recorder == GLOO):
            continue
        entry = Recorded(
            (recorder, str(record["pg_id"])),
            name,
            kind,
            record["collective_seq_id"],
            _size(record) if kind in _EQUAL_INPUTS else "",
            peer,
            is_transfer,
            record["retired"] or record["state"] == "completed",
            record["time_created_ns"] / 1e9,
        )
        # The transfers of a batch never end. One more entry, which follows them, does.
        batch = batches.setdefault((record["pg_id"], record["p2p_seq_id"]), [])
        if is_transfer:
            batch.append(entry)
        elif kind == "coalesced" and batch and record["op_id"] == last_operation:
            for transfer in batch:
                transfer.finished = entry.finished
            continue
        last_operation = record["op_id"]
        found.append(entry)
    return found


@functools.lru_cache(maxsize=1024)
def _read_title(title: str) -> tuple[str, int | None]:
    parts = _TITLE.match(title)
    assert parts
    plain = _KIND.search(parts["kind"].replace("all_reduce_barrier", "barrier"))
    kind = plain[0] if plain else "recv" if parts["kind"].startswith("recv") else parts["kind"]
    return kind, int(parts["peer"]) if parts["peer"] else None


def _size(record: Any) -> str:
    """Shapes may differ between members, as long as they hold as many elements."""
    if not (dtypes := record["input_dtypes"]):
        return ""
    elements = sum(map(math.prod, record["input_sizes"]))
    return f"{_DTYPES.get(dtypes[0], dtypes[0].lower())}[{elements}]"


_members: weakref.WeakKeyDictionary[ProcessGroup, Ranks] = weakref.WeakKeyDictionary()
_connected: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def used_groups() -> list[GroupFacts]:
    """The groups with other members on which this process has started anything."""
    found: list[GroupFacts] = []
    for group in groups.registered():
        with suppress(KeyError, RuntimeError):  # It is being built or destroyed, or counts nothing.
            backends = groups.backends_of(group) if group.size() > 1 else []
            found += (_facts(group, backend, len(backends) > 1) for backend in backends)
    return [facts for facts in found if facts.collectives or facts.routes]


def forget_members(group: ProcessGroup) -> None:
    """After they have been given other numbers."""
    _members.pop(group, None)


def _facts(group: ProcessGroup, backend: Any, is_one_of_two: bool) -> GroupFacts:
    if group not in _members:
        places = c10d._world.pg_group_ranks[group]
        _members[group] = Ranks.of(sorted(places, key=places.__getitem__))
    is_gloo = isinstance(backend, torch.distributed.ProcessGroupGloo)
    routes = transfer_log.routes_of(group)
    if is_one_of_two:
        routes = tuple(route for route in routes if route.on_cpu == is_gloo)
    sequence = getattr(backend, "_get_sequence_number_for_group", int)()
    recorder_id = str(backend.uid) if type(backend).__name__ == "ProcessGroupNCCL" else None
    return GroupFacts(
        group.group_name + (_CPU_HALF if is_gloo and is_one_of_two else ""),
        is_gloo,
        "" if group.group_desc == "undefined" else group.group_desc.removeprefix("mesh_"),
        _members[group],
        group.rank(),
        max(sequence - sum(route.started for route in routes), 0) if is_gloo else sequence,
        routes,
        sequence == 1 and recorder_id is not None and not _has_connected(group, recorder_id),
        recorder_id,
    )


def _has_connected(group: ProcessGroup, recorder_id: str) -> bool:
    """NCCL's recorder counts a group from then on. Asking the backend could block on its lock."""
    if group not in _connected and ("nccl", recorder_id) in counts():
        _connected.add(group)
    return group in _connected
