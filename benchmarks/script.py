"""What simulated ranks say and must hear, recorded from the client's own `Session`.

Recording beforehand leaves the load generator little more to do than to move bytes.
"""

from __future__ import annotations

import functools
import math
import random
from dataclasses import dataclass

from meshkeeper._protocol.session import Session
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Dim, Mesh, MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

JOB = "huge"
MESH = Mesh(JOB, (Dim("pp", 16), Dim("dp", -1), Dim("cp", 2), Dim("tp", 8)))
SMALLEST_WORLD = 16 * 2 * 8
GENERATION = "?" * 16
"""Stands in for the generation's id, which is as long."""

_STORE = "10.0.0.1:29500"
_SITE = "train.py:88"


@dataclass(frozen=True, slots=True)
class Wiring:
    """By default, each node has a sidecar."""

    ranks_per_stream: int = 8
    streams_per_connection: int = 1

    def connections(self, world_size: int) -> int:
        return math.ceil(world_size / self.ranks_per_stream / self.streams_per_connection)


@dataclass(frozen=True, slots=True)
class Step:
    """A batch that a node sends, and all that it must hear before it goes on."""

    says: bytes
    hears: bytes
    """A batch with one message for each worker. Grants may really come in several."""
    answers: int


@dataclass(frozen=True, slots=True)
class Script:
    """The steps of each node."""

    join: list[list[Step]]
    reconnect: list[list[Step]]
    groups: int
    """How many are live afterwards, the default group included."""


def count_answers(batch: pb.CoordinatorBatch) -> int:
    return sum([len(message.grants.grants) or 1 for message in batch.messages])


@functools.lru_cache(maxsize=1)
def record(world_size: int, wiring: Wiring) -> Script:
    ranks_per_stream = wiring.ranks_per_stream
    fitted, ids = MESH.fit(world_size), random.Random(0)
    identify = functools.cache(lambda ranks: Identity(ranks, "nccl"))
    default = identify(Ranks.of(range(world_size)))
    joins, reconnects = [], []
    for first in range(0, world_size, ranks_per_stream):
        host = f"trainer-{first // ranks_per_stream}.trainer.training.svc.cluster.local"
        node = _Node(
            [
                Session(ids.getrandbits(64), m.Claim(JOB, rank, world_size, host, 100 + rank % 8))
                for rank in range(first, min(first + ranks_per_stream, world_size))
            ]
        )
        groups = [
            [identify(ranks) for _, ranks in fitted.groups_of(session.claim.rank)]
            for session in node.sessions
        ]
        joins.append([node.join(), node.get_mesh(default, groups), node.confirm()])
        reconnects.append([node.reconnect()])
    return Script(joins, reconnects, identify.cache_info().currsize)


def relaunched(nodes: list[list[Step]], generation: int) -> list[list[Step]]:
    """The same join by other workers, who form a later generation."""

    def again(step: Step) -> Step:
        says = pb.WorkerBatch.FromString(step.says)
        hears = pb.CoordinatorBatch.FromString(step.hears)
        for message in [*says.messages, *hears.messages]:
            message.worker ^= generation
        for message in hears.messages:
            if message.HasField("joined"):
                message.joined.number = generation
        return Step(says.SerializeToString(), hears.SerializeToString(), step.answers)

    return [[again(step) for step in steps] for steps in nodes]


class _Node:
    """Takes its sessions through what `get_mesh` does, and gives them the right answers."""

    def __init__(self, sessions: list[Session]) -> None:
        self.sessions = sessions
        self._says, self._hears = pb.WorkerBatch(), pb.CoordinatorBatch()

    def join(self) -> Step:
        for session in self.sessions:
            session.connected()
            call = session.join(_STORE if session.claim.rank == 0 else "", "")
            seat = session.claim.rank, session.claim.world_size
            self._answer(session, m.Joined(call.id, GENERATION, 1, _STORE, False, *seat))
            session.finish(call)
        return self._step()

    def get_mesh(self, default: Identity, groups: list[list[Identity]]) -> Step:
        for session, identities in zip(self.sessions, groups, strict=True):
            session.stand(default)
            call = session.ask_mesh(JOB, MESH, _SITE, identities)
            grants = tuple(m.Grant(identity.key, identity.key, 0) for identity in identities)
            self._answer(session, m.Grants(call.id, grants))
        return self._step()

    def confirm(self) -> Step:
        for session in self.sessions:
            assert session.call
            while session.call.granted:
                session.set_phase(session.call.granted.popleft()[0], m.Phase.LIVE)
            session.finish(session.call)
        return self._acknowledged()

    def reconnect(self) -> Step:
        for session in self.sessions:
            session.disconnected()
            session.connected()
        return self._acknowledged()

    def _acknowledged(self) -> Step:
        """A report gets no answer. One more request behind it shows when it has been handled."""
        for session in self.sessions:
            self._take(session)
        session = self.sessions[0]
        call = session.ask_mesh(JOB, MESH, _SITE)
        self._answer(session, m.MeshReply(call.id, MeshVersion(MESH, 1, applied=False)))
        session.finish(call)
        return self._step()

    def _answer(self, session: Session, answer: m.ToWorker) -> None:
        self._take(session)
        wire.write_to_worker(session.worker_id, answer, self._hears.messages.add())
        session.receive(answer)

    def _take(self, session: Session) -> None:
        for message in session.take_outbox():
            wire.write_from_worker(session.worker_id, message, self._says.messages.add())

    def _step(self) -> Step:
        says, hears = self._says, self._hears
        self._says, self._hears = pb.WorkerBatch(), pb.CoordinatorBatch()
        return Step(says.SerializeToString(), hears.SerializeToString(), count_answers(hears))
