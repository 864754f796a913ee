"""Finds the entries that differ between replicas, and gives a copy of them to another rank.

Most states are equal, and a commit of one should cost no message beyond its vote. So the replicas
stand in a ring, and each adds two terms to the vote's sum: its state's checksum hashed with its own
rank, less that checksum hashed with the next replica's rank. The terms cancel only if the states
are equal. If they don't, the replicas compare entry by entry.

An entry that differs is the rank's own. Its keeper is the one other rank that holds a copy of it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from . import entries, handover
from .copies import Copies, Copy
from .entries import Checksums, KeyPath
from .votes import Voters

_TERM_BITS = 48
"""Few enough that the sum over all ranks fits in 64."""


class Replicas:
    """The ranks that have the same shard as this one."""

    def __init__(self, peers: Voters, host: str, shards: Sequence[str]) -> None:
        """`shards` names each rank's."""
        self._peers, self._host, self.shards = peers, host, shards
        self._ring = [rank for rank, shard in enumerate(shards) if shard == shards[peers.rank]]
        self._index = self._ring.index(peers.rank)
        self.alone = len(self._ring) == 1

    @functools.cached_property
    def keepers(self) -> list[int | None]:
        """Each rank's keeper. All ranks must first ask for this together."""
        return choose_keepers(self.shards, self._peers.gather(self._host))

    def imbalance(self, checksums: Checksums) -> int:
        """This rank's part of the sum that is 0 if all replicas' states are equal."""
        state = entries.total(checksums).to_bytes(8, "little")
        mine, next_ones = (
            xxh3_64_intdigest(state, seed=self._neighbour(distance)) % (1 << _TERM_BITS)
            for distance in (0, 1)
        )
        return mine - next_ones

    def find_differing(self, checksums: Checksums) -> list[KeyPath]:
        """The entries that are not equal on all replicas. Each round doubles how many are known."""
        for _, to, source in self._rounds():
            theirs = handover.exchange(self._peers, checksums, to, source)
            checksums = entries.in_common(checksums, theirs)
        return list(entries.differing(checksums))

    def deposit(self, copies: Copies, copy: Copy) -> None:
        """Send this rank's own entries to its keeper, and add those that it keeps to `copies`."""
        me, keepers = self._peers.rank, self.keepers
        keeper = keepers[me]
        outgoing = {} if keeper is None else {keeper: copy.own_entries_only()}
        owners = [rank for rank, its_keeper in enumerate(keepers) if its_keeper == me]
        handover.transfer(self._peers, copies, outgoing, owners)

    def share_of(self, names: Sequence[str], distance: int = 0) -> Sequence[str]:
        """This replica's part of what all of them need, or that of one so far round the ring."""
        return names[(self._index + distance) % len(self._ring) :: len(self._ring)]

    def pool(self, copies: Copies, names: Sequence[str], parts: dict[str, Copy]) -> None:
        """Add the other replicas' shares to `parts`. Each round doubles how many shares are had."""

        def shares(first: int, count: int) -> list[str]:
            return [name for back in range(count) for name in self.share_of(names, first - back)]

        for distance, to, source in self._rounds():
            count = min(distance, len(self._ring) - distance)
            with self._peers.talking():  # Both ends must build, also with nothing to send.
                self._peers.tree.channels([to, source])
            for out, due in itertools.zip_longest(shares(0, count), shares(-distance, count)):
                outgoing = {to: parts[out]} if out else {}
                for part in handover.transfer(self._peers, copies, outgoing, [source] * bool(due)):
                    assert part
                    parts[due] = part

    def _rounds(self) -> Iterator[tuple[int, int, int]]:
        """The distances 1, 2, 4 and so on round the ring, with the ranks ahead and behind."""
        for power in range((len(self._ring) - 1).bit_length()):
            distance = 1 << power
            yield distance, self._neighbour(distance), self._neighbour(-distance)

    def _neighbour(self, distance: int) -> int:
        return self._ring[(self._index + distance) % len(self._ring)]


def choose_keepers(shards: Sequence[str], hosts: Sequence[str]) -> list[int | None]:
    """For each rank, one on another host if there is one, and a replica if possible.

    A shard that has lost all its replicas is lost anyway, so a replica adds the least risk. For the
    same reason, a rank with no replica has no keeper.
    """
    groups: dict[str, list[int]] = {}
    for rank, shard in enumerate(shards):
        groups.setdefault(shard, []).append(rank)
    among_all, several_hosts = _pair_up(range(len(hosts)), hosts), len(set(hosts)) > 1
    keepers: dict[int, int] = {}
    for group in groups.values():
        if len(group) > 1:
            must_look_further = several_hosts and len({hosts[rank] for rank in group}) == 1
            pairs = among_all if must_look_further else _pair_up(group, hosts)
            keepers.update((rank, pairs[rank]) for rank in group)
    return [keepers.get(rank) for rank in range(len(shards))]


def _pair_up(ranks: Sequence[int], hosts: Sequence[str]) -> dict[int, int]:
    """Each rank gets the one half-way round, in the order of their hosts.

    That one is on the same host only if the host has most of the ranks. Then the ranks of the other
    hosts take turns.
    """
    ring = sorted(ranks, key=hosts.__getitem__)
    half = len(ring) // 2
    middle_host = hosts[ring[half]]  # If a host has most of the ranks, it is this one.
    elsewhere = itertools.cycle([rank for rank in ring if hosts[rank] != middle_host])
    return {
        rank: next(elsewhere, opposite) if hosts[rank] == hosts[opposite] else opposite
        for rank, opposite in zip(ring, ring[half:] + ring[:half], strict=True)
    }
