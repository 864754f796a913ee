"""This process's place in a job: its generation, its groups, and the requests for more."""

from __future__ import annotations

import copy
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from torch.distributed import ProcessGroup

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.protocol.messages import Claim, Joined, Phase, Terms
from meshkeeper_proto.transport.dialing import Dialer

from .._arguments import settings
from .._health.recovery import carry_over, freeing
from .._health.recovery.unblocker import Unblocker
from .._protocol import requests
from .._protocol.session import Session
from .._protocol.states import Footing
from .._torch import backends, groups
from .._torch.held_group import HeldGroup
from .._torch.patches import ending, traffic
from . import addresses, forks, leftovers
from .builder import Builder, Want
from .connected_groups import ConnectedReporter
from .default_group import OwnWorld, WorldSettings
from .driver import Driver
from .registry import TORCH, Registry
from .watching import Watching

# A signal handler that leaves the job may have interrupted the thread that the unblocker waits for.
_UNBLOCKER_STOP_SECONDS = 2.0

Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Caller:
    """One client, as the maker of requests and the owner of holds."""

    timeout: float | None
    closed: bool = False

    @property
    def seconds(self) -> float:
        return self.timeout or settings.DEFAULT_TIMEOUT

    def cancelled(self) -> MeshkeeperError | None:
        return MeshkeeperError("this client was closed during the request") if self.closed else None


class Links(Protocol):
    """The process's links to other jobs, which outlast its generations."""

    def release(self, caller: Caller, group: ProcessGroup | None = None) -> None: ...

    def on_new_generation(self) -> None: ...

    def close(self, died: bool) -> None: ...


