"""A job on a real coordinator, whose scripted workers hang, crash and move on when told."""

import queue
import random
import threading
import time

import grpc

from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.server.core.watching.programs import Call, Run
from tests.support.waiting import wait_until

STACK = ("train.py:84 in main", "data.py:31 in read_shard")
_STEP = {r: [Call((r // 2 * 2, r // 2 * 2 + 1)), Call((r % 2, r % 2 + 2))] for r in range(4)}


class ScriptedJob:
    """Four ranks in a 2x2 mesh, on one stream. A context manager, which joins."""

    def __init__(self, address, job="job-42"):
        self.blames = []
        self._address = address
        self._claims = [m.Claim(job, rank, 4, f"node-{rank}", 100 + rank) for rank in range(4)]
        self._first_id = random.SystemRandom().getrandbits(60)
        self._joined = {}
        self._epoch = 0
        self._run, self._since = Run(_STEP), 0.0

    def __enter__(self):
        self._connect(self._address, join=m.Join(1))
        wait_until(lambda: len(self._joined) == 4)
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self._channel.close()

    def reconnect(self, address):
        self.__exit__()
        self._connect(address, generation=self._joined[0].generation, generation_number=1)
        for rank in self._run.blocked:
            self._report(rank)

    def stall(self, culprit):
        self._run, self._since = Run({**_STEP, culprit: []}), time.monotonic()
        for rank in self._run.blocked:
            self._report(rank)

    def move_on(self):
        blocked, self._run, self._since = self._run.blocked, Run(_STEP), time.monotonic()
        for rank in blocked:
            self.send(rank, m.Progress(self._joined[rank].generation))

    def leave(self):
        for rank in range(4):
            self.send(rank, m.Goodbye())

    def send(self, rank, message):
        batch = pb.WorkerBatch()
        wire.write_from_worker(self._first_id + rank, message, batch.messages.add())
        self._outbox.put(batch)

    def _connect(self, address, **fields):
        self._outbox = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._epoch += 1
        for claim in self._claims:
            self.send(claim.rank, m.Hello(self._epoch, claim, watched=True, **fields))
        call = CoordinatorStub(self._channel).Work(iter(self._outbox.get, None))
        threading.Thread(target=self._listen, args=(call,), daemon=True).start()

    def _listen(self, call):
        try:
            for envelope in (envelope for batch in call for envelope in batch.messages):
                rank, message = envelope.worker - self._first_id, wire.read_to_worker(envelope)
                if isinstance(message, m.Joined):
                    self._joined[rank] = message
                elif isinstance(message, m.Probe):
                    self._report(rank, probe=message.id, stack=STACK * message.stack)
                elif isinstance(message, m.Blame):
                    self.blames.append(rank)
        except grpc.RpcError:
            pass

    def _report(self, rank, **fields):
        still = time.monotonic() - self._since
        fields |= {"positions": self._run.positions(rank, still), "still_seconds": still}
        self.send(rank, m.Progress(self._joined[rank].generation, **fields))
