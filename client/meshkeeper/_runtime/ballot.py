"""How the members of a build agree, through the rendezvous store, on whether it succeeded.

Any member may give up at any moment: at its timeout, on Ctrl-C, or because the coordinator can't
reach a peer that is in fact building. If it simply left, the others could finish, and train on a
group that it has thrown away.

So one key holds the outcome, and only its first write counts. Each member votes once its part is
built, and the last to vote writes that the build stands. One that gives up writes its error. All go
by what they then read. This also keeps a member from releasing the group, and so failing the
others, while they are still connecting.

NCCL waits for an absent member for ever, on a thread that is then lost. So its members first meet
in the store, where a wait can end, and where it shows who is absent.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch.distributed import Store

from meshkeeper_proto.errors import MeshkeeperError, error_of_kind

from .._torch import groups

_OUTCOME = "ballot/outcome"
_MET = "ballot/met"
_BUILT = "built"
_SEARCH_SECONDS = 0.5


class Ballot:
    """One member's side. Every method blocks, for as long as the store's host is frozen."""

    def __init__(self, store: Store, name: str, members: Sequence[int], rank: int) -> None:
        """`store` and `name` are those that torch is given for the group."""
        self._store = store
        self._name = name
        self._members = members
        self._rank = rank
        self._place = members.index(rank)

    def on_new_connection(self) -> Ballot:
        """A connection serves one call at a time, and a blocked build is using this one."""
        store = self._store.clone()  # type: ignore[attr-defined]
        return Ballot(store, self._name, self._members, self._rank)

    def meet(self, timeout: float) -> MeshkeeperError | None:
        """Wait until all members have come. Returns the error of one that gave up."""
        self._store.set(_arrival_key(self._place), "")
        if self._store.add("ballot/arrivals", 1) == len(self._members):
            self._store.set(_MET, "")
        self._store.wait([_MET], timedelta(seconds=timeout))
        return self._read(self._store.get(_OUTCOME)) if self._store.check([_OUTCOME]) else None

    def vote(self, timeout: float) -> MeshkeeperError | None:
        """Wait for the outcome: None if the build stands, or the error of one that gave up."""
        self._store.set(_vote_key(self._place), "")
        if self._store.add("ballot/votes", 1) != len(self._members):
            self._store.wait([_OUTCOME], timedelta(seconds=timeout))
        # After the wait this only reads, in one round trip where `get` takes two.
        return self._decide(_BUILT)

    def give_up(self, error: MeshkeeperError) -> MeshkeeperError | None:
        """Fail the build for all, unless it is decided already. Returns the outcome."""
        mine = json.dumps([self._rank, type(error).__name__, str(error), error.ranks])
        outcome = self._decide(mine)
        if outcome:
            self._store.set(_MET, "")  # Wakes those that still wait to meet.
        return outcome

    def absent(self) -> list[int]:
        """The ranks that hold the build up. Empty if the store doesn't show which they are."""

        def address_key(place: int) -> str:
            return groups.gloo_address_key(self._name, place)

        for key in (_arrival_key, address_key):
            if self._store.check([key(self._place)]) and (late := self._lacking(key)):
                return late
        silent = self._lacking(_vote_key)
        others = [rank for rank in silent if rank != self._rank]
        # If this member is held up too, then so may the others be, all by one of them.
        return others if self._rank not in silent or len(others) == 1 else []

    def _lacking(self, key: Callable[[int], str]) -> list[int]:
        """Searches by halves, since a group may have thousands of members and one is late."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        found, spans = [], [range(len(self._members))]
        while spans and time.monotonic() < deadline:
            span = spans.pop()
            if self._store.check([key(place) for place in span]):
                continue
            if len(span) == 1:
                found.append(self._members[span[0]])
            else:
                spans += [span[len(span) // 2 :], span[: len(span) // 2]]
        return sorted(found)

    def _decide(self, outcome: str) -> MeshkeeperError | None:
        return self._read(self._store.compare_set(_OUTCOME, "", outcome))

    def _read(self, outcome: bytes) -> MeshkeeperError | None:
        if outcome.decode() == _BUILT:
            return None
        rank, kind, text, ranks = json.loads(outcome)
        return error_of_kind(
            kind, text if rank == self._rank else f"rank {rank} gave up: {text}", ranks
        )


def _arrival_key(place: int) -> str:
    return f"ballot/arrived/{place}"


def _vote_key(place: int) -> str:
    return f"ballot/voted/{place}"
