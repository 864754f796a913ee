"""Well-formed messages of random kinds and sizes, up to the limits."""

from __future__ import annotations

import random
from collections.abc import Callable

from meshkeeper_proto import limits
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb

SMALL_WORLD = 8


class Dice:
    """Makes the parts of one message, with about as many pieces in all as fit the limit.

    A sender that knows its generation keeps to lists that fit its world, and that have its rank.
    """

    def __init__(
        self, chance: random.Random, world: int, rank: int = 0, generation: str = ""
    ) -> None:
        self.chance, self.world, self.rank, self.generation = chance, world, rank, generation
        self._pieces_left = 2 * limits.MAX_WORLD_SIZE

    def up_to(self, most: int) -> int:
        """Every order of magnitude is as likely as the next, and the limit itself comes often."""
        return most if self.chance.random() < 0.15 else int(most ** self.chance.random())

    def pieces(self, most: int) -> range:
        count = max(1, min(self.up_to(most), self._pieces_left))
        self._pieces_left -= count
        return range(count)

    def text(self, most: int) -> str:
        return self.chance.choice("a\n€") * self.up_to(most)

    def ranks(self) -> pb.RankList:
        size = max(
            self.rank + 2, self.up_to(self.world if self.generation else limits.MAX_WORLD_SIZE)
        )
        size = min(size, self.world) if self.generation else size
        match self.chance.choice(("own", "range", "transposed", "tangled", "shuffled")):
            case "own":
                blocks = [
                    pb.RankBlock(start=self.rank, counts=[self.up_to(SMALL_WORLD)], strides=[1])
                ]
            case "range":
                blocks = [pb.RankBlock(counts=[size], strides=[1])]
            case "transposed":
                blocks = [pb.RankBlock(counts=[2, size // 2], strides=[1, 2])]
            case "tangled":
                blocks = [
                    pb.RankBlock(
                        start=self.rank % 20,
                        counts=[max(1, size // 20 - 1), 3, 3],
                        strides=[20, 2, 3],
                    )
                ]
            case _:
                starts = list({self.rank, *self.pieces(size)})
                self.chance.shuffle(starts)
                blocks = [pb.RankBlock(start=start) for start in starts]
        return pb.RankList(blocks=blocks)

    def identities(self, most: int) -> list[pb.Identity]:
        ranks = self.ranks()
        count = min(self.up_to(most), limits.MAX_MESSAGE_BYTES // (ranks.ByteSize() + 32))
        if self.generation:
            count = min(count, limits.MAX_RANKS_PER_MESSAGE // codec.count_listed(ranks))
        return [pb.Identity(ranks=ranks, backend="gloo", lane=str(at)) for at in range(count)]

    def report(self) -> pb.Report:
        identities = self.identities(limits.MAX_GROUPS_PER_WORKER)
        phase = self.chance.choice((pb.PHASE_LIVE, pb.PHASE_BUILDING, pb.PHASE_FAILED))
        states = [pb.GroupState(identity=each, consumed=1, phase=phase) for each in identities]
        return pb.Report(groups=states, standing=True)

    def mesh(self, name: str) -> pb.Mesh:
        dims = [pb.Dim(name=f"d{at}", size=1) for at in range(self.up_to(limits.MAX_DIMS) - 1)]
        return pb.Mesh(name=name, dims=[pb.Dim(name="dp", size=-1), *dims], ranks=self.ranks())

    def batch(self, **body: object) -> pb.WorkerBatch:
        return pb.WorkerBatch(messages=[pb.WorkerMessage(worker=self.rank + 1, **body)])


def _acquire(dice: Dice, job: str) -> pb.WorkerBatch:
    wants = [pb.Want(identity=each) for each in dice.identities(limits.MAX_GROUPS_PER_REQUEST)]
    return dice.batch(acquire=pb.Acquire(request=2, wants=wants, site=dice.text(1 << 20)))


def _hello(dice: Dice, job: str) -> pb.WorkerBatch:
    if dice.generation:  # It returns, with all that it holds.
        hello = pb.Hello(epoch=2, job=job, rank=dice.rank, world_size=dice.world)
        hello.generation, hello.generation_number = dice.generation, 1
        hello.report.CopyFrom(dice.report())
        return dice.batch(hello=hello)
    hello = pb.Hello(epoch=1, job=job, world_size=dice.up_to(limits.MAX_WORLD_SIZE))
    hello.host, hello.generation, hello.generation_number = dice.text(1 << 20), "made-up", 1
    hello.report.CopyFrom(dice.report())
    return pb.WorkerBatch(messages=[pb.WorkerMessage(worker=SMALL_WORLD + 1, hello=hello)])


def _crash(dice: Dice, job: str) -> pb.WorkerBatch:
    stack = [dice.text(16)] * len(dice.pieces(1 << 19))
    return dice.batch(crash=pb.Crash(exception=dice.text(1 << 23), stack=stack))


def _progress(dice: Dice, job: str) -> pb.WorkerBatch:
    operations = [pb.Operation(kind="all_reduce", number=1, site=dice.text(300))]
    operations *= dice.up_to(limits.MAX_PENDING_OPERATIONS)
    positions = [
        pb.Position(name=str(at), members=dice.ranks(), pending=operations, pending_seconds=1)
        for at in range(dice.up_to(limits.MAX_POSITIONS))
    ]
    return dice.batch(progress=pb.Progress(generation=dice.generation, positions=positions))


def _link(dice: Dice, job: str) -> pb.WorkerBatch:
    theirs = list(range(dice.up_to(limits.MAX_LINK_MEMBERS - 1)))
    dice.chance.shuffle(theirs)
    sides = [
        pb.LinkSide(job=job, ranks={"blocks": [{"start": dice.rank}]}),
        pb.LinkSide(job="other", ranks={"blocks": [{"start": rank} for rank in theirs]}),
    ]
    definition = pb.LinkDefinition(name=f"link-{dice.rank}", sides=sides, backend="gloo")
    asking = pb.LinkState(definition=definition, request=1, phase=pb.LINK_PHASE_ASKING)
    return dice.batch(link=asking)


def _many(dice: Dice, job: str) -> pb.WorkerBatch:
    return pb.WorkerBatch(
        messages=[dice.batch(report={"hits": 1}).messages[0]] * dice.up_to(1 << 17)
    )


def _bundle(dice: Dice, job: str) -> pb.WorkerBatch:
    """Each shift takes a byte or two, and may name a new group."""
    others = range(1, 1 + dice.up_to(limits.MAX_BUNDLE_WORKERS - 1))
    ranks = pb.RankList(blocks=[{"counts": [dice.up_to(dice.world // 2)], "strides": [1]}])
    lanes = range(dice.up_to(limits.MAX_BUNDLE_BYTES // (40 + len(others))))
    held = (pb.Identity(ranks=ranks, backend="gloo", lane=f"{dice.rank}-{at}") for at in lanes)
    states = [pb.GroupState(identity=each, consumed=1, phase=pb.PHASE_LIVE) for each in held]
    shifts = [rank for rank in others for _ in lanes]
    said = pb.WorkerMessage(worker=1, report=pb.Report(groups=states))
    said.others.CopyFrom(pb.Others(workers=[rank + 1 for rank in others], shifts=shifts))
    return pb.WorkerBatch(messages=[said])


def _meshes(dice: Dice, job: str) -> pb.ApplyRequest:
    separator = dice.chance.choice("/-")  # Of one job, or each of its own.
    names = (f"{job}{separator}{at}" for at in range(dice.up_to(limits.MAX_MESHES_PER_APPLY)))
    return pb.ApplyRequest(meshes=map(dice.mesh, names))


KINDS: dict[str, Callable[[Dice, str], pb.WorkerBatch | pb.ApplyRequest]] = {
    "requests for groups": _acquire,
    "requests for meshes": lambda dice, job: dice.batch(
        mesh=pb.MeshRequest(request=2, name=job, definition=dice.mesh(job))
    ),
    "reports": lambda dice, job: dice.batch(report=dice.report()),
    "Hellos": _hello,
    "exceptions": _crash,
    "reports of progress": _progress,
    "requests for links": _link,
    "batches of many messages": _many,
    "bundles": _bundle,
    "applies": _meshes,
}
