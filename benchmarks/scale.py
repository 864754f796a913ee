"""A huge job of simulated ranks starts, and then reconnects to a new leader."""

from __future__ import annotations

import contextlib
import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshkeeper_proto.limits import MAX_SHARED_WORLD_SIZE
from tests.support.etcd import EtcdCluster
from tests.support.servers import Server
from tests.support.waiting import wait_until

from . import barrier, echo
from .crowd import Crowd
from .processes import BenchmarkError, Child, allow_connections, cpu_seconds, peak_mebibytes
from .results import Figure, Row, interleaved
from .script import JOB, Script, Wiring, record

STORES = ("SQLite", "etcd")
ECHO, BARRIER = "gRPC echo", "TCPStore barrier"
LARGEST_BARRIER = 16_384
"""The barrier takes a connection for each rank."""


@dataclass(frozen=True, slots=True)
class Cost:
    """The server's CPU seconds, the seconds on the clock, and its peak memory in MiB."""

    cpu: float
    wall: float
    peak: float


Costs = dict[str, dict[int, list[Cost]]]
"""By what was measured, and the number of ranks."""


def measure(
    folder: Path, sizes: Sequence[int], repeats: int, stores: Sequence[str], wiring: Wiring
) -> Costs:
    allow_connections(max(wiring.connections(max(sizes)), min(max(sizes), LARGEST_BARRIER)))
    costs: Costs = defaultdict(lambda: defaultdict(list))
    for size in sorted(set(sizes)):
        script = record(size, wiring)
        contenders = [ECHO, *stores, *([BARRIER] if size <= LARGEST_BARRIER else [])]
        for name in interleaved(contenders, repeats):
            if name in stores:
                measured = _join_and_reconnect(folder, name, script, wiring)
            else:
                measured = {name: _echo(script, wiring) if name == ECHO else _barrier(size)}
            for what, cost in measured.items():
                print(f"{size:,} ranks, {what}: {cost}", file=sys.stderr)
                costs[what][size].append(cost)
    return costs


def rows(costs: Costs) -> list[Row]:
    def figure(what: str, size: int, part: str, per: int = 1) -> Figure:
        samples = [getattr(cost, part) / per for cost in costs[what][size]]
        return Figure(samples, "MiB" if part == "peak" else "s")

    found = []
    sizes = sorted(costs[ECHO])
    joins = [f"join on {store}" for store in STORES if f"join on {store}" in costs]
    for part, label in (("cpu", "CPU"), ("wall", "time"), ("peak", "peak memory")):
        for size, join in itertools.product(sizes, joins):
            work, ours = f"{size:,} simulated ranks {join}: {label}", figure(join, size, part)
            goal = 2 if (part, size) == ("cpu", MAX_SHARED_WORLD_SIZE) else None
            found.append(Row(work, ours, ECHO, figure(ECHO, size, part), goal))
            if size in costs.get(BARRIER, ()) and join == joins[0] and part != "peak":
                found.append(Row(work, ours, BARRIER, figure(BARRIER, size, part)))
    for join in joins:
        again = join.replace("join", "reconnect")
        for (part, label), size in itertools.product((("cpu", "CPU"), ("wall", "time")), sizes):
            work = f"{size:,} simulated ranks {again}: {label}"
            found.append(Row(work, figure(again, size, part), "join", figure(join, size, part), 1))
    return found


@contextlib.contextmanager
def coordinator(
    folder: Path, store: str, module: str = "meshkeeper_server", *flags: str
) -> Iterator[Server]:
    """A leader with an empty store. etcd has one member."""
    with contextlib.ExitStack() as stack:
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        url = stack.enter_context(EtcdCluster(own)).url() if store == "etcd" else None
        yield stack.enter_context(_Leader(own, *flags, store=url, module=module))


def check_job(server: Server, script: Script) -> None:
    job = server.describe(JOB)
    summary = job.summary
    seen = (summary.generation, summary.workers_connected, summary.groups_live)
    if seen != (1, summary.world_size, script.groups) or job.lost or job.errors:
        raise BenchmarkError(
            f"the job should be whole, with {script.groups} groups, but is:\n{job}"
        )


def _join_and_reconnect(
    folder: Path, store: str, script: Script, wiring: Wiring
) -> dict[str, Cost]:
    with coordinator(folder, store) as leader, Crowd(script.join, wiring) as crowd:
        pid = leader.process.pid
        join = _cost(pid, cpu_seconds(pid), crowd.play(leader.address))
        generation = crowd.check()
        check_job(leader, script)
        with Crowd(script.reconnect, wiring, generation) as returning:
            leader.kill()
            crowd.kill()
            with _Leader(leader.log.parent / "next", store=leader.store) as heir:
                again = _cost(heir.process.pid, heir.imported, returning.play(heir.address))
                returning.check()
                check_job(heir, script)
    return {f"join on {store}": join, f"reconnect on {store}": again}


class _Leader(Server):
    """It has started once it leads, which on etcd is when a killed leader's lease has run out."""

    imported = 0.0
    """Its CPU time at the first probe, which comes as it opens its ports and before it loads."""

    def start(self) -> _Leader:
        super().start()
        # Scraping would cost it CPU time.
        wait_until(lambda: "leading, with" in self.log.read_text(), what="the coordinator to lead")
        return self

    def http(self, path: str) -> tuple[int, str]:
        self.imported = self.imported or cpu_seconds(self.process.pid)
        return super().http(path)


def _echo(script: Script, wiring: Wiring) -> Cost:
    with Child(echo.serve) as server, Crowd(script.join, wiring, echo=True) as crowd:
        address = server.receive()
        cost = _cost(server.pid, cpu_seconds(server.pid), crowd.play(address))
        crowd.check()
    return cost


def _barrier(size: int) -> Cost:
    with Child(barrier.serve) as server, Child(barrier.arrive, server.receive(), size) as ranks:
        ranks.receive()
        idle = cpu_seconds(server.pid)
        ranks.send()
        return _cost(server.pid, idle, ranks.receive())


def _cost(pid: int, cpu_before: float, wall: float) -> Cost:
    return Cost(round(cpu_seconds(pid) - cpu_before, 4), round(wall, 4), peak_mebibytes(pid))
