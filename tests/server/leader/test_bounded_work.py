"""No job's messages hold up another job. These count work, and never time it."""

import asyncio
import difflib
import gc
import itertools
import random
import sys
import threading
from collections import Counter

import pytest

from meshkeeper_proto.errors import MeshNotFoundError
from meshkeeper_proto.limits import MAX_WORLD_SIZE
from meshkeeper_proto.model import identity as identities
from meshkeeper_proto.model import ranks as rank_lists
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol.reader import QUICK_RANKS, CostlyMessage, WorkerReader
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.catalog import names
from meshkeeper_server.core.coordinator import Coordinator
from meshkeeper_server.core.state import Timing
from meshkeeper_server.leader import fairness
from meshkeeper_server.leader.intake import Intake
from meshkeeper_server.leader.streams import Pacer, WorkStream
from tests.server.core.story import Story, mesh
from tests.support.streams import identity

HALF = MAX_WORLD_SIZE // 2
TRANSPOSED = [(0, [2, HALF], [1, 2])]
# Its axes don't nest, so only expanding it can show that no rank repeats.
TANGLED = [(0, [1000, 3, 3], [20, 2, 3])]


@pytest.fixture
def work(monkeypatch):
    """The ranks that were expanded and hashed, by whether the event loop's thread did it."""
    done = Counter()

    def count(owner, name, size):
        original = getattr(owner, name)

        def counted(argument):
            on_loop = threading.current_thread() is threading.main_thread()
            done["on the loop" if on_loop else "beside it"] += size(argument)
            return original(argument)

        monkeypatch.setattr(owner, name, counted)

    count(rank_lists, "_expand", rank_lists.count_ranks)
    count(identities.Identity, "__post_init__", lambda made: made.ranks.size)
    return done


class Door:
    """The real intake and core, with streams whose answers are kept."""

    def __init__(self):
        self.core = Coordinator([], 0.0, Timing())
        self.intake = Intake(self.core, lambda: 0.0, lambda: None)
        self.failures = []

    def stream(self):
        async def write(batch):
            self.failures += [m.failure.error.message for m in batch.messages]

        return WorkStream(None, write)

    async def send(self, stream, *messages):
        await self.intake.receive(stream, pb.WorkerBatch(messages=messages).SerializeToString())
        self.core.take_effects()
        await stream.flush()

    async def join(self, job, size):
        stream = self.stream()
        await self.send(stream, *(hello(job, rank, size) for rank in range(size)))
        return stream


def hello(job, rank=0, size=1, worker=None, **fields):
    said = pb.Hello(epoch=1, job=job, rank=rank, world_size=size, join=pb.Join(request=1), **fields)
    return pb.WorkerMessage(worker=worker or rank + 1, hello=said)


def acquire(blocks, lanes, worker=1):
    wants = [pb.Want(identity=identity(*blocks, lane=str(lane))) for lane in lanes]
    return pb.WorkerMessage(worker=worker, acquire=pb.Acquire(request=2, wants=wants))


def test_misspelt_names_are_compared_with_few_others_and_once(monkeypatch):
    story = Story()
    for start in range(0, 10_000, 1000):
        story.apply(*(mesh(f"sweep-{at}/layout", dp=2) for at in range(start, start + 1000)))
    compared = []

    def counted(name, known, original=difflib.get_close_matches, **options):
        compared.append(len(known))
        return original(name, known, **options)

    monkeypatch.setattr(difflib, "get_close_matches", counted)
    for _ in range(32):
        with pytest.raises(MeshNotFoundError, match="Did you mean sweep-7342/layout"):
            story.core.mesh("sweep-7342/layuot")
    assert len(compared) == 1
    assert compared[0] <= 32


def test_a_typo_is_found_at_either_end_of_a_name():
    known = [f"job-{number}/experts" for number in range(500)]
    for typo in ("jbo-321/experts", "job-321/expert", "job_321/experts"):
        assert names.nearest(typo, known)[0] == "job-321/experts"


def test_huge_lists_cost_nothing_unless_the_job_is_that_large(work):
    async def story(door):
        huge = acquire(TRANSPOSED, range(32))
        assert huge.ByteSize() < 1100
        await door.send(door.stream(), huge)
        await door.send(await door.join("small", 1), huge)
        held = [pb.GroupState(identity=w.identity, phase=pb.PHASE_LIVE) for w in huge.acquire.wants]
        claim = hello("made-up", 0, MAX_WORLD_SIZE, generation="x", report=pb.Report(groups=held))
        await door.send(door.stream(), claim, huge)
        unjoined, too_small = door.failures
        assert "must say Hello" in unjoined
        assert f"{MAX_WORLD_SIZE} ranks doesn't fit a world of 1" in too_small

    asyncio.run(story(Door()))
    assert not work


