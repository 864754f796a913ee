"""Takes huge generations and deleted jobs apart after their end, a little at a time.

A generation and its workers refer to each other, so only Python's collector would free them, in one
pause of all threads that grows with the job. Once the cycles are cut, each piece is freed at once.
A record has no cycles, but would free all of its tags in one pause.
"""

from __future__ import annotations

from collections import deque

from .durable import JobRecord
from .state import Generation

_SMALL = 2048
_PIECES_PER_TICK = 4096


class Remains:
    def __init__(self) -> None:
        self._generations: deque[Generation] = deque()
        self.records: deque[JobRecord] = deque()
        """Nothing else may use these."""

    @property
    def worker_count(self) -> int:
        return sum(len(generation.seats) for generation in self._generations)

    def add(self, ended: Generation) -> None:
        if len(ended.seats) > _SMALL:
            self._generations.append(ended)

    def clear_some(self) -> None:
        if self._generations:
            self._clear_some_of(self._generations[0])
        for _ in range(_PIECES_PER_TICK):
            if not self.records:
                break
            if table := self.records[0].tags or self.records[0].meshes:
                table.popitem()
            else:
                self.records.popleft()

    def _clear_some_of(self, generation: Generation) -> None:
        for _ in range(_PIECES_PER_TICK):
            # The seats go last, since they stand for all that is left in `worker_count`.
            if generation.groups:
                _, group = generation.groups.popitem()
                generation.open.pop(group, None)
                group.waiting = {}
            elif generation.seats:
                worker = generation.seats.pop()
                generation.gone.pop(len(generation.seats), None)
                if worker.generation is generation:  # It may have a seat in the next one.
                    worker.generation = worker.request = worker.failed = None
                    worker.groups = {}
            else:
                self._generations.popleft()
                return
