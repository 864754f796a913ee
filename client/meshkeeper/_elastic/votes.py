"""How all ranks agree on something, peer to peer.

Votes travel on Gloo groups of their own. On the default group they would be mixed up with the
user's collectives that are still under way, and on NCCL an aborted vote would return an unwritten
buffer.

Every vote begins with the same all-reduce, whatever it is about. So ranks that have gone different
ways meet all the same, and get an error that says where each of them is.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from meshkeeper_proto.errors import (
    GroupMismatchError,
    MeshkeeperError,
    MissingRanksError,
    RankLostError,
    error_of_kind,
)
from meshkeeper_proto.model.ranks import name_ranks

from .tree import Tree

_MOST_NUMBERS = 4


class Topic(enum.Enum):
    START = "at the start of an attempt"
    RESTORE = "in restore"
    COMMIT = "in commit(state)"
    SAFE_POINT = "in commit() with no state"
    END = "at the end of `with attempt`"


class Voters:
    """All ranks of one generation."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.rank, self.size = tree.rank, tree.size
        self.failure = ""
        """Why they can't be reached any more."""

    def vote(
        self, topic: Topic, *numbers: int, objection: MeshkeeperError | None = None
    ) -> list[int]:
        """The highest of each number over all ranks. One rank's objection is raised on all."""
        self.tally(topic, objection=objection)
        return self._reduce(numbers, dist.ReduceOp.MAX) if numbers else []

    def tally(
        self, topic: Topic, *numbers: int, objection: MeshkeeperError | None = None
    ) -> list[int]:
        """Like `vote`, but it gives the sum of each number, and takes only one all-reduce."""
        topics, padding = list(Topic), [0] * (_MOST_NUMBERS - len(numbers))
        present = [other is topic for other in topics]
        objections, *sums = self._reduce(
            [bool(objection), *present, *numbers, *padding], dist.ReduceOp.SUM
        )
        if sums[topics.index(topic)] != self.size:
            raise self._mismatch(topic)
        if objections:
            raise self._first_objection(objection)
        return sums[len(topics) :][: len(numbers)]

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, as JSON carries it. Call it only after a vote."""
        with self.talking():
            return self.tree.all_gather(value)

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Around each use of the tree. After one failure, the ranks may be out of step on it."""
        if self.failure:
            raise RankLostError(self.failure)
        self.failure = "an exchange with the other ranks was interrupted"
        try:
            yield
        except (RuntimeError, MissingRanksError, RankLostError) as error:
            self.failure = f"another rank has failed, or has left the attempt: {error}"
            raise RankLostError(self.failure) from error
        self.failure = ""

    def _reduce(self, numbers: Sequence[int], op: dist.ReduceOp.RedOpType) -> list[int]:
        with self.talking():
            return self.tree.all_reduce(numbers, op)

    def _mismatch(self, topic: Topic) -> MeshkeeperError:
        sides: dict[str, list[int]] = {}
        for rank, place in enumerate(self.gather(topic.value)):
            sides.setdefault(place, []).append(rank)
        most = max(sides.values(), key=len)
        return GroupMismatchError(
            "all ranks must call restore and commit alike, and end the attempt together, but "
            "they are in different places:"
            + "".join(f"\n  {name_ranks(ranks)}: {place}" for place, ranks in sides.items()),
            ranks=[rank for ranks in sides.values() if ranks is not most for rank in ranks],
        )

    def _first_objection(self, mine: MeshkeeperError | None) -> MeshkeeperError:
        stated = self.gather(mine and [type(mine).__name__, str(mine)])
        ranks = [rank for rank, objection in enumerate(stated) if objection]
        shown = stated[self.rank if mine else ranks[0]]
        alike = [rank for rank in ranks if stated[rank] == shown]
        error = error_of_kind(shown[0], f"on {name_ranks(alike)}, {shown[1]}", ranks)
        error.__cause__ = mine and mine.__cause__
        return error