def test_a_large_jobs_tag_is_derived_once_and_beside_the_loop(work):
    async def story(door):
        stream = await door.join("large", 20_000)
        await door.send(stream, *(acquire(TANGLED, [0], worker) for worker in (1, 3, 4)))
        assert door.failures == []
        [group] = door.core.active["large"].generation.groups.values()
        assert sorted(group.waiting) == [0, 2, 3]

    asyncio.run(story(Door()))
    # It is spelled out to be checked, to be hashed and to be searched, and it is hashed.
    assert work == {"beside it": 4 * 9000}


@pytest.mark.parametrize("phase", [pb.PHASE_LIVE, pb.PHASE_FAILED])
def test_a_report_of_many_irregular_lists_spells_none_out_on_the_loop(work, phase):
    async def story(door):
        stream = await door.join("large", 8000)
        held = (identity((0, [count, 3, 3], [20, 2, 3])) for count in range(100, 200))
        states = [pb.GroupState(identity=each, consumed=1, phase=phase) for each in held]
        await door.send(stream, pb.WorkerMessage(worker=1, report=pb.Report(groups=states)))
        assert (door.failures, len(door.core.active["large"].generation.groups)) == ([], 100)

    asyncio.run(story(Door()))
    assert list(work) == ["beside it"]


def shuffled(size):
    return codec.write_ranks(rank_lists.Ranks.of(random.Random(0).sample(range(size), size)))


def many_small_lists():
    lists = (identity((at, [200, 3, 3], [20, 2, 3])).ranks for at in range(40))
    return {"progress": pb.Progress(positions=[pb.Position(members=each) for each in lists])}


def a_shuffled_mesh():
    definition = pb.Mesh(name="job", dims=[pb.Dim(size=-1)], ranks=shuffled(4096))
    return {"mesh": pb.MeshRequest(request=2, name="job", definition=definition)}


def a_shuffled_link():
    sides = [pb.LinkSide(job="job"), pb.LinkSide(job="other", ranks=shuffled(4000))]
    definition = pb.LinkDefinition(name="weights", sides=sides, backend="gloo")
    return {"link": pb.LinkState(definition=definition, phase=pb.LINK_PHASE_ASKING)}


@pytest.mark.parametrize("body", [many_small_lists, a_shuffled_mesh, a_shuffled_link])
def test_a_short_message_that_is_slow_to_read_is_read_once_and_not_quickly(work, body):
    reader, message = WorkerReader(), pb.WorkerMessage(**body())
    with pytest.raises(CostlyMessage):
        reader.read(message, quickly=True)
    assert work["on the loop"] <= QUICK_RANKS
    assert reader.read(message) == reader.read(message, quickly=True) is not None


def test_a_refusal_from_the_reading_thread_leaves_nothing_in_the_log(caplog):
    async def story(door):
        listed = acquire([(rank * 7 % 100_000, [], []) for rank in range(100_000)], [0])
        await door.send(await door.join("small", 8), listed)
        assert door.failures

    asyncio.run(story(Door()))
    gc.collect()
    assert caplog.records == []


def test_a_long_list_is_not_expanded_for_a_small_job(work):
    async def story(door):
        listed = acquire([(rank * 7 % 100_000, [], []) for rank in range(100_000)], [0])
        await door.send(await door.join("small", 8), listed)
        assert door.failures == ["a list of 100000 ranks doesn't fit a world of 8"]

    asyncio.run(story(Door()))
    assert not work


def test_stored_meshes_are_not_expanded_by_a_new_leader(work):
    story = Story()
    for at, blocks in enumerate([TRANSPOSED] * 31 + [TANGLED]):
        listed = codec.read_ranks(identity(*blocks).ranks)
        story.apply(Mesh(f"job-42/{at}", (Dim("", -1),), listed))
    assert work["on the loop"] == 9000
    before, work["on the loop"] = story.job().record.meshes, 0
    story.restart()
    assert story.job().record.meshes == before
    assert work["on the loop"] == 0


def test_each_stream_has_a_limit_of_its_own_on_ranks(monkeypatch):
    monkeypatch.setattr(fairness, "_SLICE_SECONDS", 1e-5)
    monkeypatch.setattr(codec, "MAX_RANKS_PER_MESSAGE", 300)

    async def story(door):
        streams = [await door.join(job, 10) for job in ("one", "other")]
        batches = [
            [acquire([(0, [10], [1])], [f"{job}{at}"]) for at in range(count)]
            for job, count in (("one", 31), ("other", 30))
        ]
        await asyncio.gather(*(door.send(s, *b) for s, b in zip(streams, batches, strict=True)))
        [failure] = door.failures
        assert "310 ranks in all" in failure
        assert len(door.core.active["other"].generation.groups) == 30

    asyncio.run(story(Door()))


def test_a_small_job_does_not_queue_behind_a_burst():
    order, ticks = [], itertools.count()

    def steps(job):
        order.append(job)
        yield None

    async def story():
        queue = fairness.FairQueue(clock=lambda: next(ticks) / 1000)
        burst = [queue.run(lambda: "huge", steps("huge")) for _ in range(1000)]
        running = asyncio.gather(*burst)
        await asyncio.sleep(0)
        await queue.run(lambda: "small", steps("small"))
        assert queue.behind_by(0.5) == {"huge"}
        await running

    asyncio.run(story())
    assert len(order) == 1001
    assert order.index("small") < 10


