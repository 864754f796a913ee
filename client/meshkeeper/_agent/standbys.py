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
from .imports import ImportRecord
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
        self._settled_at, self._recorded_bytes = 0.0, 0
        self._only_torch = ImportRecord(folder / "imports-of-a-spare")
        self._only_torch.add(module="torch")

    def record_of(self, local_rank: int) -> ImportRecord | None:
        return ImportRecord(self._folder / f"imports-{local_rank}") if self._is_warm else None

    @property
    def may_preload_torch(self) -> bool:
        """Whether the script imports torch before it has changed its environment."""
        record = self.record_of(0)
        return bool(record and any(name.split(".")[0] == "torch" for name in record.modules()))

    def obtain(self, plan: WorkerPlan, local_rank: int, as_spare: bool) -> WorkerProcess:
        """A standby if one suits, and else a cold process."""
        seat, record = [] if as_spare else _seat(plan, local_rank), self.record_of(local_rank)
        standby, is_edited = self._waiting.pop(local_rank, None), record and record.is_outdated()
        if record and (is_edited or self._recorded_for.get(local_rank) != seat):
            record.path.unlink(missing_ok=True)
        self._recorded_for[local_rank] = seat
        self._settled_at = time.monotonic() + _SETTLE_SECONDS
        suits = standby and standby.seat in (None, seat) and not is_edited
        if standby and suits and standby.process.exit_code is None:
            return standby.process
        if standby:
            _end(standby)
        return WorkerProcess(plan, local_rank, self._folder, self._reaper)

    def is_due(self, count: int) -> bool:
        """Whether standbys are missing, and it is time to start them."""
        if not self._is_warm or len(self._waiting) == count:
            return False
        size = sum(path.stat().st_size for path in self._folder.glob("imports-[0-9]*"))
        if size != self._recorded_bytes:
            self._recorded_bytes, self._settled_at = size, time.monotonic() + _SETTLE_SECONDS
        return time.monotonic() >= self._settled_at

    def start(self, plan: WorkerPlan, for_any_seat: bool) -> None:
        for local_rank, environment in plan.environments.items():
            if local_rank in self._waiting:
                continue
            record, seat, own = self.record_of(local_rank), _seat(plan, local_rank), plan
            if for_any_seat:
                kept = {k: v for k, v in environment.items() if k not in OF_A_SEAT}
                record, own = self._only_torch, replace(plan, environments={local_rank: kept})
            assert record
            process = WorkerProcess(own, local_rank, self._folder, self._reaper, str(record.path))
            self._waiting[local_rank] = _Standby(process, None if for_any_seat else seat)

    def close(self) -> None:
        while self._waiting:
            _end(self._waiting.popitem()[1])


def _seat(plan: WorkerPlan, local_rank: int) -> list[str]:
    return [plan.environments[local_rank][name] for name in OF_A_SEAT]


def _end(standby: _Standby) -> None:
    standby.process.discard()
    standby.process.handler.proc.wait()
