"""Notices the failures that raise nothing in the training thread."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshkeeper_proto.protocol.messages import Suspect

from ..._protocol.session import Session
from ..._torch import pending, severing, transfers
from ..._torch.patches import traffic
from ..monitor import MonitorTask
from . import beacon, freeing

log = logging.getLogger("meshkeeper")

STANDSTILL_SECONDS = 5.0
_POLL_SECONDS = 0.1
_SAMPLE_SECONDS = 0.5


class FailureMonitor:
    """Runs while a default group that the client made stands. It has three tasks.

    Gloo can miss that a transfer's connection has closed. This ends the wait for it.

    When an NCCL operation fails or times out, torch would end the process. This aborts its groups.

    When the coordinator suspects a rank, this confirms it if the rank's beacon is closed. A beacon
    that is only silent may be slow or behind a firewall. So then the coordinator must have lost the
    rank, and this process must have stood still in an operation for a while.
    """

    def __init__(self, changing: Callable[[], AbstractContextManager[Session]]) -> None:
        self._changing = changing
        self._progress: object = None
        self._sampled_at = self._still_since = 0.0
        self._waits: dict[tuple[transfers.Route, int], bool] = {}
        """The transfers that were awaited at the last sample, and whether each was cut off."""
        self._looks: dict[int, threading.Thread] = {}
        self._is_lost: dict[int, bool] = {}
        """The coordinator's latest word on each suspect, which may come during a look."""
        self._is_stopped = False
        pending.write_off()
        if torch.distributed.is_nccl_available():
            freeing.guard_saves()
        self._task = MonitorTask("the search for failures", self._poll)
        self._task.start(_POLL_SECONDS)

    def stop(self, timeout: float | None) -> None:
        """The caller must not hold the driver's lock."""
        self._is_stopped = True
        self._task.stop(timeout)

    def examine(self, suspect: Suspect) -> None:
        """Doesn't block."""
        self._is_lost[suspect.rank] = suspect.lost
        earlier = self._looks.get(suspect.rank)
        if not (earlier and earlier.is_alive()):
            look = self._looks[suspect.rank] = threading.Thread(
                target=self._look, args=[suspect], name="meshkeeper-witness", daemon=True
            )
            look.start()

    def _look(self, suspect: Suspect) -> None:
        sign = beacon.look_at(suspect.beacon) if suspect.beacon else beacon.Sign.SILENT
        if sign is beacon.Sign.DEAD:
            why = "its process has ended"
        elif sign is beacon.Sign.SILENT and self._is_lost[suspect.rank] and self._stands_still():
            why = "it doesn't answer, and this rank is blocked"
        else:
            return
        log.warning("giving up on rank %d: %s", suspect.rank, why)
        with self._changing() as session:
            session.confirm(suspect)

    def _stands_still(self) -> bool:
        # In the reverse order of `_poll`'s writes, so that new progress never gets the old time.
        return (
            not self._is_stopped
            and pending.progress() == self._progress
            and time.monotonic() >= self._still_since + STANDSTILL_SECONDS
            and pending.on_any_backend()
        )

    def _end_lost_waits(self) -> None:
        earlier, self._waits = self._waits, {}
        for started in transfers.waiting.copy().values():
            _, route, number = started
            # The last bytes may have come just before the end, so it has had until this sample.
            if earlier.get((route, number)):
                transfers.interrupt(started)
            self._waits[route, number] = (route, number) in earlier and traffic.is_cut_off(route)

    def _poll(self) -> float:
        if torch.cuda.is_initialized() and (reason := _watchdog_error()):
            self._task.offload(functools.partial(_abort_all, reason))
        elif (now := time.monotonic()) >= self._sampled_at + _SAMPLE_SECONDS:
            self._sampled_at = now
            self._end_lost_waits()
            if (progress := pending.progress()) != self._progress:
                self._still_since, self._progress = now, progress
        return _POLL_SECONDS


def _watchdog_error() -> str | None:
    for group in freeing.job_groups():
        if not severing.is_severed(group) and (error := severing.watchdog_error(group)):
            return f"{error} on the group {group.group_name}"
    return None


def _abort_all(reason: str) -> None:
    log.warning("aborting all groups: %s", reason)
    freeing.free(reason)
