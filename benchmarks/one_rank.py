"""One rank's own work for a huge mesh, on torch's fake backend, which connects to nobody."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshkeeper import MeshClient
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.protocol.reader import WorkerReader
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.ranks import Rank, Ranks

from .crowd import SERVICE
from .processes import BenchmarkError, Child, Pipe
from .results import Figure, Row, interleaved
from .script import JOB, MESH


def measure(folder: Path, world_size: int, repeats: int) -> list[Row]:
    seconds: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    with (
        Child(_grant_everything) as stand_in,
        Ranks(folder, {"MESHKEEPER_ADDRESS": stand_in.receive()}) as ranks,
    ):
        for is_stock in interleaved((True, False), repeats):
            run = functools.partial(_rank, stock=is_stock)
            launch = ranks.start(run, world_size, only=[world_size // 3])
            seconds[is_stock] += launch.results(timeout=900)
    calls = sum(world_size // size for size in MESH.fit(world_size).shape)
    ours, with_join = (Figure(samples, "s") for samples in zip(*seconds[False], strict=True))
    stock = f"`init_device_mesh`, {calls:,} groups", Figure([s for s, _ in seconds[True]], "s")
    return [
        Row(f"One rank's work for a 4-D mesh of {world_size:,}", ours, *stock, 1 / 50),
        Row("The same with making the client and joining", with_join, *stock),
    ]


def _rank(me: Rank, stock: bool) -> tuple[float, float]:
    """The seconds for the mesh alone, and for all that follows `init_process_group`."""
    dist.init_process_group("fake", rank=me.rank, world_size=me.world_size, store=FakeStore())
    fitted = MESH.fit(me.world_size)
    started = time.perf_counter()
    client = None if stock else MeshClient(job=JOB, device="cpu")
    joined = time.perf_counter()
    if client:
        mesh = client.get_mesh(JOB, fitted.shape, fitted.dim_names)
    else:
        mesh = init_device_mesh("cpu", fitted.shape, mesh_dim_names=fitted.dim_names)
    done = time.perf_counter()
    built = [dist.get_process_group_ranks(group) for group in mesh.get_all_groups()]
    if built != [list(ranks.sequence()) for _, ranks in fitted.groups_of(me.rank)]:
        raise BenchmarkError("the mesh has the wrong groups")
    return done - joined, done - started


def _grant_everything(pipe: Pipe) -> None:
    """Stands in for the coordinator and all other ranks, so that the whole real client runs."""
    work = grpc.stream_stream_rpc_method_handler(
        _work, pb.WorkerBatch.FromString, pb.CoordinatorBatch.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler(SERVICE, {"Work": work})
    server = grpc.server(ThreadPoolExecutor(), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(f"127.0.0.1:{port}")
    threading.Event().wait()


def _work(
    batches: Iterator[pb.WorkerBatch], context: grpc.ServicerContext
) -> Iterator[pb.CoordinatorBatch]:
    context.send_initial_metadata(())
    reader = WorkerReader()
    for batch in batches:
        reader = reader.for_batch()
        for envelope in batch.messages:
            if not envelope.HasField("report") and (answer := _answer(reader.read(envelope))):
                out = pb.CoordinatorBatch()
                wire.write_to_worker(envelope.worker, answer, out.messages.add())
                yield out


def _answer(message: m.FromWorker | None) -> m.ToWorker | None:
    if isinstance(message, m.Hello) and message.join:
        seat = message.claim.rank, message.claim.world_size
        return m.Joined(message.join.request, "generation", 1, "", False, *seat)
    if isinstance(message, m.MeshRequest):
        grants = (m.Grant(identity.key, identity.key, n) for identity, n in message.wants)
        return m.Grants(message.request, tuple(grants))
    return None
