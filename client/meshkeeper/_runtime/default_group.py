"""A default group that the client makes itself, and makes again after a recovery."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed import PrefixStore, Store

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Joined

from .._arguments.settings import abort_grace
from .._health.recovery import carry_over, freeing
from .._health.recovery.beacon import Beacon
from .._health.recovery.carry_over import Candidate
from .._health.recovery.failure_monitor import FailureMonitor
from .._protocol.session import Session
from .._torch import backends, devices, groups, watchdog
from .._torch.patches import traffic
from .._torch.patches.abandoning import Permit
from . import leftovers, tcp_store
from .build_errors import BuildErrors
from .driver import Driver
from .joint_build import JointBuild


@dataclass(frozen=True, slots=True)
class WorldSettings:
    backend: str
    timeout: float | None
    keep_nccl: bool


class OwnWorld:
    def __init__(self, session: Session, settings: WorldSettings, own_address: str) -> None:
        self.settings = settings
        self.candidates: list[Candidate] = []
        """Groups from before a recovery that is under way."""
        self._session = session
        self._claim = session.claim
        """As it was in the generation that was last formed."""
        self._host = tcp_store.Host(own_address, was_rank_0=session.claim.launch_rank == 0)
        self._stores_in_use: set[str] = set()
        """The generations over whose stores NCCL groups that may be kept were built."""
        self._has_formed = False
        self.failure_monitor: FailureMonitor | None = None
        abort_grace()  # A bad value must not wait for the first failure to be found.
        self.beacon = Beacon(own_address)
        self._environment = watchdog.take_over(settings.backend)
        if "gloo" in backends.kinds(settings.backend):
            traffic.install()

    def open_store(self, timeout: float) -> str:
        if self._session.claim.spare:  # It was left over, and has no use for its groups.
            self._settle([])
            self._stores_in_use = set()
        # Closing the others frees every thread, on any rank, that waits for a key in them.
        self._host.close_all_but(self._stores_in_use)
        return self._host.open(timeout)

    def form(
        self,
        driver: Driver,
        joined: Joined,
        timeout: float,
        stop: Callable[[], MeshkeeperError | None],
    ) -> list[Candidate] | MeshkeeperError:
        """Build the generation's default group. Returns the candidates that are kept."""
        self._take_seat()
        joint = JointBuild(
            driver,
            BuildErrors(driver.session, "its default group", rank_0_hosts_store=True),
            groups.DEFAULT_NAME,
            range(self._claim.world_size),
            timeout + (carry_over.PROBE_SECONDS if joined.recovered else 0),
            connect=lambda: self._connect(joined, timeout),
            make=lambda store, permit: self._make(store, permit, joined, timeout),
            stop=stop,
            meets_first=devices.connects_in_build(self.settings.backend),
        )
        try:
            outcome = joint.run()
        except BaseException:
            carry_over.tear_down()
            raise
        if isinstance(outcome, MeshkeeperError):
            carry_over.tear_down()
            return outcome
        kept, stores_needed = outcome
        if self._claim.rank == 0 and self.settings.keep_nccl:
            self._stores_in_use = {*stores_needed, joined.generation}
        self._settle(kept)
        leftovers.begin_generation(joined.store_address)
        return kept

    def start_failure_monitor(self, driver: Driver) -> None:
        freeing.reset()  # What an earlier client's groups went through is over.
        self.failure_monitor = FailureMonitor(driver.changing)

    def stop_failure_monitor(self, timeout: float | None) -> None:
        failure_monitor, self.failure_monitor = self.failure_monitor, None
        if failure_monitor:
            failure_monitor.stop(timeout)

    def _take_seat(self) -> None:
        """A tag names ranks, so a group is of no use to a worker whose rank has changed."""
        before, now = self._claim, self._session.claim
        world = Ranks.of(range(now.world_size)) if now.world_size != before.world_size else None
        for candidate in self.candidates:
            # After shrinking, a group may have the new default group's identity.
            candidate.in_doubt |= now.rank != before.rank or candidate.held.identity.ranks == world
        self._claim = now

    def _connect(self, joined: Joined, timeout: float) -> Store:
        if self._claim.rank == 0:
            tcp = self._host.connect(joined.generation)
        else:
            tcp = tcp_store.connect(joined.store_address, timeout)
        # A generation that rank 0 never heard of leaves its store to the next.
        return PrefixStore(joined.generation, tcp)

    def _make(
        self, store: Store, permit: Permit, joined: Joined, timeout: float
    ) -> tuple[list[Candidate], set[str]]:
        rank, size = self._claim.rank, self._claim.world_size
        hook = sys.excepthook
        groups.init_default(
            self.settings.backend, store, rank, size, timeout, self.settings.timeout, permit
        )
        if self._has_formed:  # torch wraps it each time, to put the rank before a traceback.
            sys.excepthook = hook
        self._has_formed = True
        if not joined.recovered:
            return [], set()
        ours = PrefixStore("meshkeeper", store)
        return carry_over.choose(
            ours,
            lambda name: tcp_store.barrier(ours, name, size),
            permit,
            self.candidates,
            int(joined.generation[:12], 16),
            self._stores_in_use,
        )

    def _settle(self, kept: list[Candidate]) -> None:
        candidates, self.candidates = self.candidates, []
        carry_over.settle(candidates, kept)

    def close(self) -> None:
        self._settle([])
        self._host.close()
        self.beacon.close()
        watchdog.hand_back(self._environment)
