"""One instance of a link in this process: its build, the watch over its members, and its end."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed import ProcessGroup, Store, TCPStore

from meshkeeper_proto.model.link import Member, name_member
from meshkeeper_proto.model.text import printable
from meshkeeper_proto.protocol.links import LinkPhase

from .._health.recovery import beacon, freeing
from .._protocol.link_peers import GRACE_SECONDS, HUB, Peers, Word
from .._protocol.link_slots import LinkSlot
from .._runtime import tcp_store
from .._runtime.background import Task
from .._runtime.driver import Driver
from .._torch import link_groups
from .._torch.patches import link_results
from .._torch.patches.abandoning import Permit
from .lifelines import Lifelines

log = logging.getLogger("meshkeeper")

POLL_SECONDS = 0.1
_CLOSING_SECONDS = 5.0

Make = Callable[[Store, Permit], ProcessGroup]


@dataclass(slots=True)
class Hub:
    """What the link's rank 0 opens for each instance."""

    listener: socket.socket
    address: str
    store: TCPStore
    store_address: str

    @staticmethod
    def open(host: str, timeout: float) -> Hub:
        store, store_address = tcp_store.open_store(timeout, host)
        listener = tcp_store.listen(host)
        return Hub(listener, f"{host}:{listener.getsockname()[1]}", store, store_address)


class Keeper:
    """It has a thread of its own, until the instance is closed. Any thread may call it."""

    def __init__(
        self,
        driver: Driver,
        slot: LinkSlot,
        me: Member,
        hub: Hub | None,
        own_beacon: str,
        make: Make,
        connect_timeout: float,
    ) -> None:
        assert slot.state.grant
        self.definition, self.grant, self.me = slot.state.definition, slot.state.grant, me
        members = self.definition.members(self.grant.sizes)
        self.peers = Peers(members, members.index(me), hub.store_address if hub else "")
        self.group: ProcessGroup | None = None
        self.settled = threading.Event()
        """Set once the instance stands, or never will."""
        self._driver, self._slot, self._make = driver, slot, make
        self._connect_timeout = connect_timeout
        self._store = hub.store if hub else None
        self._lifelines = Lifelines(self.grant.id, len(members), hub.listener if hub else None)
        self._beacons = {self.peers.place: own_beacon}
        self._looks: dict[int, Task[beacon.Sign]] = {}
        self._build: Task[ProcessGroup] | None = None
        self._permit = Permit()
        self._lock = threading.RLock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="meshkeeper-link", daemon=True)
        self._thread.start()

    def is_well(self) -> bool:
        """Whether the group may be handed out. It sends nothing that it would wait for."""
        self._look()
        if not self.peers.ended and self.group and link_groups.has_timed_out(self.group):
            self.fail("had an operation fail")
        return not self.peers.ended

    def leave(self, why: str = "has released it") -> None:
        self._look(lambda: self.peers.leave(time.monotonic(), why))
        self._report()

    def fail(self, why: str) -> None:
        self._look(lambda: self.peers.fail(f"{self.peers.me} {why}"))

    def wake(self) -> None:
        self._lifelines.wake()

    def await_close(self) -> None:
        self._thread.join(GRACE_SECONDS + _CLOSING_SECONDS)

    def _run(self) -> None:
        try:
            if self.peers.place != HUB:
                self._reach_hub()
            while not self._is_closed:
                self._look()
                if not self._is_closed:
                    self._lifelines.wait(POLL_SECONDS)
        except Exception as error:  # Such as running out of descriptors.
            self.peers.fail(f"{self.peers.me} can't keep it: {error!r}")
        finally:
            with self._lock:
                self._mark_closed()
                self._lifelines.close()
            self._wind_up()

    def _reach_hub(self) -> None:
        place, address = self.peers.place, self.grant.address
        try:
            line = self._lifelines.connect(address, place, self._beacons[place])
        except OSError as error:
            self.fail(
                f"can't reach {name_member(self.peers.members[HUB])} at {address}: {error}. If "
                "that runs, set MESHKEEPER_HOST there to an address that the other members reach."
            )
        else:
            with self._lock:
                self._lifelines.add(line)

    def _look(self, action: Callable[[], None] = lambda: None) -> None:
        """Take in all news, act, and send what follows from that. It never blocks."""
        with self._lock:
            if self._is_closed:
                return
            peers, now = self.peers, time.monotonic()
            for place, word, text in self._lifelines.read():
                if word is Word.HELLO:
                    self._beacons[place] = text
                peers.hear(place, word, text, now)
            if self._slot.ended:
                peers.end(self._slot.ended, now)
            self._look_at_group(now)
            self._look_at_beacons(now)
            peers.tick(now, [place for place in self._slot.lost if place < len(peers.members)])
            action()
            while peers.outbox:
                place, word, text = peers.outbox.pop(0)
                self._lifelines.send(place, word, text)
                if word is Word.PING:
                    self._visit_beacon(place)
            if peers.is_over:
                self._mark_closed()
            if peers.stands:
                self.settled.set()

    def _look_at_group(self, now: float) -> None:
        peers, build = self.peers, self._build
        if self.group:
            if link_groups.has_failed(self.group):
                peers.fail(f"{peers.me} had an operation fail")
            elif link_groups.is_stuck_connecting(self.group):
                peers.fail(f"{peers.me} had an operation time out")
            elif not link_groups.is_registered(self.group):
                peers.leave(now, "has destroyed its group")
        elif build is None:
            if peers.may_build and not peers.is_over:
                self._build = Task(self._build_group, self.wake)
        elif build.done and build.result:
            self.group, self._build = build.result, None
            link_results.guard(self.group, self._look, freeing.check_before_sending)
            peers.built()
        elif build.done:
            cause = printable(str(build.error).partition("\n")[0])
            peers.fail(f"{peers.me} can't build its part: {cause}")

    def _build_group(self) -> ProcessGroup:
        # A client even of its own store, so that closing the store frees whoever waits in it.
        host, _, port = self.peers.store_address.rpartition(":")
        return self._make(tcp_store.dial(host, int(port), self._connect_timeout), self._permit)

    def _visit_beacon(self, place: int) -> None:
        """A member whose GIL is held can't answer a ping. Its beacon does, as does the store."""
        address = self.peers.store_address if place == HUB else self._beacons.get(place)
        if address and place not in self._looks:
            self._looks[place] = Task(lambda: beacon.look_at(address), self.wake)

    def _look_at_beacons(self, now: float) -> None:
        for place in [place for place, look in self._looks.items() if look.done]:
            if self._looks.pop(place).result is beacon.Sign.ALIVE:
                self.peers.hear(place, Word.PONG, "", now)

    def _mark_closed(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self.group:
                link_groups.condemn(self.group, self._reason, self.peers.is_failure)
            self.wake()

    @property
    def _reason(self) -> str:
        return f"link {self.definition.name} is over: {self.peers.ended}"

    def _report(self) -> None:
        phase = LinkPhase.FAILED if self.peers.is_failure else LinkPhase.RELEASED
        with self._driver.changing() as session:
            session.links.set_phase(self._slot, phase, self.peers.ended)

    def _wind_up(self) -> None:
        peers, group = self.peers, self.group
        self._permit.revoke()
        self._report()
        self._store = self._build = None
        if peers.stands and peers.is_failure:
            log.warning("%s", self._reason)
        if not peers.stands:
            if group:
                link_groups.remove(group)
            link_groups.discard(self.grant.tag)
        self.settled.set()
        if group:
            link_groups.close(group, self._reason, all_are_done=peers.all_have_left)
