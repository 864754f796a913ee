"""Ranks that run programs of blocking collectives and transfers, until none can go on."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation, Position
from meshkeeper_server.core.watching.wait_graph import Absence, Scene, Sighting


@dataclass(frozen=True)
class Call:
    group: tuple[int, ...]
    kind: str = "all_reduce"
    size: str = "float32[8]"
    peer: int | None = None


def groups_of_mesh(shape):
    """For each dim, its groups."""
    coordinates = list(itertools.product(*map(range, shape)))
    dims = []
    for dim in range(len(shape)):
        lines = {}
        for rank, at in enumerate(coordinates):
            lines.setdefault(at[:dim] + at[dim + 1 :], []).append(rank)
        dims.append([tuple(line) for line in lines.values()])
    return dims


def correct_programs(rng: random.Random):
    """One for each rank of a random mesh. They are cut from one order, so they can't deadlock."""
    dims = groups_of_mesh([rng.randint(2, 4) for _ in range(rng.randint(1, 3))])
    world = tuple(sorted(rank for group in dims[0] for rank in group))
    programs = {rank: [] for rank in world}
    for step in range(rng.randint(4, 12)):
        is_pipeline = rng.random() < 0.3
        kind = rng.choice(["all_reduce", "all_gather", "broadcast"])
        for group in rng.choice(dims):
            if is_pipeline:
                for sender, receiver in itertools.pairwise(group):
                    programs[sender].append(Call(group, "send", peer=receiver))
                    programs[receiver].append(Call(group, "recv", peer=sender))
            else:
                for rank in group:
                    programs[rank].append(Call(group, kind, f"float32[{step}]"))
    for program in programs.values():
        program.append(Call(world, "barrier", ""))
    return programs


class Run:
    """A rank whose program is over is in no operation, as one that sleeps."""

    def __init__(self, programs):
        self.programs = programs
        self.done = dict.fromkeys(programs, 0)
        while sum(map(self._complete, programs)):
            pass

    def call(self, rank):
        program, done = self.programs[rank], self.done[rank]
        return program[done] if done < len(program) else None

    @property
    def blocked(self):
        return tuple(rank for rank in sorted(self.programs) if self.call(rank))

    def needs(self, rank):
        """The ranks that keep a rank's call from finishing."""
        if (call := self.call(rank)) is None:
            return []
        if call.peer is None:
            return [other for other in call.group if self.call(other) != call]
        match = replace(call, kind="send" if call.kind == "recv" else "recv", peer=rank)
        return [call.peer] if self.call(call.peer) != match else []

    def _complete(self, rank):
        call = self.call(rank)
        if call is None or self.needs(rank):
            return False
        for member in call.group if call.peer is None else (rank, call.peer):
            self.done[member] += 1
        return True

    def positions(self, rank, seconds):
        counts, recent, pending = Counter(), {}, {}
        for index, call in enumerate(self.programs[rank][: self.done[rank] + 1]):
            counts[call.group] += call.peer is None
            number = counts[call.group] if call.peer is None else 0
            operation = Operation(call.kind, number, call.size, call.peer, f"train.py:{index}")
            if call.peer is None:
                recent[call.group] = (*recent.get(call.group, ()), operation)[-8:]
            if index == self.done[rank]:
                pending[call.group] = (operation,)
        return tuple(
            Position(
                str(group),
                "",
                Ranks.of(group),
                counts[group],
                recent.get(group, ()),
                pending.get(group, ()),
                seconds if group in pending else 0,
            )
            for group in sorted(counts, key=lambda group: group not in pending)
        )

    def scene(self, seconds=10.0, absent=None):
        """After it has stood still for so long. `absent` gives ranks their cause."""
        absences = {rank: Absence(cause, 0.0) for rank, cause in (absent or {}).items()}
        sightings = {
            rank: sighting(*self.positions(rank, seconds), at=seconds, still=seconds)
            for rank in self.programs
            if rank not in absences
        }
        return Scene(seconds, len(self.programs), sightings, absences)


def sighting(*positions, at=10.0, still=10.0):
    is_stuck = any(position.pending for position in positions)
    return Sighting(at, {position.name: position for position in positions}, is_stuck, still)
