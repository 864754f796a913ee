"""Builds the groups that are granted."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed import HashStore, PrefixStore, ProcessGroup, Store

from meshkeeper_proto.errors import MeshkeeperError, RankLostError
from meshkeeper_proto.model.identity import Identity

from .._torch import backends, groups, severing
from .._torch.patches import graphs, splitting
from .._torch.patches.abandoning import Permit
from .background import Task
from .build_errors import BuildErrors
from .driver import Driver
from .joint_build import JointBuild

# Enough for the coordinator's default reconnect grace to pass.
_VERDICT_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class Want:
    identity: Identity
    timeout: float | None = None
    """None: the default group's."""
    options: object = None
    description: str | None = None


class Builder:
    """Builds one generation's groups, over the store of its default group."""

    def __init__(self, driver: Driver, own_store: bool) -> None:
        self._driver = driver
        self._store = groups.default_store()
        self._rank_0_hosts_store = own_store or groups.is_hosted_by_rank_0(self._store)
        self._store_is_blocked = False
        """Whether an abandoned build may still be waiting on the connection to the store."""
        default = groups.default_group()
        if default is not None and backends.has_nccl(backends.default_identity().backend):
            graphs.note_groups()
            if own_store:
                splitting.allow(default)

    def build(
        self,
        tag: str,
        instance: str,
        want: Want,
        timeout: float,
        connect_timeout: float,
        cancelled: Callable[[], MeshkeeperError | None],
    ) -> ProcessGroup | MeshkeeperError:
        identity, members = want.identity, want.identity.ranks.sequence()
        errors = BuildErrors(self._driver.session, str(identity), self._rank_0_hosts_store)

        def make(store: Store, permit: Permit) -> ProcessGroup:
            options, description = want.options, want.description
            with splitting.prevented():
                return groups.build(
                    identity, tag, store, options, description, connect_timeout, timeout, permit
                )

        def stop() -> MeshkeeperError | None:
            return cancelled() or self._recovery_began()

        with_nccl = backends.has_nccl(identity.backend)
        if with_nccl:
            graphs.note_groups()
        is_known = with_nccl or "gloo" in backends.kinds(identity.backend)
        store: Store
        if is_known and len(members) == 1:
            store = HashStore()  # They use their store even when they have no peer.
        elif self._store_is_blocked and (error := self._reconnect(errors, connect_timeout, stop)):
            return error
        else:
            store = PrefixStore(f"meshkeeper/{instance}", self._store)
        if not is_known or len(members) == 1:
            # Other backends rarely connect here, and may depend on this thread's current device.
            try:
                return make(store, Permit())
            except BaseException as cause:
                groups.discard(tag)
                if not isinstance(cause, Exception):
                    raise
                return stop() or errors.explain(cause)

        joint = JointBuild(
            self._driver,
            errors,
            tag,
            members,
            connect_timeout,
            connect=lambda: store,
            make=make,
            stop=stop,
            outlives_store=True,
            # A group that connects later doesn't touch the store here, and would miss its loss.
            meets_first=with_nccl,
        )
        outcome, deadline = None, time.monotonic() + connect_timeout
        try:
            outcome = joint.run()
        finally:
            self._store_is_blocked = joint.left_running
            if not isinstance(outcome, ProcessGroup):
                discarded = groups.discard(tag)
                if joint.unsettled:  # A member that does get the group must not wait on it.
                    severing.sever(discarded, gloo_only=True)
        if isinstance(outcome, ProcessGroup):
            return outcome
        if isinstance(outcome, RankLostError) and not (joint.store_gone and 0 not in members):
            # The coordinator may be about to say which member it was, and on which host.
            self._driver.wait_for(stop, min(_VERDICT_SECONDS, deadline - time.monotonic()))
        error = stop() or outcome
        error.ranks = error.ranks or outcome.ranks
        return error

    def _reconnect(
        self, errors: BuildErrors, timeout: float, stop: Callable[[], MeshkeeperError | None]
    ) -> MeshkeeperError | None:
        task: Task[Store] = Task(self._store.clone, self._driver.wake)  # type: ignore[attr-defined]
        self._driver.wait_for(lambda: task.done or stop(), timeout)
        if task.result is not None:
            self._store, self._store_is_blocked = task.result, False
            return None
        return stop() or (
            errors.explain(task.error) if task.error else errors.store_is_silent(timeout)
        )

    def _recovery_began(self) -> MeshkeeperError | None:
        session = self._driver.session
        if not session.peers_recovering:
            return None
        return RankLostError(
            f"other ranks of {session.claim.job} have called recover(). Call it here too."
        )
