"""Starts the operations on the handles of one shared group, as separate groups would, or refuses.

Separate groups may be used in any order, but a shared backend matches operations by their position.
So before an operation that could be out of order starts, the members compare their handles.

| operations          | members compare when                                             |
| ------------------- | ---------------------------------------------------------------- |
| collectives on NCCL | the thread changes: torch demands one order across groups anyway |
| other collectives   | the handle changes                                               |
| transfers on Gloo   | never, since each handle has tags of its own                     |
| other transfers     | the handle changes between the two ranks, since NCCL has no tags |
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup

from meshkeeper_proto.model.identity import Identity

from ..._torch import groups, handles, pending, severing
from ..._torch.autograd import on_autograd_thread
from ..._torch.patches import failures, operations, traffic
from ..._torch.patches.operations import IssuedOperation
from .._advice import RequestOrigin
from .comparison import Comparison
from .gloo_messages import TIMED_OUT
from .group_failure import GroupFailure
from .messenger import Messenger, wait_until
from .order import Holder, Order, Run

_DRAIN_SECONDS = 1.0
_TAGS = 1 << 31
_TAG_STRIDE = 0x4F1BBCDD
"""The golden section of `_TAGS`, whose multiples stay far apart however many there are."""

guards: dict[ProcessGroup, Guard] = {}
"""By the shared group."""


class Guard:
    """Follows a shared group from its start, so that all members count the same operations."""

    def __init__(
        self,
        group: ProcessGroup,
        identity: Identity,
        messenger: Messenger,
        usual_timeout: float,
        built: bool,
    ) -> None:
        """Unless it was just `built` for a handle, the group itself is the first holder."""
        self.group, self._messenger = group, messenger
        self._only_gloo = severing.is_on_gloo(group)
        self._has_gloo = bool(groups.gloo_backends_of(group))
        self._communicates = group.size() > 1 and identity.backend != "fake"
        self._timeout, self._usual_timeout = groups.get_timeout(group), usual_timeout
        self._first = self._latest = Holder(0, self._timeout)
        self.holders = {} if built else {group: self._first}
        self._numbers = itertools.count(len(self.holders))
        self._is_merged = False
        """Whether it has ever had two holders. Members may destroy theirs at different times."""
        self._failure = GroupFailure(group, identity, messenger)
        self._comparison = Comparison(group, identity, messenger, self._failure, self._first)
        self._set_gate(group, self._first)

    def add_handle(
        self, origin: RequestOrigin, description: str | None, timeout: float | None
    ) -> ProcessGroup:
        number = next(self._numbers)
        self._failure.origins[number] = origin
        handle = handles.create(self.group, number, description)
        handles.register(handle, number)
        self.holders[handle] = Holder(number) if number else self._first
        self._set_gate(handle, self.holders[handle])
        self.set_timeout(handle, timeout)
        if number and self._communicates:
            self._is_merged = True
            self._comparison.open()
            failures.explain_with(_explain)
        return handle

    def set_timeout(self, handle: ProcessGroup, seconds: float | None) -> None:
        self.holders[handle].timeout = seconds
        self.apply_timeouts()

    def apply_timeouts(self) -> None:
        """The backends get the longest. A collective on Gloo can have a shorter one of its own."""
        asked = [holder.timeout for holder in self.holders.values()] or [None]
        self._timeout = max(seconds or self._usual_timeout for seconds in asked)
        groups.set_timeout(self.group, self._timeout)

    def close(self) -> None:
        del guards[self.group]
        operations.set_gate(self.group, None)
        self.holders.clear()  # Their gates lead back here, which would keep them alive.
        self._comparison.close()

    def explain(self, error: BaseException | None) -> None:
        """An operation has failed, perhaps on this group. Raise the reason, if it is sharing."""
        if not self._is_merged:
            return
        self._messenger.flush()
        # After a timeout Gloo closes the connections, which separate groups would have survived.
        if TIMED_OUT in str(error) and traffic.has_broken(self.group):
            self._failure.lose(self._latest, "timed out")
        self._failure.check(self._latest)

    def before_abort(self, handle: ProcessGroup) -> None:
        if self._is_merged and len(self.holders) > 1 and not self._only_gloo:  # Gloo ignores it.
            order, holder = self._comparison.device, self.holders[handle]
            is_busy = not wait_until(lambda: not pending.on_nccl(), _DRAIN_SECONDS)
            self._failure.lose(holder, "was aborted", order.name, order.started - is_busy)

    def _set_gate(self, group: ProcessGroup, holder: Holder) -> None:
        if self._communicates:
            operations.set_gate(group, functools.partial(self._start, holder))

    def _start(
        self, holder: Holder, operation: IssuedOperation, on_cpu: bool, start: Callable[..., Any]
    ) -> Any:
        if self._failure.cause:
            self._failure.check(holder)
        self._latest = holder
        on_gloo = self._only_gloo or (on_cpu and self._has_gloo)
        if operation.timeout is not None and self._is_merged:
            return self._comparison.messages.monitored_barrier(holder.number, operation.timeout)
        try:
            if operation.tag is None:
                order = self._comparison.gloo if on_gloo else self._comparison.device
                if on_gloo and holder.timeout and holder.timeout < self._timeout:
                    start = functools.partial(start, timeout=round(holder.timeout * 1000))
            elif on_gloo and holder.number and operation.tag >= 0:  # torch refuses a negative one.
                return start(tag=(operation.tag + holder.number * _TAG_STRIDE) % _TAGS)
            elif on_gloo or not (pair := self._comparison.transfers_with(operation.peer)):
                return start()
            else:
                order = pair
            with order.lock:
                return self._start_in_order(order, holder, operation.kind, start)
        except RuntimeError as error:
            self.explain(error)
            raise

    def _start_in_order(
        self, order: Order, holder: Holder, kind: str, start: Callable[..., Any]
    ) -> Any:
        position, last, must_compare = order.position, order.runs[-1], False
        thread = last.thread and _acting_thread()
        if holder is not last.holder or thread is not last.thread:
            order.runs.append(Run(position, holder, thread))
            must_compare = self._is_merged and (thread is None or thread is not last.thread)
        order.position = position + 1
        if must_compare or position in order.promises:
            self._comparison.compare(order, position, holder, kind, must_compare)
            self._failure.check(holder)
        # In this order, either this operation sees a failure, or the failure sees the operation.
        order.started = position + 1
        if self._failure.cause:
            self._failure.check(holder)
        try:
            return start()
        except Exception:  # The backend has refused it, so it takes no position there.
            order.position = order.started = position
            raise


def guard_of(handle: ProcessGroup) -> Guard | None:
    guard = guards.get(handles.shared_group(handle))
    return guard if guard and handle in guard.holders else None


def _explain() -> None:
    for guard in list(guards.values()):
        guard.explain(sys.exc_info()[1])


def _acting_thread() -> threading.Thread:
    """Autograd's threads run a backward pass for a thread that waits, as a rule the main one."""
    return threading.main_thread() if on_autograd_thread() else threading.current_thread()
