"""What a small job and the probes feel while a large job joins."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.transport.dialing import Credentials, Dialer
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.support.servers import Server

from .crowd import Crowd
from .processes import BenchmarkError, allow_connections, cpu_seconds
from .results import Figure, Row
from .scale import check_job, coordinator
from .script import Wiring, record

Samples = dict[str, list[float]]

REQUEST = "A small job's new group"
_PAUSES = {REQUEST: 0.05, "/healthz": 0.1, "/readyz": 0.1, "/metrics": 2.0}
# The default timeouts of a Kubernetes probe and of a Prometheus scrape.
_LIMITS = {"/healthz": 1.0, "/readyz": 1.0, "/metrics": 10.0}
_IDLE_SECONDS = 1.0
_REST_SECONDS = 4.0
"""Two rounds of keepalive pings."""


def measure(folder: Path, size: int, store: str, wiring: Wiring, repeats: int) -> list[Row]:
    """A lost lease would end every stream, and fail the run."""
    allow_connections(wiring.connections(size))
    script = record(size, wiring)
    idle: list[Samples] = []
    busy: list[Samples] = []
    resting: list[float] = []
    for _ in range(repeats):
        with (
            coordinator(folder, store) as server,
            small_job(server.address) as request,
            Crowd(script.join, wiring) as crowd,
        ):
            calls = {path: functools.partial(_get, server, path) for path in _LIMITS}
            watch = functools.partial(watch_calls, {REQUEST: request, **calls})
            idle.append(watch(functools.partial(time.sleep, _IDLE_SECONDS)))
            busy.append(watch(functools.partial(crowd.play, server.address)))
            crowd.check()
            check_job(server, script)
            resting.append(_cores_at_rest(server.process.pid))

    def every(runs: list[Samples]) -> Figure:
        return Figure([seconds for run in runs for seconds in run[REQUEST]], "s")

    def worst(runs: list[Samples], name: str) -> Figure:
        return Figure([max(run[name]) for run in runs], "s")

    during = f"while {size:,} simulated ranks join on {store}"
    return [
        Row(f"{REQUEST} {during}", every(busy), "idle", every(idle)),
        Row("The slowest of those", worst(busy, REQUEST), limit=0.5),
        *(Row(f"The slowest `{p}` meanwhile", worst(busy, p), limit=s) for p, s in _LIMITS.items()),
        Row(
            f"Keeping its {wiring.connections(size):,} connections alive", Figure(resting, "cores")
        ),
    ]


def _cores_at_rest(pid: int) -> float:
    before = cpu_seconds(pid)
    time.sleep(_REST_SECONDS)
    return (cpu_seconds(pid) - before) / _REST_SECONDS


def watch_calls(calls: Mapping[str, Callable[[], None]], during: Callable[[], object]) -> Samples:
    """Time each of the calls over and over, for as long as `during` runs."""
    samples: Samples = defaultdict(list)
    over = threading.Event()

    def repeat(name: str) -> None:
        while not samples[name] or not over.wait(_PAUSES.get(name, 0.002)):
            started = time.perf_counter()
            calls[name]()
            samples[name].append(time.perf_counter() - started)

    with ThreadPoolExecutor(len(calls)) as threads:
        watchers = [threads.submit(repeat, name) for name in calls]
        try:
            during()
        finally:
            over.set()
    for watcher in watchers:
        watcher.result()
    return samples


def _get(server: Server, path: str) -> None:
    status, body = server.http(path)
    if status != 200:
        raise BenchmarkError(f"{path} answered {status}: {body}")


@contextlib.contextmanager
def small_job(address: str) -> Iterator[Callable[[], None]]:
    """A job of one rank. Each call asks for a new group, whose tag must be stored first."""
    outbox: queue.SimpleQueue[pb.WorkerBatch | None] = queue.SimpleQueue()
    numbers = itertools.count(2)
    with Dialer((address,), Credentials()).channel() as channel:
        answers = CoordinatorStub(channel).Work(iter(outbox.get, None))

        def ask(message: m.FromWorker) -> m.ToWorker | None:
            batch = pb.WorkerBatch()
            wire.write_from_worker(1, message, batch.messages.add())
            outbox.put(batch)
            return wire.read_to_worker(next(answers).messages[0])

        def request() -> None:
            number = next(numbers)
            identity = Identity(Ranks.of([0]), "gloo", lane=str(number))
            answer = ask(m.Acquire(number, ((identity, 0),)))
            if answer != m.Grants(number, (m.Grant(identity.key, identity.key, 0),)):
                raise BenchmarkError(f"the small job was told {answer}")

        ask(m.Hello(1, m.Claim("small", 0, 1, "localhost", os.getpid()), join=m.Join(1)))
        try:
            yield request
        finally:
            outbox.put(None)
