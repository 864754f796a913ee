"""The load generator: plays a script over real gRPC."""

from __future__ import annotations

import asyncio
import functools
import gc
import itertools
import time
from collections.abc import Iterable
from typing import Any

from meshkeeper_proto.transport.dialing import Credentials, Dialer
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

from .processes import BenchmarkError, Child, Pipe
from .script import GENERATION, Step, Wiring, count_answers

SERVICE = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name

# Thousands of nodes share this one process. All connecting at once, they would time out on it.
CONNECTING = 256


class Crowd(Child):
    """Its streams stay open until it is killed."""

    def __init__(
        self, nodes: list[list[Step]], wiring: Wiring, generation: str = "", echo: bool = False
    ) -> None:
        super().__init__(_main, nodes, wiring.streams_per_connection, generation, echo)
        self.receive()

    def play(self, address: str) -> float:
        """Connect and say everything. Returns the seconds until the last answer."""
        self.send(address)
        return float(self.receive())

    def check(self) -> str:
        """Fails unless every answer was right and no stream has ended. Returns the generation."""
        self.send()
        return str(self.receive())


def _main(pipe: Pipe, nodes: list[list[Step]], sharing: int, generation: str, echo: bool) -> None:
    gc.disable()
    asyncio.run(_play(pipe, nodes, sharing, generation, echo))


async def _play(
    pipe: Pipe, nodes: list[list[Step]], sharing: int, generation: str, echo: bool
) -> None:
    pipe.send(None)
    dialer = Dialer((pipe.recv(),), Credentials())
    connecting = asyncio.Semaphore(CONNECTING)
    streams: list[Any] = []
    joining, joined = set(range(len(nodes))), asyncio.Event()

    channel = functools.cache(lambda number: dialer.aio_channel())

    async def node(number: int, steps: list[Step]) -> list[list[bytes]]:
        async with connecting:
            work: Any = channel(number // sharing).stream_stream(f"/{SERVICE}/Work")
            call = work(wait_for_ready=True)  # A sidecar too tries again until it connects.
            streams.append(call)
            await call.initial_metadata()
        try:
            heard = [await _exchange(call, steps[0], generation, echo)]
            # Ranks meet as they build their default group, and then all go on at once.
            joining.remove(number)
            if not joining:
                joined.set()
            await joined.wait()
            return heard + [await _exchange(call, step, generation, echo) for step in steps[1:]]
        except asyncio.InvalidStateError:
            raise BenchmarkError(f"a stream ended: {await call.details()}") from None

    started = time.perf_counter()
    heard = await asyncio.gather(*itertools.starmap(node, enumerate(nodes)))
    pipe.send(time.perf_counter() - started)

    await asyncio.to_thread(pipe.recv)
    if ended := sum(call.done() for call in streams):
        raise BenchmarkError(f"{ended} of {len(streams)} streams have ended")
    if not echo:
        first = pb.CoordinatorBatch.FromString(heard[0][0][0]).messages[0]
        generation = generation or first.joined.generation
        for steps, replies in zip(nodes, heard, strict=True):
            for step, batches in zip(steps, replies, strict=True):
                check_answers(_within(generation, step.hears), batches)
    pipe.send(generation)
    await asyncio.to_thread(pipe.recv)


async def _exchange(call: Any, step: Step, generation: str, echo: bool) -> list[bytes]:
    says = _within(generation, step.says) if generation else step.says
    await call.write(says)
    if echo:
        if await call.read() != says:
            raise BenchmarkError("the echo changed a message")
        return []
    batches, answers = [], 0
    while answers < step.answers:
        batches.append(await call.read())
        batch = pb.CoordinatorBatch.FromString(batches[-1])
        answers += count_answers(batch)
        for message in batch.messages:
            if message.WhichOneof("body") not in ("joined", "mesh", "grants"):
                raise BenchmarkError(f"a simulated rank was told: {message}")
    return batches


def check_answers(right: bytes, batches: Iterable[bytes]) -> None:
    heard: dict[int, pb.CoordinatorMessage] = {}
    for message in pb.CoordinatorBatch.FromString(b"".join(batches)).messages:
        if message.HasField("joined"):
            message.joined.ClearField("origin")  # Only elastic jobs use it.
        if message.worker in heard:
            heard[message.worker].MergeFrom(message)  # Appends its grants.
        else:
            heard[message.worker] = message
    expected = {m.worker: m for m in pb.CoordinatorBatch.FromString(right).messages}
    if heard != expected:
        raise BenchmarkError(f"simulated ranks heard {heard}, and not {expected}")


def _within(generation: str, batch: bytes) -> bytes:
    return batch.replace(GENERATION.encode(), generation.encode())
