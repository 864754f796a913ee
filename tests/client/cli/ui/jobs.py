"""A job of any size with a (dp, tp) mesh, whose workers are all one raw stream."""

import contextlib
import threading
import time

import grpc

from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.streams import Raw, identity
from tests.support.waiting import wait_until

_BATCH = 2048


class RawJob:
    def __init__(self, server, name, dp, tp, host="node-{}", dims=("dp", "tp"), lane=""):
        self.server, self.name, self.dp, self.tp, self.size = server, name, dp, tp, dp * tp
        self.host, self.dims, self.lane = host, dims, lane
        self.generation = None
        self.culprit = None
        self.stack = []
        self._moved_at = time.monotonic()
        self._raw = Raw(server)
        self._granted = 0
        server.apply(Mesh(name, (Dim(dims[0], -1, lane=lane), Dim(dims[1], tp, lane=lane))))
        threading.Thread(target=self._answer, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._raw.__exit__()

    def send(self, ranks, body):
        """`body(rank)` gives the fields of each rank's message."""
        messages = [pb.WorkerMessage(worker=rank + 1, **body(rank)) for rank in ranks]
        for start in range(0, len(messages), _BATCH):
            self._raw.send(*messages[start : start + _BATCH])

    def arrive(self, ranks, **fields):
        def hello(rank):
            who = {"rank": rank, "host": self.host.format(rank // 8), "pid": 1000 + rank}
            job = {"job": self.name, "world_size": self.size, "join": pb.Join(request=1)}
            return {"hello": pb.Hello(**{"epoch": 1, "watched": True, **who, **job, **fields})}

        self.send(ranks, hello)
        return self

    def join(self, ranks=None):
        self.arrive(ranks or range(self.size))
        wait_until(lambda: self.generation, 120, "the job to form")
        self.send(range(self.size), lambda _: {"report": pb.Report(standing=True)})
        pace = pb.Pace(seconds=2, working_seconds=1, operations=10, signature=1)
        self.send(range(self.size), lambda _: self._progress(pace=pace))
        return self

    def build_groups(self):
        def acquire(rank):
            wants = [pb.Want(identity=group) for group in self._groups(rank)]
            return {"acquire": pb.Acquire(request=2, wants=wants)}

        def report(rank):
            live = {"consumed": 1, "phase": pb.PHASE_LIVE, "connected": True}
            groups = [pb.GroupState(identity=group, **live) for group in self._groups(rank)]
            return {"report": pb.Report(groups=groups, standing=True)}

        self.send(range(self.size), acquire)
        wait_until(lambda: self._granted == 2 * self.size, 120, "the grants")
        self.send(range(self.size), report)
        return self

    def hang(self, culprit, stack=("train.py:40 in main", "data.py:31 in read_shard"), ranks=None):
        """Its peers along tp wait for `culprit`, and all other ranks for one of those along dp.

        If `ranks` are given, only those say so.
        """
        self.culprit, self.stack, self._moved_at = culprit, stack, time.monotonic()
        blocked = ranks or [rank for rank in range(self.size) if rank != culprit]
        self.send(blocked, lambda rank: self._progress(positions=self._positions(rank)))
        return self

    def resume(self):
        self.culprit = None
        self.send(range(self.size), lambda _: self._progress())

    def add_spare(self, host, number=0):
        join = pb.Join(request=1)
        hello = pb.Hello(
            epoch=1, job=self.name, host=host, pid=7, world_size=1, spare=True, join=join
        )
        self.send([self.size + number], lambda _: {"hello": hello})

    def go_on_without(self, ranks):
        """Evict those ranks. The others recover, and agree to shrink at once."""
        for rank in ranks:
            self.server.call("Evict", pb.EvictRequest(job=self.name, rank=rank, generation=1))
        self.arrive(
            [rank for rank in range(self.size) if rank not in ranks],
            epoch=2,
            generation=self.generation,
            generation_number=1,
            parked=True,
            recovering=True,
            join=pb.Join(request=3, mesh=self.name),
            terms=pb.Terms(shrink_after=0, min_world_size=1, has_state=True, built_size=self.size),
        )

    def crash(self, rank, exception, stack):
        self.send([rank], lambda _: {"crash": pb.Crash(exception=exception, stack=stack)})

    def leave(self, ranks=None, died=False):
        self.send(ranks or range(self.size), lambda _: {"goodbye": pb.Goodbye(died=died)})

    def _groups(self, rank):
        across = rank % self.tp
        blocks = (across, [self.dp], [self.tp]), (rank - across, [self.tp], [1])
        return [identity(block, lane=self.lane) for block in blocks]

    def _progress(self, **fields):
        return {"progress": pb.Progress(generation=self.generation, **fields)}

    def _still_seconds(self):
        return 0 if self.culprit is None else 1 + time.monotonic() - self._moved_at

    def _positions(self, rank):
        def position(dim, started, is_pending):
            members = self._groups(rank)[dim].ranks
            latest = [pb.Operation(kind="all_reduce", number=started, site="model.py:88")]
            return pb.Position(
                name=f"{dim}-{members.blocks[0].start}",
                description=self.dims[dim],
                members=members,
                started=started,
                recent=latest,
                pending=latest if is_pending else [],
                pending_seconds=self._still_seconds() if is_pending else 0,
            )

        if self.culprit in (None, rank):
            return [position(0, 7, False), position(1, 7, False)]
        if rank // self.tp == self.culprit // self.tp:
            return [position(0, 7, False), position(1, 8, True)]
        return [position(0, 8, True), position(1, 8, False)]

    def _answer(self):
        with contextlib.suppress(grpc.RpcError, StopIteration):
            while True:
                message = self._raw.read()
                self.generation = message.joined.generation or self.generation
                self._granted += len(message.grants.grants)
                if message.HasField("probe"):
                    rank, probe = message.worker - 1, message.probe
                    stack = self.stack if probe.stack else []
                    answer = self._progress(
                        probe=probe.id,
                        positions=self._positions(rank),
                        stack=stack,
                        still_seconds=self._still_seconds(),
                    )
                    self._raw.send(pb.WorkerMessage(worker=message.worker, **answer))
