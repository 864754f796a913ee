"""Finds out whether the members of a shared group use the same handle at one position."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torch.distributed import ProcessGroup

from meshkeeper_proto.model.identity import Identity

from ..._arguments.call_sites import call_site
from ..._torch import backends, groups
from .board import Board
from .gloo_messages import GlooMessages
from .group_failure import GroupFailure
from .messenger import Messenger, wait_until
from .order import Holder, Order, OrderClaim, Run

_GLOO_SECONDS = 0.005
"""How long to wait for the peers' messages on Gloo before asking through the store too."""
_PATIENCE_SECONDS = 10.0
"""How long to wait for an answer through the store, where there is another way on."""


class Comparison:
    def __init__(
        self,
        group: ProcessGroup,
        identity: Identity,
        messenger: Messenger,
        failure: GroupFailure,
        first: Holder,
    ) -> None:
        self._group, self._messenger, self._failure, self._first = group, messenger, failure, first
        self._members = identity.ranks.sequence()
        self._rank = self._members[group.rank()]
        main = threading.main_thread() if backends.has_nccl(identity.backend) else None
        self.gloo, self.device = Order("gloo", Run(0, first)), Order("device", Run(0, first, main))
        self._orders = failure.orders
        self._orders.update(gloo=self.gloo, device=self.device)
        self._boards: dict[int | None, Board] = {
            None: Board(f"{failure.name}/all", group.size(), self._vouch)
        }
        """The one that all members read, and one for each rank that claims of transfers go to."""
        if identity.backend != "gloo":
            self._boards[self._rank] = Board(f"{failure.name}/{self._rank}", 1, self._vouch)
        self.messages = GlooMessages(group)

    def open(self) -> None:
        """Begin to answer the other members."""
        self._messenger.add(self._failure, *self._boards.values())

    def close(self) -> None:
        self._messenger.remove(self._failure, *self._boards.values())
        self._boards.clear()  # They refer back to this, which would keep the group connected.

    def transfers_with(self, place: int | None) -> Order | None:
        """None unless `place` is another member's rank in the group."""
        if place is None or place == self._group.rank() or not 0 <= place < len(self._members):
            return None
        return self._pair(self._members[place])

    def compare(self, order: Order, position: int, holder: Holder, kind: str, ask: bool) -> None:
        """Keep the promise for this position, if there is one. With `ask`, hear all members too."""
        own = OrderClaim(
            order.name, position, holder.number, self._rank, f"{kind} at {call_site()}"
        )
        timeout = groups.get_timeout(self._group)
        patience = min(max(_PATIENCE_SECONDS, 3 * self._messenger.interval), timeout / 2)

        def has_peer_claimed_it() -> bool:
            """Both ends of a transfer make the same claim, and the first may have left since."""
            return order.peer is not None and order.last_agreed == position

        if (promised := order.promises.get(position)) and order.settle(promised):
            self._failure.disagree(own, promised)
        elif not ask:
            return
        elif order is self.gloo:
            self._compare_on_gloo(own, patience)
        elif order.runs[-1].thread:
            # Without an answer it goes ahead: torch reports a dead peer, and forbids other orders.
            self._ask(None, own, lambda: False, patience)
        elif not self._ask(order.peer, own, has_peer_claimed_it, timeout):
            reason = self._messenger.failure or f"one gave no answer in {timeout:g} s"
            self._failure.give_up(own, reason)

    def _pair(self, rank: int) -> Order:
        """One order serves both directions, because on NCCL a send waits for its receive."""
        name = f"{min(rank, self._rank)}-{max(rank, self._rank)}"
        known = self._orders.get(name)
        return known or self._orders.setdefault(name, Order(name, Run(0, self._first), rank))

    def _compare_on_gloo(self, own: OrderClaim, patience: float) -> None:
        """The messages of all members settle it, and so do their promises, whichever come first."""
        exchange = self.messages.to_all(own[:4])

        def is_settled(block: bool = False) -> bool:
            is_complete = exchange.collect(block)
            while exchange.received:
                if not (theirs := OrderClaim(*exchange.received.popitem()[1])).agrees_with(own):
                    self._failure.disagree(own, theirs)
            return is_complete or bool(self._failure.cause)

        if wait_until(is_settled, _GLOO_SECONDS) or self._ask(None, own, is_settled, patience):
            return
        # Unlike polling, this wait notices a dead peer, has the group's timeout, and is watched.
        while not is_settled(block=True):
            pass

    def _ask(
        self, rank: int | None, own: OrderClaim, is_known: Callable[[], bool], limit: float
    ) -> bool:
        """Have one member, or all, vouch for a claim. False if it is still open after `limit`."""
        board = self._boards.setdefault(rank, Board(f"{self._failure.name}/{rank}", 1, None))

        def is_settled() -> bool:
            return is_known() or own not in board.open_claims or bool(self._failure.cause)

        board.open_claims.add(own)
        try:
            self._messenger.add(board)
            self._messenger.send(board)
            wait_until(lambda: is_settled() or bool(self._messenger.failure), limit)
            return is_settled()
        finally:
            board.open_claims.discard(own)

    def _vouch(self, claim: OrderClaim) -> bool:
        order = self._orders.get(claim.order) or self._pair(claim.rank)
        if claim.rank != self._rank and (holder := order.vouch(claim)):
            self._failure.disagree(
                OrderClaim(claim.order, claim.position, holder.number, self._rank), claim
            )
            return False
        return True
