"""Makes all members of a shared group fail, with one reason, once sharing has gone wrong."""

from __future__ import annotations

import functools
import json
import logging
import threading
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from meshkeeper_proto.errors import UnsafeSharingError
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.text import printable

from ..._health import interrupts
from ..._torch import groups, severing
from .._advice import RequestOrigin, separating_rules
from .messenger import Messenger
from .order import Holder, Order, OrderClaim

log = logging.getLogger("meshkeeper")


class _Cause(NamedTuple):
    text: str
    ranks: list[int]
    order: str
    position: int
    """From here on, the member that failed will meet no operation of that order."""
    spared: int | None = None
    """The holder whose own timeout or abort it was. That one gets torch's errors, as ever."""


class GroupFailure:
    def __init__(self, group: ProcessGroup, identity: Identity, messenger: Messenger) -> None:
        self.name = messenger.unused_name(group.group_name)
        self.cause: _Cause | None = None
        self.origins: dict[int, RequestOrigin] = {}
        """By the number of the holder."""
        self.orders: dict[str, Order] = {}
        self._group, self._identity, self._messenger = group, identity, messenger
        self._rank = dist.get_rank()
        self._is_published = False
        self._first_to_act = threading.Lock()

    def check(self, holder: Holder) -> None:
        if (cause := self.cause) and cause.spared != holder.number:
            self._publish_and_act(cause)
            raise UnsafeSharingError(cause.text, ranks=cause.ranks)

    def disagree(self, *claims: OrderClaim) -> None:
        by_rank = sorted(claims, key=lambda claim: claim.rank)
        self._record(
            f"the members of {self._identity} use its duplicates in different orders, so it was "
            f"shut down:\n{''.join(map(self._line, by_rank))}",
            [claim.rank for claim in by_rank],
            claims[0].order,
            min(claim.position for claim in claims),
        )

    def give_up(self, own: OrderClaim, reason: str) -> None:
        text = f"the members of {self._identity} can't compare their order, because {reason}:\n"
        self._record(text + self._line(own), [own.rank], own.order, own.position)

    def lose(self, holder: Holder, how: str, order: str = "", position: int = 0) -> None:
        text = (
            f"{self._identity} is lost to all its holders, because on rank {self._rank}, "
            f"{self._label(holder.number)} {how}.\n"
        )
        self._publish_and_act(self._record(text, [self._rank], order, position, holder.number))

    def exchange(self, store: Store, count: int) -> None:
        """For the messenger: learn of another member's failure, or publish this one's."""
        key = f"{self.name}/cause"
        if self.cause and not count:
            store.compare_set(key, "", json.dumps(self.cause))
            store.add(self.name, 1)
        elif count and not self.cause:
            self.cause = _Cause(*json.loads(store.get(key)))
        if self.cause:
            self._is_published = True
            self._end_operations(self.cause)

    def _record(self, text: str, *details: Any) -> _Cause:
        self.cause = self.cause or _Cause(text + self._advice(), *details)
        self._messenger.send(self)
        return self.cause

    def _publish_and_act(self, cause: _Cause) -> None:
        """In this order: the peers look for the reason as soon as their operations fail."""
        if not self._is_published:
            self._messenger.flush()
        self._end_operations(cause)

    def _end_operations(self, cause: _Cause) -> None:
        """Free the threads whose operations have started, and will never be met."""
        order = self.orders.get(cause.order)
        if not order or not self._first_to_act.acquire(blocking=False):
            return
        runs = order.started_from(cause.position)
        doomed = {run.thread for run in runs if run.holder.number != cause.spared}
        if doomed:  # A thread that waits in C++ gets torch's own error, which doesn't say why.
            log.error("rank %d: %s", self._rank, cause.text)
        # An abort also spoils NCCL's earlier operations, which are right and may still run.
        must_abort = bool(doomed) and order.name != "gloo"
        if must_abort:
            error = functools.partial(UnsafeSharingError, cause.text, ranks=cause.ranks)
            main = threading.main_thread()  # It stands in for one that has left a result behind.
            for thread in {one if one and one.is_alive() else main for one in doomed}:
                interrupts.raise_in(thread.ident or 0, UnsafeSharingError, error)
        if must_abort or cause.spared is None:
            severing.sever([self._group], gloo_only=not must_abort)

    def _label(self, number: int) -> str:
        if origin := self.origins.get(number):
            return f"duplicate {number + 1} from {printable(origin.site, 300)}"
        return "the default group" if self._group is groups.default_group() else "another duplicate"

    def _line(self, claim: OrderClaim) -> str:
        what = f"{printable(claim.text, 300)} on {self._label(claim.handle)}"
        return f"  on rank {claim.rank}, number {claim.position + 1} is {what}\n"

    def _advice(self) -> str:
        origins = sorted(self.origins.copy().values(), key=lambda origin: origin.site)
        sites = "".join(f"  {printable(site)}\n" for site in dict.fromkeys(o.site for o in origins))
        default = "  the default group\n" * (self._group is groups.default_group())
        return (
            f"Sharing made one group of:\n{default}{sites}"
            f"To keep them apart, pass a file with these lines to --rules:\n"
            f"{separating_rules(origins)}"
        ).rstrip()
