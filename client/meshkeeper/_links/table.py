"""This process's links, and the requests for them."""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch.distributed import ProcessGroup

from meshkeeper_proto.errors import (
    GroupMismatchError,
    MeshkeeperError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.model.link import LinkDefinition, name_member

from .._arguments.call_sites import call_site
from .._health.recovery.beacon import Beacon
from .._protocol import link_requests
from .._protocol.link_requests import Connect, Listen, Setback
from .._protocol.requests import Patience
from .._protocol.states import Footing
from .._runtime.membership import Caller, Membership
from .._torch import groups, link_groups
from .keeper import POLL_SECONDS, Hub, Keeper

log = logging.getLogger("meshkeeper")

_handed_out: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
_making_table = threading.RLock()


@dataclass(eq=False, slots=True)
class _Held:
    keeper: Keeper
    group: ProcessGroup
    site: str
    holders: set[Caller] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Attempt:
    """A call of `link` that is under way."""

    thread: int = field(default_factory=threading.get_ident)
    news: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)
    hub: Hub | None = None
    keeper: Keeper | None = None

    def close_hub(self) -> None:
        if self.hub:
            self.hub.listener.close()
        self.hub = None


def is_link(group: object) -> bool:
    """Also true of an instance that is over."""
    return isinstance(group, ProcessGroup) and group in _handed_out


def table_of(membership: Membership) -> LinkTable:
    with _making_table:
        if not isinstance(membership.links, LinkTable):
            membership.links = LinkTable(membership)
        return membership.links