class Membership:
    """One thread at a time calls its methods. Any may use `registry`, under the driver's lock."""

    def __init__(
        self,
        claim: Claim,
        dialer: Dialer,
        own_world: WorldSettings | None,
        on_destroyed: Callable[[], None],
    ) -> None:
        self.session = Session(secrets.randbits(64), claim)
        self.driver = Driver(self.session, dialer, self._on_news)
        self.registry = Registry(self.session.release)
        self.default_group: ProcessGroup | None = None
        """None unless the worker stands in a generation."""
        self.pins: dict[str, Mesh] = {}
        """The generation's versions of the meshes asked for so far, fitted to the world."""
        self.definitions: dict[str, Mesh] = {}
        """The meshes asked for so far, before they were fitted."""
        self.templates: dict[str, str] = {}
        """By mesh, the template that the coordinator has accepted for it in this generation."""
        self.sat_out = False
        """Whether the worker was a spare at some time during the last `next_seat`."""
        self.unlisted: dict[str, ProcessGroup] = {}
        """By name, the generation's groups that were built without the coordinator."""
        self.links: Links | None = None
        self.address = addresses.of_worker(dialer.addresses)
        """Where other hosts reach this one."""
        addresses.guide_gloo(self.address)
        self._default_timeout = 0.0
        self._own_world = OwnWorld(self.session, own_world, self.address) if own_world else None
        self.session.beacon = self._own_world.beacon.address if self._own_world else ""
        self._builder: Builder | None = None
        self._kept: list[carry_over.Candidate] = []
        self._unblocker: Unblocker | None = None
        self._reporter: ConnectedReporter | None = None
        self._on_destroyed = on_destroyed
        self._left = False
        self.watching = Watching(self.driver)
        forks.hang_up_in_children(dialer)
        self.driver.connection.start()

    @property
    def stale(self) -> bool:
        """Whether the user has destroyed the default group."""
        return self.default_group is not None and self.default_group is not groups.default_group()

    def usable(self, held: HeldGroup) -> bool:
        return self.session.holds(held.identity.key) and groups.is_registered(held.group)

    def join(self, caller: Caller, mesh: str = "") -> None:
        """It ends with no default group if the worker is a spare, or is made one."""
        session, patience = self.session, self._patience(caller)

        def join_and_stand() -> requests.Flow[None]:
            if session.claim.spare:
                yield from requests.stand_by(session, patience)
                return
            yield from requests.join(session, patience, mesh, self._own_world is not None)
            if session.joined:
                self._stand()

        self._run(join_and_stand(), caller)

    def _stand(self) -> None:
        default = groups.default_group()
        assert default is not None
        ending.when_destroyed(default, self._on_destroyed)
        self._default_timeout = groups.get_timeout(default)
        self._builder = Builder(self.driver, own_store=self._own_world is not None)
        identity = backends.default_identity()
        kept, self._kept = [candidate.held for candidate in self._kept], []
        for held in (HeldGroup(identity, default, "", self._default_timeout), *kept):
            self._register(held)
        self.registry.hold(TORCH, identity, self._default_timeout)
        self.default_group, self.pins, self.templates = default, {}, {}
        self.session.stand(identity, (held.identity for held in kept))
        if self.links:
            self.links.on_new_generation()
        if self._own_world:
            self._own_world.start_failure_monitor(self.driver)
        self._unblock_if_peers_recover()

    def _register(self, held: HeldGroup) -> None:
        self.registry.groups[held.identity.key] = held
        if self._reporter is None and ConnectedReporter.is_needed_for(held):
            self._reporter = ConnectedReporter(self.driver.changing, lambda: self.registry.groups)

    def look_up(self, caller: Caller, name: str, site: str, template: str = "") -> Mesh:
        """Ask for the generation's version of a mesh, and add it to `pins`."""
        stored = self._run(
            requests.look_up(self.session, self._patience(caller), name, site, template), caller
        )
        if template:
            self.templates[name] = template
        self.definitions[name] = stored.mesh
        fitted = self.pins[name] = stored.mesh.fit(self.session.claim.world_size)
        return fitted

    def acquire(self, caller: Caller, wants: Sequence[Want], mesh: str, site: str) -> None:
        """Make sure that `registry` has all of these groups."""
        identities = [want.identity for want in wants]
        flow = requests.acquire(self.session, self._patience(caller), identities, mesh, site)
        self._acquire(flow, caller, wants)

    def define_and_acquire(
        self,
        caller: Caller,
        fitted: Mesh,
        definition: Mesh | None,
        wants: Sequence[Want],
        site: str,
    ) -> None:
        """The same for a mesh's groups, if the coordinator agrees that the mesh is `fitted`."""
        identities, patience = [want.identity for want in wants], self._patience(caller)
        flow = requests.define_and_acquire(
            self.session, patience, fitted.name, definition, identities, site
        )
        self._acquire(flow, caller, wants)
        self.pins[fitted.name] = fitted
        if definition:
            self.definitions[fitted.name] = definition

    def _acquire(self, flow: requests.Flow[None], caller: Caller, wants: Sequence[Want]) -> None:
        with self.releasing():
            for want in wants:
                held = self.registry.groups.get(want.identity.key)
                if held and not self.usable(held):
                    self.registry.drop(held)
        builds = not all(self.session.holds(want.identity.key) for want in wants)
        with self.driver.while_waiting(self.driver.threads.prepare) if builds else nullcontext():
            self._run(flow, caller, {want.identity.key: want for want in reversed(wants)})

    def build_unlisted(self, caller: Caller, name: str, want: Want) -> ProcessGroup:
        """Build a group that its members have agreed on by themselves. It is never carried over."""
        assert self._builder

        def cancelled() -> MeshkeeperError | None:
            return self.cancelled(caller) or copy.copy(self.session.broken)

        timeout = self.timeout_of(want)
        group = self._builder.build(name, name, want, timeout, caller.seconds, cancelled)
        self.driver.raise_held_back()
        if isinstance(group, MeshkeeperError):
            raise group
        self.unlisted[name] = group
        return group

    def timeout_of(self, want: Want) -> float:
        return want.timeout or self._default_timeout

    @contextmanager
    def releasing(self) -> Iterator[Registry]:
        """Take the lock. Groups that are dropped meanwhile are destroyed once it is free again."""
        try:
            with self.driver.changing():
                yield self.registry
        finally:
            self.registry.destroy_dropped()

    def recover(self, caller: Caller) -> None:
        self._require_own_world("recover()")
        if self.session.claim.spare or self.session.terms:
            raise MeshkeeperError("attempts() recovers by itself: don't call recover() with it")
        self._leave_generation()
        self.join(caller)

    def set_terms(self, shrink_after: float | None, min_world_size: int) -> None:
        """Make the job elastic, as far as this worker is concerned."""
        self._require_own_world("attempts()")
        if self.session.terms and self.session.terms.finished:
            raise MeshkeeperError(
                "attempts() has finished, and the job's spares have gone. Put all the phases of "
                "training inside one loop."
            )
        with self.driver.changing() as session:
            session.announce(Terms(shrink_after, min_world_size))

    def next_seat(self, caller: Caller, has_state: bool, forbids_growth: bool = False) -> bool:
        """Go on to the next generation, at whatever rank and size. False if the job is over."""
        self._leave_generation()
        self.sat_out = False

        def sit_out() -> None:
            self.sat_out = True

        def take_seat() -> requests.Flow[bool]:
            assert self.session.terms
            timeouts = self._default_timeout or caller.seconds, caller.seconds
            hung_after = requests.hung_after(*timeouts, self.session.terms.timed_out)
            self.session.amend(
                has_state=has_state, forbids_growth=forbids_growth, hung_after=hung_after
            )
            if seated := (
                yield from requests.take_seat(self.session, self._patience(caller), sit_out)
            ):
                self._stand()
            return seated

        return self._run(take_seat(), caller)

    @property
    def may_grow(self) -> bool:
        return self.session.growth_offered

    def report_failure(self, timed_out: bool) -> None:
        with self.driver.changing() as session:
            session.report_failure(timed_out)
        self.driver.connection.let_send()

    def finish(self) -> None:
        """Say that all ranks have come to the end of their last attempt."""
        with self.driver.changing() as session:
            assert session.terms
            session.announce(replace(session.terms, finished=True))

    def _require_own_world(self, what: str) -> None:
        if self._own_world is None:
            raise MeshkeeperError(
                f"{what} needs a default group that the client made, since a replacement can't "
                "join any other. Leave out init_process_group, and let MeshClient make it."
            )

    def _leave_generation(self) -> None:
        """Take down the default group, and set aside the groups that the next one may keep."""
        assert self._own_world
        self._park(recovering=True)
        freeing.reset()
        if self.default_group is None:
            return
        with leftovers.ending_generation():
            with self.driver.lock:
                self.default_group, self._builder, self.unlisted = None, None, {}
                forgotten = self.registry.forget_all()
            carry_over.mark_broken(forgotten)
            measured = carry_over.measure(forgotten)
            with self.driver.lock:
                keepable = [
                    held
                    for held in forgotten
                    if carry_over.note_traffic(self.session, held, measured[held])
                ]
            others = [held for held in forgotten if held not in keepable]
            self._own_world.candidates = carry_over.park(keepable, others)

    def say_goodbye(self, died: bool = False) -> None:
        """Leave the job. The groups go on working, and are still returned."""
        if not self._left:
            self._left = True
            self.watching.stop()
            self._close_links(died)
            self._park()
            self.driver.connection.close(died)
            if self._own_world and not died:
                self._own_world.close()

    def leave(self) -> None:
        """Take down the groups, and the default group if it is ours, and say goodbye."""
        try:
            self.watching.stop()
            self._close_links()
            self._park()
            ours = self._own_world and self.default_group is not None and not self.stale
            with self.releasing() as registry:
                self.default_group, self._builder, self.unlisted = None, None, {}
                registry.drop_all()
            if ours:
                groups.destroy_default()
        finally:
            self.say_goodbye()

    def _close_links(self, died: bool = False) -> None:
        if self.links:
            self.links.close(died)

    def _park(self, recovering: bool = False) -> None:
        with self.driver.lock:
            self.session.park(recovering)
            unblocker, self._unblocker = self._unblocker, None
            reporter, self._reporter = self._reporter, None
        if reporter:
            reporter.stop()
        timeout = None if recovering else _UNBLOCKER_STOP_SECONDS
        if self._own_world:
            self._own_world.stop_failure_monitor(timeout)
        if unblocker:
            unblocker.stop(timeout)

    def _patience(self, caller: Caller) -> requests.Patience:
        return self.driver.patience(caller.seconds)

    def cancelled(self, caller: Caller) -> MeshkeeperError | None:
        if error := caller.cancelled():
            return error
        if self._left:
            return MeshkeeperError(
                f"this process is exiting, and has left {self.session.claim.job}"
            )
        if self.stale:
            return MeshkeeperError("the default group was destroyed during the request")
        return None

    def _run(
        self, flow: requests.Flow[Result], caller: Caller, wants: Mapping[str, Want] | None = None
    ) -> Result:
        started = time.monotonic()

        def perform(step: requests.Build | requests.Form | requests.OpenStore) -> object:
            if isinstance(step, requests.Build):
                assert wants
                return self._build(caller, step, wants[step.slot.identity.key])
            if isinstance(step, requests.Form):
                return self._form(caller, step.joined)
            assert self._own_world
            return self._own_world.open_store(caller.seconds)

        def cancelled() -> MeshkeeperError | None:
            return self.cancelled(caller) or self._unreached(caller, time.monotonic() - started)

        return self.driver.run(flow, perform, cancelled)

    def _unreached(self, caller: Caller, waited: float) -> MeshkeeperError | None:
        """The default timeout is meant for slow ranks, and is far too long for a wrong address."""
        connection = self.driver.connection
        unreached = not connection.reached and not self.session.online
        if caller.timeout is None and unreached and waited >= settings.FIRST_CONTACT_SECONDS:
            return connection.dialer.unavailable(settings.FIRST_CONTACT_SECONDS)
        return None

    def _form(self, caller: Caller, joined: Joined) -> MeshkeeperError | None:
        assert self._own_world
        # A spare that its peers can't reach must leave the job the time to go on without it.
        seconds = caller.seconds / 2 if joined.elastic and joined.recovered else caller.seconds
        kept = self._own_world.form(
            self.driver,
            joined,
            seconds,
            lambda: self.session.broken or self.cancelled(caller),
        )
        if isinstance(kept, MeshkeeperError):
            return kept
        self._kept = kept
        return None

    def _build(self, caller: Caller, step: requests.Build, want: Want) -> MeshkeeperError | None:
        assert self._builder
        identity, timeout = want.identity, self.timeout_of(want)

        def cancelled() -> MeshkeeperError | None:
            return copy.copy(step.slot.spoiled or step.slot.doubted) or self.cancelled(caller)

        group = self._builder.build(
            step.tag, step.instance, want, timeout, caller.seconds, cancelled
        )
        if isinstance(group, MeshkeeperError):
            return group
        keepable = (
            ("gloo", "nccl")
            if self._own_world and self._own_world.settings.keep_nccl
            else ("gloo",)
        )
        if self._own_world and identity.backend in keepable:
            traffic.start_counting(group, identity.backend)
        with self.driver.lock:
            self._register(HeldGroup(identity, group, step.instance, timeout))
            # Now, or the unblocker could find it in the registry and take it for an unusable one.
            self.session.set_phase(step.slot, Phase.LIVE)
        return None

    def _on_news(self) -> None:
        while self.session.suspects:
            suspect = self.session.suspects.pop()
            if self._own_world and (failure_monitor := self._own_world.failure_monitor):
                failure_monitor.examine(suspect)
        self._unblock_if_peers_recover()

    def _unblock_if_peers_recover(self) -> None:
        session = self.session
        if session.peers_recovering and session.footing is Footing.RUNNING:
            self._unblocker = self._unblocker or Unblocker(
                session.claim.job, self.driver.changing, lambda: list(self.registry.groups.values())
            )
