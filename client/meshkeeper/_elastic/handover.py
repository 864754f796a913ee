"""Sends copies of a commit from rank to rank, and decides who sends which."""

from __future__ import annotations

import itertools
import logging
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .copies import Copies, Copy
from .tree import PeerChannel
from .votes import Voters

log = logging.getLogger("meshkeeper")

_LENGTH_TAG, _PICKLE_TAG, _FIRST_DATA_TAG = range(3)


def choose_sources(needs: Sequence[str], offers: Sequence[Sequence[str]]) -> list[int | None]:
    """For each rank, one that has the copy which it needs: itself, or the least busy other."""
    holders: dict[str, list[int]] = {}
    for rank, names in enumerate(offers):
        for name in names:
            holders.setdefault(name, []).append(rank)
    asked: Counter[str] = Counter()
    sources: list[int | None] = []
    for rank, name in enumerate(needs):
        if not name or name in offers[rank]:
            sources.append(rank)
        elif name in holders:
            sources.append(holders[name][asked[name] % len(holders[name])])
            asked[name] += 1
        else:
            sources.append(None)
    return sources


def fetch(
    peers: Voters, copies: Copies, needs: Sequence[Sequence[str]], offer: Mapping[str, Copy]
) -> dict[str, Copy] | None:
    """Get this rank the copies that it needs. None, on all ranks, if any rank can't have its own.

    All ranks call this with the same `needs`, which has the names that each of them needs. `offer`
    has this rank's copies by name. A worker whose rank has changed may be sending one shard while
    it receives another, so it must keep both until every rank has its own.
    """
    offers, me = peers.gather(list(offer)), peers.rank
    rounds = list(itertools.zip_longest(*needs, fillvalue=""))
    plan = [(names, choose_sources(names, offers)) for names in rounds]
    for names, sources in plan:
        if None in sources:
            log.warning(
                "commit %d can't be restored: no live worker has a copy of %s",
                copies.newest.count,
                names[sources.index(None)],
            )
            return None
    found = dict(offer)
    for names, sources in plan:
        outgoing = {
            rank: offer[names[rank]] for rank, source in enumerate(sources) if source == me != rank
        }
        source = sources[me]
        for copy in transfer(peers, copies, outgoing, [] if source in (None, me) else [source]):
            if copy:
                found[names[me]] = copy
    return {name: found[name] for name in needs[me]}


def transfer(
    peers: Voters, copies: Copies, outgoing: Mapping[int, Copy | None], sources: Sequence[int]
) -> list[Copy | None]:
    """Send each rank its copy, and receive one from each source. Those are added to `copies`."""
    with peers.talking():
        channels = peers.tree.channels([*outgoing, *sources])
        sending = [work for rank, copy in outgoing.items() for work in _send(channels[rank], copy)]
        received = [_receive(channels[source], copies) for source in sources]
        for work in sending:
            work.wait()
    return received


def exchange(peers: Voters, value: object, to: int, source: int) -> Any:
    """Send a value to one rank, and return the value that another sends."""
    with peers.talking():
        channels = peers.tree.channels([to, source])
        sending = _send_pickled(channels[to], value)
        received = _receive_pickled(channels[source])
        for work in sending:
            work.wait()
    return received


def _send(channel: PeerChannel, copy: Copy | None) -> list[dist.Work]:
    if copy is None:
        return _send_pickled(channel, None)
    works = _send_pickled(channel, (copy.label, copy.positions, copy.outline, copy.comparison))
    for tag, (first, length) in enumerate(copy.outline.runs(), _FIRST_DATA_TAG):
        start = copy.outline.tensors[first].offset
        works.append(channel.send(copy.buffer.data[start : start + length], tag))
    return works


def _receive(channel: PeerChannel, copies: Copies) -> Copy | None:
    header = _receive_pickled(channel)
    if header is None:
        return None
    label, positions, outline, comparison = header
    runs = outline.runs()
    outline.close_gaps()
    buffer, works = copies.take_buffer(outline.size), []
    for tag, (first, length) in enumerate(runs, _FIRST_DATA_TAG):
        start = outline.tensors[first].offset
        works.append(channel.receive(buffer.data[start : start + length], tag))
    for work in works:
        work.wait()
    copies.held.append(Copy(label, positions, outline, buffer, comparison))
    return copies.held[-1]


def _send_pickled(channel: PeerChannel, value: object) -> list[dist.Work]:
    pickled = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    length = torch.tensor([len(pickled)], dtype=torch.int64, device="cpu")
    return [channel.send(length, _LENGTH_TAG), channel.send(pickled, _PICKLE_TAG)]


def _receive_pickled(channel: PeerChannel) -> Any:
    length = torch.empty(1, dtype=torch.int64, device="cpu")
    channel.receive(length, _LENGTH_TAG).wait()
    pickled = bytearray(int(length))
    channel.receive(torch.frombuffer(pickled, dtype=torch.uint8), _PICKLE_TAG).wait()
    return pickle.loads(pickled)
