"""This process's place in a job: carries out the protocol's flows with threads and torch."""

from __future__ import annotations

import copy
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.distributed import PrefixStore, ProcessGroup, Store

from meshkeeper_proto.dialing import Dialer
from meshkeeper_proto.errors import MeshkeeperError, MissingRanksError, RankLostError
from meshkeeper_proto.identity import Identity
from meshkeeper_proto.mesh import Mesh
from meshkeeper_proto.messages import Claim, Joined
from meshkeeper_proto.text import printable

from . import flows, recovery, settings
from .background import Task
from .connection import Connection
from .held import Held, HeldGroup
from .session import Session
from .torch_adapter import backends, groups, traffic
from .world import OwnWorld, WorldSettings

log = logging.getLogger("meshkeeper")

Result = TypeVar("Result")

_STORE_GONE = re.compile(r"Broken pipe|Failed to recv, got 0 bytes|DistNetworkError")
_PEER_GONE = re.compile(r"Connection (closed|reset|refused)|Read error|pair closure", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
# Enough for the coordinator's default reconnect grace to pass.
_VERDICT_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class Want:
    identity: Identity
    timeout: float | None = None
    """None: the default group's."""
    options: object = None
    description: str | None = None


class Membership:
    """Its callers take turns, except that anyone may use `held` while holding `lock`."""

    def __init__(
        self, job: str, place: settings.Place, dialer: Dialer, own_world: WorldSettings | None
    ) -> None:
        host = socket.gethostname()
        claim = Claim(job, place.rank, place.world_size, host, os.getpid(), settings.run_id())
        self.session = Session(secrets.randbits(64), claim)
        self.connection = Connection(self.session, dialer, self._on_receive)
        self.lock = self.connection.changed
        self.held = Held(self._on_destroy)
        self.default_group: ProcessGroup | None = None
        """None unless the worker stands in a generation."""
        self.default_timeout = 0.0
        self._world = OwnWorld(claim, own_world) if own_world else None
        self._kept: list[recovery.Candidate] = []
        self._watcher: recovery.Watcher | None = None
        self._store: Store | None = None
        self._store_is_blocked = False
        self.connection.start()

    @property
    def stale(self) -> bool:
        """Whether the user has destroyed the default group."""
        return self.default_group is not None and self.default_group is not groups.default_group()

    def join(self, timeout: float | None, mesh: str = "") -> None:
        with self.lock:
            patience = self._patience(timeout)
            flow = flows.join(self.session, patience, mesh, forms=self._world is not None)
            self._run(flow, patience, impatient=timeout is None)
            default = groups.default_group()
            assert default is not None
            self.default_group, self.default_timeout = default, groups.get_timeout(default)
            self._store, self._store_is_blocked = groups.default_store(), False
            identity = backends.default_identity()
            kept, self._kept = [candidate.held for candidate in self._kept], []
            for held in (HeldGroup(identity, default, "", self.default_timeout), *kept):
                self.held.groups[held.identity.key] = held
            self.session.stand(identity, (held.identity for held in kept))
            self.connection.post()
            self._on_receive()

    def define(self, name: str, definition: Mesh | None, site: str, timeout: float | None) -> Mesh:
        """The generation's version of a mesh, fitted to the world."""
        with self.lock:
            patience = self._patience(timeout)
            stored = self._run(
                flows.define(self.session, patience, name, definition, site), patience
            )
        return stored.mesh.fit(self.session.claim.world_size)

    def usable(self, held: HeldGroup) -> bool:
        return self.session.holds(held.identity.key) and groups.is_registered(held.group)

    def acquire(self, wants: Sequence[Want], mesh: str, site: str, timeout: float | None) -> None:
        """Make sure that `held` has all of these groups. The caller holds `lock`."""
        for want in wants:
            held = self.held.groups.get(want.identity.key)
            if held and not self.usable(held):
                self.held.destroy(held)
        patience = self._patience(timeout)
        flow = flows.acquire(self.session, patience, (want.identity for want in wants), mesh, site)
        self._run(flow, patience, {want.identity.key: want for want in reversed(wants)})
        for want in wants:
            self.held.groups[want.identity.key].extend_timeout(want.timeout or self.default_timeout)

    def recover(self, timeout: float | None) -> None:
        if self._world is None:
            raise MeshkeeperError(
                "recover() needs a default group that the client made, since a replacement can't "
                "join any other. Leave out init_process_group, and let MeshClient make it."
            )
        with self.lock:
            self.session.park(recovering=True)
        self._stop_watcher()
        with self.lock:
            if self.default_group is not None:
                self.default_group = self._store = None
                self._world.candidates = recovery.park(self.session, self.held.drop_holds())
        self.join(timeout)

    def leave(self, destroy: bool = True, died: bool = False) -> None:
        """With `destroy`, also take down the groups, and the default group if it is ours."""
        with self.lock:
            self.session.park()
        self._stop_watcher()
        try:
            if destroy:
                with self.lock:
                    ours = self._world and self.default_group is not None and not self.stale
                    self.held.destroy_all()
                    self.default_group = self._store = None
                    if ours:
                        groups.destroy_default()
        finally:
            self.connection.close(died)
            if self._world and not died:
                self._world.close()

    def _patience(self, timeout: float | None) -> flows.Patience:
        return flows.Patience(
            timeout or settings.DEFAULT_TIMEOUT,
            time.monotonic,
            lambda text: log.warning("rank %d: %s", self.session.claim.rank, text),
            self.connection.dialer.unavailable,
        )

    def _run(
        self,
        flow: flows.Flow[Result],
        patience: flows.Patience,
        wants: dict[str, Want] | None = None,
        impatient: bool = False,
    ) -> Result:
        give_up = time.monotonic() + settings.FIRST_CONTACT_SECONDS
        answer: Any = None
        try:
            while True:
                step, answer = flow.send(answer), None
                self.connection.post()
                if isinstance(step, flows.Wait):
                    unreached = not self.connection.reached and not self.session.online
                    if impatient and unreached and time.monotonic() >= give_up:
                        raise patience.unavailable(settings.FIRST_CONTACT_SECONDS)
                    self.lock.wait(step.until - time.monotonic())
                elif isinstance(step, flows.Build):
                    assert wants
                    answer = self._build(step, wants[step.slot.identity.key], patience.timeout)
                elif isinstance(step, flows.Form):
                    answer = self._form(step.joined, patience.timeout)
                else:
                    assert self._world
                    answer = self._world.open_store(patience.timeout)
        except StopIteration as end:
            result: Result = end.value
            return result
        finally:
            flow.close()
            self.connection.post()

    def _form(self, joined: Joined, timeout: float) -> MeshkeeperError | None:
        world = self._world
        assert world
        task = Task(lambda: world.form(joined, timeout), self.lock)
        try:
            self._kept = task.run(lambda: self.session.broken)
        except BaseException as error:
            recovery.tear_down()
            if not isinstance(error, Exception):
                raise
            return self._classify(error, "its default group")
        world.settle(self._kept)
        return None

    def _build(
        self, step: flows.Build, want: Want, connect_timeout: float
    ) -> MeshkeeperError | None:
        identity, timeout = want.identity, want.timeout or self.default_timeout

        def build() -> ProcessGroup:
            assert self._store is not None
            if self._store_is_blocked:  # An abandoned build still waits on its connection.
                self._store = self._store.clone()  # type: ignore[attr-defined]
                self._store_is_blocked = False
            store = PrefixStore(f"meshkeeper/{step.instance}", self._store)
            return groups.build(
                identity, step.tag, store, want.options, want.description, connect_timeout, timeout
            )

        task = Task(build, self.lock)
        # Other backends don't block here, and may depend on this thread's current device.
        blocks = "gloo" in backends.kinds(identity.backend) and identity.ranks.size > 1
        try:
            group = task.run(lambda: step.slot.spoiled) if blocks else build()
        except BaseException as cause:
            groups.discard(step.tag)
            self._store_is_blocked |= task.abandoned
            if not isinstance(cause, Exception):
                raise
            error = self._classify(cause, str(identity))
            if isinstance(error, RankLostError) and not step.slot.spoiled:
                # The coordinator may be about to say which rank it was.
                self.lock.wait_for(lambda: step.slot.spoiled, _VERDICT_SECONDS)
            return copy.copy(step.slot.spoiled) or error
        self.held.groups[identity.key] = HeldGroup(identity, group, step.instance, timeout)
        keepable = ("gloo", "nccl") if self._world and self._world.settings.keep_nccl else ("gloo",)
        if self._world and identity.backend in keepable:
            traffic.watch(group, identity.backend)
        return None

    def _classify(self, cause: Exception, what: str) -> MeshkeeperError:
        if isinstance(cause, MeshkeeperError):
            return cause
        claim, joined = self.session.claim, self.session.joined
        text = printable(f"{type(cause).__name__}: {cause}".partition("\n")[0])
        headline = f"rank {claim.rank} of {claim.job} can't build {what}"
        error: MeshkeeperError
        if _STORE_GONE.search(text):
            host = f"rank 0 ({joined.store_address})" if joined and self._world else "its host"
            error = RankLostError(
                f"{headline}: the rendezvous store is gone, because {host} has exited.\n  {text}\n"
                "Keep rank 0 running for as long as any rank builds groups."
            )
        elif _PEER_GONE.search(text):
            error = RankLostError(f"{headline}: another member has gone.\n  {text}")
        elif _TIMED_OUT.search(text):
            error = MissingRanksError(
                f"{headline}: not every member connected in time.\n  {text}\n"
                f"Check the network between them, and see `meshkeeper describe {claim.job}`."
            )
        else:
            error = MeshkeeperError(f"{headline}: {text}")
        # Its frames would keep the half-built group, and so its connections, alive.
        error.__cause__ = cause.with_traceback(None)
        return error

    def _on_receive(self) -> None:
        session = self.session
        if session.peers_recovering and session.standing and not session.parked:
            self._watcher = self._watcher or recovery.Watcher(session, self.connection, self.held)

    def _on_destroy(self, key: str) -> None:
        self.session.release(key)
        self.connection.post()

    def _stop_watcher(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop()
