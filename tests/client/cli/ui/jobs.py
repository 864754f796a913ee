"""A job of any size with a (dp, tp) mesh, whose workers are all one raw stream."""

import contextlib
import itertools
import threading
import time
from dataclasses import replace

import grpc

from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.streams import Raw, identity
from tests.support.waiting import wait_until

_BATCH = 2048
_FIRST_IDS = itertools.count(1, 1 << 20)
_STACK = ("train.py:40 in main", "data.py:31 in read_shard")
_PACE = pb.Pace(seconds=2, working_seconds=1, operations=10, signature=1)


class RawJob:
    def __init__(
        self, server, name, dp, tp, host="node-{}", dims=("dp", "tp"), lane="", is_applied=True
    ):
        self.server, self.name, self.dp, self.tp, self.size = server, name, dp, tp, dp * tp
        self.host, self.dims, self.lane = host, dims, lane
        self.generation = None
        self.culprit = None
        self.stack = []
        self._moved_at = time.monotonic()
        self._raw = Raw(server)
        self._first_id, self._granted = next(_FIRST_IDS), 0
        self._has_ended = threading.Event()
        self._is_quiet = False
        self._mesh = Mesh(name, (Dim(dims[0], -1, lane=lane), Dim(dims[1], tp, lane=lane)))
        if is_applied:
            server.apply(self._mesh)
        threading.Thread(target=self._answer, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._has_ended.set()
        self._raw.__exit__()

    def send(self, ranks, body):
        """`body(rank)` gives the fields of each rank's message."""
        messages = [pb.WorkerMessage(worker=self._first_id + rank, **body(rank)) for rank in ranks]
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
        self.send(range(self.size), lambda _: self._progress(pace=_PACE))
        return self

    def define_mesh(self):
        """As `get_mesh` does with a shape."""
        mesh = pb.MeshRequest(request=2, name=self.name, definition=codec.write_mesh(self._mesh))
        self.send(range(self.size), lambda _: {"mesh": mesh})
        return self

    def show_mesh(self, mesh):
        """As a script does that is only watched, and has made a DeviceMesh."""
        listed = codec.write_mesh(replace(mesh, ranks=Ranks.of(range(self.size))))
        self.send([0], lambda _: self._progress(pace=_PACE, meshes=[listed]))
        return self

    def fall_quiet(self):
        self._is_quiet, self.stack, self._moved_at = True, _STACK, time.monotonic()
        self.send(range(self.size), lambda _: self._progress(pace=_PACE))
        threading.Thread(target=self._stay_quiet, daemon=True).start()

    def _stay_quiet(self):
        while not self._has_ended.wait(0.5):
            fields = {"pace": pb.Pace(seconds=0.5), "still_seconds": self._still_seconds()}
            self.send(range(self.size), lambda _, fields=fields: self._progress(**fields))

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

    def hang(self, culprit, stack=_STACK, ranks=None, seconds_ago=0):
        """Its peers along tp wait for `culprit`, and all other ranks for one of those along dp.

        If `ranks` are given, only those say so.
        """
        self.culprit, self.stack, self._moved_at = culprit, stack, time.monotonic() - seconds_ago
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
        progress = pb.Progress(generation=self.generation, has_operated=self._is_quiet, **fields)
        return {"progress": progress}

    def _still_seconds(self):
        is_still = self._is_quiet or self.culprit is not None
        return 1 + time.monotonic() - self._moved_at if is_still else 0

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
                    rank, probe = message.worker - self._first_id, message.probe
                    stack = self.stack if probe.stack else []
                    answer = self._progress(
                        probe=probe.id,
                        positions=self._positions(rank),
                        stack=stack,
                        user_frame=stack[-1] if stack else "",
                        still_seconds=self._still_seconds(),
                    )
                    self._raw.send(pb.WorkerMessage(worker=message.worker, **answer))
