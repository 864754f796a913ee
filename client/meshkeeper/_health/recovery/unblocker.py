"""Gets a survivor's training thread out of the groups that a recovery has doomed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.distributed import ProcessGroup

from ..._protocol.session import Session
from ..._torch.held_group import HeldGroup
from ..monitor import MonitorTask
from . import carry_over, freeing

log = logging.getLogger("meshkeeper")

_POLL_SECONDS = 0.05


class Unblocker:
    """Runs on a worker whose peers are recovering, until it calls recover() too.

    It severs the groups that won't be kept, so that the training thread gets an error out of any
    operation that waits for a parked peer.
    """

    def __init__(
        self,
        job: str,
        changing: Callable[[], AbstractContextManager[Session]],
        held_groups: Callable[[], list[HeldGroup]],
    ) -> None:
        """`changing` takes the lock, under which `held_groups` is called."""
        self._job = job
        self._changing = changing
        self._held_groups = held_groups
        self._has_begun = False
        self._severed: set[ProcessGroup] = set()
        self._task = MonitorTask("freeing this rank for the recovery", self._poll)
        self._task.start()

    def stop(self, timeout: float | None) -> None:
        """The caller must not hold the lock."""
        self._task.stop(timeout)
        self._severed.clear()  # The task and this object form a cycle, which would keep the groups.

    def _poll(self) -> float:
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        if doomed := [group for group in self._doomed() if group not in self._severed]:
            self._severed.update(doomed)
            self._task.offload(lambda: freeing.free(f"{self._job} is recovering", doomed))
        return _POLL_SECONDS

    def _begin(self) -> None:
        with self._changing() as session:
            held_groups, by_itself = self._held_groups(), session.terms is not None
        if not by_itself:  # attempts() logs the failure, and a job that grows has none.
            log.warning("%s is recovering: call recover()", self._job)
        carry_over.mark_broken(held_groups)

    def _doomed(self) -> list[ProcessGroup]:
        with self._changing():
            held_groups = self._held_groups()
        # Not under the lock: this waits for the training thread if that is counting a transfer.
        measured = carry_over.measure(held_groups)
        with self._changing() as session:
            spared = set()
            for held in self._held_groups():
                held.severed |= held.identity.key in session.to_close
                # One that was built meanwhile is measured next time.
                if held not in measured or carry_over.note_traffic(session, held, measured[held]):
                    spared.add(held.group)
                else:
                    held.severed = True
            session.flush_report()
            # A group that is being built is in torch's tables a moment before it is in ours.
            building = {tag for _, tag in session.call.granted} if session.call else set()
            return [
                g for g in freeing.job_groups() if g not in spared and g.group_name not in building
            ]