class LinkTable:
    """Any thread may call it. Its dictionaries, by the links' keys, change in single steps."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._driver = membership, membership.driver
        self._session = membership.session
        self._held: dict[str, _Held] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()
        self._beacon = None if self._session.beacon else Beacon(membership.address)
        self._is_closed = False
        self._session.links.on_news = self._on_news

    def get(
        self, caller: Caller, definition: LinkDefinition, timeout: float | None
    ) -> ProcessGroup | None:
        """None if this worker is no member."""
        if group := self._hit(caller, definition, timeout):
            return group
        began, seconds = time.monotonic(), timeout or caller.seconds
        with self._alone(caller, definition, began + seconds) as attempt:
            if group := self._hit(caller, definition, timeout):
                return group
            if old := self._held.get(definition.key):
                self._drop(old, "has asked for a new instance")
                link_groups.forget_failed_batches()
            site = call_site()
            if not self._obtain(caller, attempt, definition, site, seconds, timeout):
                return None
            assert attempt.keeper and attempt.keeper.group
            held = _Held(attempt.keeper, attempt.keeper.group, site, {caller})
            self._held[definition.key], attempt.keeper = held, None
            _handed_out.add(held.group)
            # A recovery may have passed, or the client been closed, while the build was ending.
            with self._driver.lock:
                if self._session.footing is Footing.RUNNING:
                    self._fit_to_world(held)
            if caller.closed or self._is_closed:
                self._drop(held, "has left its job")
            return held.group

    def release(self, caller: Caller, group: ProcessGroup | None = None) -> None:
        """Drop the caller's hold on one link, or on all."""
        dropped = []
        for held in list(self._held.values()):
            if caller in held.holders and (group is None or group is held.group):
                held.holders.discard(caller)
                if not held.holders:
                    self._drop(held, "has released it")
                    dropped.append(held.keeper)
        for keeper in dropped:
            keeper.await_close()

    def on_new_generation(self) -> None:
        for held in list(self._held.values()):
            self._fit_to_world(held)

    def close(self, died: bool) -> None:
        self._is_closed, keepers = True, list(self._keepers)
        for keeper in keepers:
            if died:
                keeper.fail("has crashed")
            keeper.leave("has left its job")
        for held in list(self._held.values()):
            self._drop(held, "has left its job")
        for keeper in keepers:
            keeper.await_close()
        if self._beacon:
            self._beacon.close()

    def _hit(
        self, caller: Caller, definition: LinkDefinition, timeout: float | None
    ) -> ProcessGroup | None:
        held = self._held.get(definition.key)
        if held is None or not held.keeper.is_well():
            return None
        if definition != held.keeper.definition:
            raise GroupMismatchError(
                f"there are two mappings of link {definition.name}:\n"
                f"  this process holds {held.keeper.definition}, asked for at {held.site}\n"
                f"  it now asks for {definition}, at {call_site()}\n"
                "To change a link, its members release it first.",
                ranks=[held.keeper.me[1]],
            )
        held.holders.add(caller)
        if timeout:
            groups.set_timeout(held.group, timeout)
        return held.group

    def _drop(self, held: _Held, why: str) -> None:
        """Its keeper closes it, once the other members have finished with it."""
        key = held.keeper.definition.key
        held.keeper.leave(why)
        link_groups.remove(held.group)
        if self._held.get(key) is held:
            self._held.pop(key, None)

    def _fit_to_world(self, held: _Held) -> None:
        keeper, claim = held.keeper, self._session.claim
        side = keeper.definition.side(claim.job)
        assert side
        members = keeper.peers.members
        ours = [rank for job, rank in members if job == claim.job]
        is_same = side.fits(claim.world_size) and ours == list(side.among(claim.world_size))
        if is_same and keeper.me[1] == claim.rank:
            link_groups.renumber(held.group, link_groups.numbers(members, claim))
        else:
            keeper.fail(f"is now rank {claim.rank} of {claim.world_size}")

    # ---- A request

    @contextmanager
    def _alone(self, caller: Caller, link: LinkDefinition, deadline: float) -> Iterator[_Attempt]:
        """Wait for another thread's request for the same link."""
        attempt = _Attempt()
        try:
            while (other := self._attempts.setdefault(link.key, attempt)) is not attempt:
                if other.thread == attempt.thread:
                    raise MeshkeeperError(
                        f"a signal handler can't ask for link {link.name} while its thread does"
                    )
                if time.monotonic() >= deadline:
                    raise MissingRanksError(
                        f"link {link.name} didn't come in time: another thread still waits for it. "
                        "See `meshkeeper get links`."
                    )
                self._check_wanted(caller)
                other.over.wait(POLL_SECONDS)
            yield attempt
        finally:
            attempt.close_hub()
            if attempt.keeper:
                self._abandon(attempt.keeper)
            if self._attempts.get(link.key) is attempt:
                del self._attempts[link.key]
            attempt.over.set()

    def _obtain(
        self,
        caller: Caller,
        attempt: _Attempt,
        definition: LinkDefinition,
        site: str,
        seconds: float,
        timeout: float | None,
    ) -> bool:
        warnings: list[str] = []
        unavailable = self._driver.connection.dialer.unavailable
        patience = Patience(seconds, time.monotonic, warnings.append, unavailable)
        flow = link_requests.obtain(self._session, patience, definition, site)
        answer: object = None
        try:
            while True:
                attempt.news.clear()
                with self._driver.changing() as session:
                    step, answer = flow.send(answer), None
                    me = name_member((session.claim.job, session.claim.rank))
                while warnings:
                    log.warning("%s: %s", me, warnings.pop(0))
                self._check_wanted(caller)
                if isinstance(step, Listen):
                    attempt.close_hub()
                    attempt.hub = Hub.open(self._membership.address, seconds)
                    answer = attempt.hub.address
                elif isinstance(step, Connect):
                    answer = self._connect(caller, attempt, step, timeout)
                else:
                    attempt.news.wait(min(step.until - time.monotonic(), POLL_SECONDS))
        except StopIteration as end:
            return bool(end.value)
        finally:
            with self._driver.changing():
                flow.close()

    def _connect(
        self, caller: Caller, attempt: _Attempt, step: Connect, timeout: float | None
    ) -> Setback | None:
        definition, grant = step.slot.state.definition, step.slot.state.grant
        assert grant
        seconds = max(step.until - time.monotonic(), POLL_SECONDS)
        make = functools.partial(
            link_groups.build,
            definition,
            grant.tag,
            link_groups.numbers(definition.members(grant.sizes), step.claim),
            link_groups.device_for(definition.backend),
            timeout,
        )
        me = step.claim.job, step.claim.rank
        beacon = self._beacon.address if self._beacon else self._session.beacon
        keeper = Keeper(self._driver, step.slot, me, attempt.hub, beacon, make, seconds)
        attempt.keeper, attempt.hub = keeper, None
        self._keepers.add(keeper)
        while not keeper.settled.wait(POLL_SECONDS):
            self._check_wanted(caller)
            if self._session.footing is not Footing.RUNNING:
                keeper.leave("has begun to recover")
            elif time.monotonic() >= step.until:
                keeper.leave(f"has given up waiting for {keeper.peers.awaited}")
        if keeper.peers.stands:
            return None
        attempt.keeper = None
        return Setback(keeper.peers.ended, keeper.peers.is_failure)

    def _abandon(self, keeper: Keeper) -> None:
        """The next request must find the tag free."""
        keeper.leave("was interrupted")
        keeper.settled.wait()
        if keeper.group:
            link_groups.remove(keeper.group)

    def _check_wanted(self, caller: Caller) -> None:
        if error := self._membership.cancelled(caller):
            raise error
        session = self._session
        if self._is_closed:
            raise MeshkeeperError(f"this process has left {session.claim.job}")
        # Any other thread goes on waiting, since the main one is free to recover.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and session.peers_recovering and session.footing is Footing.RUNNING:
            raise RankLostError(
                f"{session.claim.job} is recovering. Call recover() here too, and then link again."
            )

    def _on_news(self, key: str) -> None:
        if attempt := self._attempts.get(key):
            attempt.news.set()
            if keeper := attempt.keeper:
                keeper.wake()
