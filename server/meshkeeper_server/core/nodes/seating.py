"""Gives nodes their ranks for a round."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence

from meshkeeper_proto.v1 import nodes_pb2 as pb

from ..node_state import Node


def first_seats(candidates: Sequence[Node], size: int) -> list[Node]:
    """`candidates` are in order of preference. Those without a `--node-rank` go by host name."""
    chosen = sorted(candidates, key=lambda node: node.state.wanted_rank >= size)[:size]
    return next_seats([None] * size, sorted(chosen, key=lambda node: node.state.host), size)


def next_seats(before: Sequence[Node | None], spares: Sequence[Node], size: int) -> list[Node]:
    """Nodes keep their ranks. Only those beyond a smaller size move, into the gaps."""
    seats: list[Node | None] = [*before[:size], *[None] * (size - len(before))]
    movers = [node for node in before[size:] if node]
    unseated = []
    for node in [*movers, *spares][: seats.count(None)]:
        wanted = node.state.wanted_rank
        if node.state.HasField("wanted_rank") and wanted < size and seats[wanted] is None:
            seats[wanted] = node
        else:
            unseated.append(node)
    rest = iter(unseated)
    return [node or next(rest) for node in seats]


def giving_way(seated: Sequence[Node], spares: Sequence[Node], most: int) -> list[Node]:
    """The seated nodes with repeated faults that spares can replace, once all seats are filled."""
    good_spares = sum(not node.is_avoided for node in spares) - (most - len(seated))
    return [node for node in seated if node.is_avoided][: max(good_spares, 0)]


def numbered(nodes: Sequence[Node]) -> list[pb.Seat]:
    """Number the workers as torchrun does: node by node, in the world and within each role."""
    role_sizes: Counter[str] = Counter()
    seats, ranks = [], 0
    for node_rank, node in enumerate(nodes):
        state = node.state
        seat = pb.Seat(node=node.id, host=state.host, beacon=state.beacon, node_rank=node_rank)
        seat.first_rank, seat.workers = ranks, state.workers
        seat.first_role_rank = role_sizes[state.role]
        seats.append(seat)
        ranks += state.workers
        role_sizes[state.role] += state.workers
    for seat, node in zip(seats, nodes, strict=True):
        seat.role_size = role_sizes[node.state.role]
    return seats


def round_id(number: int, nodes: Sequence[Node]) -> str:
    """The core has no source of randomness, but nodes choose their ids at random."""
    ids = [(node.id, node.state.serial) for node in nodes]
    return "round-" + hashlib.sha256(repr((number, ids)).encode()).hexdigest()[:16]
