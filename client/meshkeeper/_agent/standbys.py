"""Interpreters that have done a script's imports already, one for each local rank.

Most of a restart is spent importing torch and the framework. A standby does that while its
predecessor still trains. Packages read the rank and the world's size as they load, so a standby is
dropped if those change. One for a rank that isn't known yet imports only torch.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path

from .._torch.patches.elastic_agent import WorkerPlan
from .import_record import ImportRecord
from .process import WorkerProcess
from .reaper import Reaper

OF_A_SEAT = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")

_SETTLE_SECONDS = 2.0
"""Standbys start once the workers have imported nothing for this long, so as not to slow them."""


@dataclass(frozen=True, slots=True)
class _Standby:
    process: WorkerProcess
    seat: list[str] | None
    """None if it suits any."""


class Standbys:
    def __init__(self, folder: Path, reaper: Reaper, is_warm: bool) -> None:
        self._folder, self._reaper, self._is_warm = folder, reaper, is_warm
        self._waiting: dict[int, _Standby] = {}
        self._recorded_for: dict[int, list[str]] = {}
        self._changed_at, self._recorded_bytes = 0.0, 0
        self._only_torch = ImportRecord(folder / "imports-of-a-spare")
        self._only_torch.add_module("torch", is_first=True)
        self.may_preload_torch = False
        """Whether the script imports torch before anything has changed its environment."""

    def record_of(self, local_rank: int) -> ImportRecord:
        return ImportRecord(self._folder / f"imports-{local_rank}")

    @property
    def are_started(self) -> bool:
        return bool(self._waiting) or not self._is_warm

    def obtain(self, plan: WorkerPlan, local_rank: int, as_spare: bool) -> WorkerProcess:
        """A standby if one suits, and else a cold process."""
        seat, record = [] if as_spare else _seat(plan, local_rank), self.record_of(local_rank)
        standby, is_edited = self._waiting.pop(local_rank, None), record.is_outdated()
        if is_edited or self._recorded_for.get(local_rank) != seat:
            record.path.unlink(missing_ok=True)
        record.busy_mark.unlink(missing_ok=True)
        self._recorded_for[local_rank], self._changed_at = seat, time.monotonic()
        suits = standby and standby.seat in (None, seat) and not is_edited
        if standby and suits and standby.process.exit_code is None:
            if standby.seat is None:  # The worker won't see that import happen.
                record.add_module("torch", is_first=True)
            return standby.process
        if standby:
            _end(standby)
        return WorkerProcess(plan, local_rank, self._folder, self._reaper)

    def have_workers_settled(self) -> bool:
        """Whether they have stopped importing. Never, if there are to be no standbys."""
        records = list(map(self.record_of, self._recorded_for))
        size = sum(record.size() for record in records)
        if size != self._recorded_bytes or any(record.busy_mark.exists() for record in records):
            self._recorded_bytes, self._changed_at = size, time.monotonic()
            self.may_preload_torch = self.record_of(0).has_torch_first()
        return self._is_warm and time.monotonic() - self._changed_at >= _SETTLE_SECONDS

    def start(self, plan: WorkerPlan, for_any_seat: bool) -> None:
        """Start those that are missing, or of the wrong kind."""
        for local_rank, environment in plan.environments.items():
            record, own = self.record_of(local_rank), plan
            seat = None if for_any_seat else _seat(plan, local_rank)
            if standby := self._waiting.get(local_rank):
                if standby.seat == seat:
                    continue
                _end(self._waiting.pop(local_rank))
            if for_any_seat:
                kept = {k: v for k, v in environment.items() if k not in OF_A_SEAT}
                record, own = self._only_torch, replace(plan, environments={local_rank: kept})
            process = WorkerProcess(own, local_rank, self._folder, self._reaper, record)
            self._waiting[local_rank] = _Standby(process, seat)

    def close(self) -> None:
        while self._waiting:
            _end(self._waiting.popitem()[1])


def _seat(plan: WorkerPlan, local_rank: int) -> list[str]:
    return [plan.environments[local_rank][name] for name in OF_A_SEAT]


def _end(standby: _Standby) -> None:
    standby.process.discard()
    standby.process.handler.proc.wait()
