"""A build that blocks until all members take part, and that any of them can give up on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch.distributed import Store

from meshkeeper_proto.errors import MeshkeeperError

from .._torch import devices
from .._torch.patches.abandoning import Permit
from .background import Task
from .ballot import Ballot
from .build_errors import BuildErrors, is_store_gone, is_timeout
from .driver import Driver

Result = TypeVar("Result")

# torch's own timeout should come first, since that also ends the thread. It never comes while the
# store's host is frozen: torch then waits, with no limit, for the host to confirm the timeout.
_OVERTIME_SECONDS = 0.25
_STORE_ANSWER_SECONDS = 1.5


@dataclass(eq=False)
class JointBuild(Generic[Result]):
    """It runs on another thread, and its outcome is settled by a `Ballot`."""

    driver: Driver
    errors: BuildErrors
    name: str
    """The group's name in torch."""
    members: Sequence[int]
    timeout: float
    connect: Callable[[], Store]
    """Returns a store that no other build uses. It may block."""
    make: Callable[[Store, Permit], Result]
    """Builds this member's part. It may block."""
    stop: Callable[[], MeshkeeperError | None]
    """A reason to give up, if there is one."""
    outlives_store: bool = False
    """Whether a member that has built its part keeps it if the store's host exits."""
    meets_first: bool = False
    """Whether `make` starts only when all members have come, because nothing can end its wait."""

    left_running: bool = field(default=False, init=False)
    """Whether the thread may still be using the store's connection."""
    unsettled: bool = field(default=False, init=False)
    """Whether this member voted, gave up, and could not tell the store. Others may succeed."""
    store_gone: bool = field(default=False, init=False)
    _permit: Permit = field(default_factory=Permit, init=False)
    _ballot: Ballot | None = field(default=None, init=False)
    _made: list[Result] = field(default_factory=list, init=False)

    def run(self) -> Result | MeshkeeperError:
        """After an error, the caller removes from torch's tables whatever `make` put there."""
        task, device = None, devices.current()
        try:
            try:
                task = running = Task(
                    lambda: self._take_part(device), self.driver.wake, self.driver.threads
                )
                self.driver.wait_for(
                    lambda: running.done or self.stop(), self.timeout + _OVERTIME_SECONDS
                )
            except BaseException as interrupt:
                self.driver.raise_after_step(interrupt)
                error = self._give_up(task, self.errors.interrupted())
            else:
                error = self._outcome(running)
            return error or self._made[0]
        finally:
            self._permit.revoke()
            self._made.clear()

    def _take_part(self, device: torch.device | None) -> MeshkeeperError | None:
        if device is not None:  # A new thread starts on device 0, and would take memory there.
            torch.cuda.set_device(device)
        store = self.connect()
        self._ballot = Ballot(store, self.name, self.members, self.driver.session.claim.rank)
        if self.meets_first and (error := self._ballot.meet(self.timeout)):
            return error
        self._made.append(self.make(store, self._permit))
        # In this order: if `_made` is empty after the permit was revoked, no vote will be cast.
        self._permit.check()
        return self._ballot.vote(self.timeout)

    def _outcome(self, task: Task[MeshkeeperError | None]) -> MeshkeeperError | None:
        done = task.done
        if done and task.error is None:
            return task.result
        cause = task.error if done else self.stop()
        return self._give_up(task, cause or RuntimeError(f"timed out after {self.timeout:g} s"))

    def _give_up(
        self, task: Task[MeshkeeperError | None] | None, cause: Exception
    ) -> MeshkeeperError | None:
        """Returns None if it is too late for that, because the build stands."""
        self._permit.revoke()
        self.left_running = task is None or not task.done
        self.unsettled, ballot = bool(self._made), self._ballot

        def store_gone() -> bool:
            return task is not None and is_store_gone(task.error)

        if ballot and not store_gone():
            telling = Task(lambda: self._tell_store(ballot, cause), self.driver.wake)
            self.driver.wait_for(lambda: telling.done or store_gone(), _STORE_ANSWER_SECONDS)
            if telling.done and telling.error is None:
                self.unsettled, outcome = False, telling.result
                if outcome and not isinstance(cause, MeshkeeperError):
                    outcome.__cause__ = cause
                return outcome
            self.left_running = True
        self.store_gone = store_gone()
        if self.store_gone and self.unsettled and self.outlives_store:
            return None  # A host that is a member may exit as soon as it has read the outcome.
        if is_timeout(cause) and not self.store_gone:
            return self.errors.store_is_silent(self.timeout)
        return self.errors.explain(cause)

    def _tell_store(self, ballot: Ballot, cause: Exception) -> MeshkeeperError | None:
        if self.left_running:
            ballot = ballot.on_new_connection()
        absent = () if isinstance(cause, MeshkeeperError) else ballot.absent()
        return ballot.give_up(self.errors.explain(cause, absent))
