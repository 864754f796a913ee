"""The Gloo groups over which the ranks of `attempts()` talk to each other.

In one Gloo group over all N ranks, each has N sockets, and reads N keys of 8N bytes from rank 0's
store. So the ranks form a tree instead. A rank and its children are a *family*, which is one small
group, and no rank is in more than two. A value goes up to rank 0's family, and comes down again.

Two ranks that exchange copies, and share no family, get a group of two when they first need it.
A job of up to eight ranks is one family.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from xxhash import xxh3_64_intdigest

CHILDREN = 7


@dataclass(frozen=True, slots=True)
class PeerChannel:
    """The way to one other rank."""

    group: ProcessGroup
    peer: int
    """That rank's number in the group."""

    def send(self, tensor: torch.Tensor, tag: int) -> dist.Work:
        return self.group.send([tensor], self.peer, tag)

    def receive(self, tensor: torch.Tensor, tag: int) -> dist.Work:
        return self.group.recv([tensor], self.peer, tag)


def families_of(rank: int, size: int) -> list[list[int]]:
    """The members of each, with the parent first. A rank's own parent's family comes first."""
    parents = [(rank - 1) // CHILDREN] if rank else []
    if rank == 0 or rank * CHILDREN + 1 < size:
        parents.append(rank)
    return [
        [parent, *range(parent * CHILDREN + 1, min((parent + 1) * CHILDREN + 1, size))]
        for parent in parents
    ]


class Tree:
    """This rank's part. Its methods raise torch's errors, and those of a build."""

    def __init__(
        self,
        rank: int,
        size: int,
        new_group: Callable[[list[int]], ProcessGroup],
        pair_with: Callable[[int], ProcessGroup],
    ) -> None:
        """`pair_with` returns the same group each time, and needs no coordinator."""
        self.rank, self.size, self._pair_with = rank, size, pair_with
        self._families = [(members, new_group(members)) for members in families_of(rank, size)]
        self._top = next((group for members, group in self._families if members[0] == 0), None)
        self._downward = [group for members, group in self._families if members[0] != 0]

    def all_reduce(self, numbers: Sequence[int], op: dist.ReduceOp.RedOpType) -> list[int]:
        tensor = _numbers(numbers)
        for family in reversed(self._downward):
            dist.reduce(tensor, op=op, group=family, group_dst=0)
        if self._top:
            dist.all_reduce(tensor, op, self._top)
        for family in self._downward:
            dist.broadcast(tensor, group=family, group_src=0)
        return tensor.tolist()

    def all_gather(self, value: object) -> list[Any]:
        """Every rank's value, as JSON carries it."""
        known = json.dumps([self.rank, value]).encode()
        for family in [*reversed(self._downward), *filter(None, [self._top])]:
            known = b",".join(_all_gather_bytes(known, family))
        for family in self._downward:
            known = _broadcast_bytes(known, family)
        by_rank = dict(json.loads(b"[%b]" % known))
        return [by_rank[rank] for rank in range(self.size)]

    def channels(self, peers: Iterable[int]) -> dict[int, PeerChannel]:
        """Each of these ranks must ask for this one at the same point.

        A build blocks until both ranks come to it, so all take their pairs in one order. In the
        order of ranks, each build in a ring would wait for the one before it. So it is shuffled.
        """

        def turn(peer: int) -> int:
            return xxh3_64_intdigest(repr(sorted((self.rank, peer))).encode())

        return {peer: self._channel(peer) for peer in sorted(set(peers), key=turn)}

    def _channel(self, peer: int) -> PeerChannel:
        for members, group in self._families:
            if peer in members:
                return PeerChannel(group, members.index(peer))
        return PeerChannel(self._pair_with(peer), int(peer > self.rank))


def _numbers(numbers: Sequence[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _all_gather_bytes(mine: bytes, group: ProcessGroup) -> list[bytes]:
    longest = _numbers([len(mine)])
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = torch.frombuffer(bytearray(mine.ljust(int(longest))), dtype=torch.uint8)
    everyones = torch.empty(group.size(), len(padded), dtype=torch.uint8, device="cpu")
    dist.all_gather(list(everyones), padded, group)
    return [row.tobytes().rstrip() for row in everyones.numpy()]


def _broadcast_bytes(parents: bytes, group: ProcessGroup) -> bytes:
    length = _numbers([len(parents)])
    dist.broadcast(length, group=group, group_src=0)
    data = bytearray(parents if group.rank() == 0 else int(length))
    dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), group=group, group_src=0)
    return bytes(data)