def test_arrivals_are_taken_in_before_the_queue_goes_on(monkeypatch):
    """As in gRPC, a pass of the loop brings one message. Both clocks count work."""
    now, handled = 0.0, []
    monkeypatch.setattr(fairness.time, "thread_time", lambda: now)

    def steps():
        nonlocal now
        now += fairness._SLICE_SECONDS
        handled.append(now)
        yield None

    async def story():
        nonlocal now
        queue, arrived = fairness.FairQueue(clock=lambda: now), []
        for _ in range(200):
            now += 0.001
            arrived.append(asyncio.create_task(queue.run(lambda: "huge", steps())))
            await asyncio.sleep(0)
        assert 1 <= len(handled) <= 10
        await asyncio.gather(*arrived)

    asyncio.run(story())
    assert len(handled) == 200


def test_answers_to_a_job_that_is_behind_share_a_write():
    async def story():
        written, pacer = [], Pacer()

        async def write(batch):
            written.append(len(batch.messages))

        stream = WorkStream(None, write)

        async def answer(count, now, any_behind):
            for worker in range(count):
                stream.send((stream, worker, m.Waiting(1, "")))
                pacer.hold_back({stream: None}, now)
                pacer.on_tick(now, any_behind)
                await asyncio.sleep(0)

        await answer(7, now=0, any_behind=True)
        assert written == []
        await answer(1, now=60, any_behind=True)
        await answer(2, now=61, any_behind=True)
        await answer(1, now=61, any_behind=False)
        assert written == [8, 3]

    asyncio.run(story())


def test_a_mesh_s_grants_leave_together_while_its_job_is_behind():
    async def story(door):
        written, pacer, clock = [], Pacer(), itertools.count(0, 60)

        async def write(batch):
            written.append([message.WhichOneof("body") for message in batch.messages])

        async def hear(stream, message):
            now = next(clock)
            await door.intake.receive(
                stream, pb.WorkerBatch(messages=[message]).SerializeToString()
            )
            door.core.on_tick(now, behind={"job"})
            for effects in door.core.take_effects().values():
                for send in effects.sends:
                    send[0].send(send)
                    pacer.hold_back({send[0]: None}, now)
            pacer.on_tick(now + 30, any_behind=True)
            await asyncio.sleep(0)

        early, late = WorkStream(None, write), door.stream()
        await door.send(early, hello("job", 0, 2))
        await door.send(late, hello("job", 1, 2))
        for request, lane in enumerate("ab", 2):
            own, both = identity((0, [], []), lane=lane), identity((0, [2], [1]), lane=lane)
            asked = pb.Acquire(request=request, wants=[{"identity": own}, {"identity": both}])
            await hear(early, pb.WorkerMessage(worker=1, acquire=asked))
            assert written == []
            if lane == "a":
                await hear(late, acquire([(0, [2], [1])], lane, worker=2))
                assert written.pop() == ["grants", "grants"]
        await hear(early, pb.WorkerMessage(worker=1, inquire=pb.Inquire(request=3)))
        assert written == [["grants", "waiting"]]

    asyncio.run(story(Door()))


def test_a_cycle_is_sought_once_its_job_has_caught_up():
    story = Story()
    workers = story.join(2)
    story.core.on_tick(story.now, behind={"job-42"})
    for worker, lane in zip(workers, "ab", strict=True):
        asked = identities.Identity(rank_lists.Ranks.of([0, 1]), "gloo", lane=lane)
        story.core.on_message(worker.stream, worker.id, m.Acquire(9, ((asked, 0),)), story.now)
    story.now += 0.1
    story.core.on_tick(story.now, behind={"job-42"})
    story.core.take_effects()
    assert not story.job().history.error_counts
    story.wait(0.2)
    assert story.job().history.error_counts == {"GroupMismatchError": 2}


def test_a_worker_is_not_lost_while_its_jobs_messages_wait():
    story = Story()
    story.join(2)[1].disconnect()
    for _ in range(100):
        story.now += 0.1
        story.core.on_tick(story.now, behind={"job-42"})
    assert story.job().generation.seats[1].alive
    story.wait(3.2)
    assert not story.job().generation.seats[1].alive


def test_a_job_that_ends_is_freed_without_the_collector():
    story = Story()
    workers = [story.worker(rank, 2048) for rank in range(2048)]
    for worker in workers:
        worker.join()
    story.wait(0.3)
    gc.disable()
    try:
        for worker in workers:
            story.core.on_message(worker.stream, worker.id, m.Goodbye(), story.now)
        story.inboxes.clear()
        before = sys.getallocatedblocks()
        story.wait(0.3)
        freed = before - sys.getallocatedblocks()
    finally:
        gc.enable()
    assert story.core.worker_count == 0
    assert freed > 2 * len(workers)
