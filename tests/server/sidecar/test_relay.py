"""What crosses a sidecar, seen from both ends of the wire."""

import asyncio
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.transport.dialing import ERROR_METADATA, LEADER_METADATA
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1 import meshkeeper_pb2_grpc as rpc
from meshkeeper_server.sidecar import relay as relays
from tests.support.streams import Raw, identity
from tests.support.waiting import wait_until


class Upstream(rpc.CoordinatorServicer):
    """Records each Work stream, and answers as a test tells it to."""

    def __init__(self):
        self.batches = []
        self.tokens = []
        self.ended = 0
        self.refusal = None
        self._answers = None
        self.server = grpc.server(ThreadPoolExecutor(8))
        rpc.add_CoordinatorServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Work(self, requests, context):
        self.tokens.append(dict(context.invocation_metadata()).get("authorization"))
        if self.refusal:
            code, details, metadata = self.refusal
            context.set_trailing_metadata(metadata)
            context.abort(code, details)
        context.send_initial_metadata(())
        answers = self._answers = queue.Queue()
        threading.Thread(target=self._record, args=(requests, answers), daemon=True).start()
        return iter(answers.get, None)

    def _record(self, requests, answers):
        try:
            for batch in requests:
                self.batches.append(batch)
        except grpc.RpcError:
            pass
        self.ended += 1
        answers.put(None)

    def answer(self, *texts):
        self._answers.put(pb.CoordinatorBatch(messages=[waiting(*text) for text in texts]))

    @property
    def messages(self):
        return [message for batch in self.batches for message in batch.messages]

    def receive(self, count):
        wait_until(lambda: len(self.messages) >= count)

    @property
    def goodbyes(self):
        return [(m.worker, m.goodbye.died) for m in self.messages if m.HasField("goodbye")]


class Local:
    """One Work stream on a sidecar's socket."""

    def __init__(self, sidecar, *messages):
        self.channel = grpc.insecure_channel(
            sidecar.address, [("grpc.use_local_subchannel_pool", 1)]
        )
        self._requests = queue.Queue()
        self.call = rpc.CoordinatorStub(self.channel).Work(iter(self._requests.get, None), 120)
        self.send(*messages)

    def send(self, *messages):
        self._requests.put(pb.WorkerBatch(messages=messages))

    def finish(self):
        self._requests.put(None)

    def read(self):
        return [(m.worker, m.waiting.explanation) for m in next(self.call).messages]

    def error(self):
        with pytest.raises(grpc.RpcError) as raised:
            list(self.call)
        return raised.value


def hello(worker, epoch=1):
    return pb.WorkerMessage(worker=worker, hello=pb.Hello(epoch=epoch))


def goodbye(worker):
    return pb.WorkerMessage(worker=worker, goodbye=pb.Goodbye())


def waiting(worker, text):
    return pb.CoordinatorMessage(worker=worker, waiting=pb.Waiting(explanation=text))


@pytest.fixture
def upstream():
    one = Upstream()
    yield one
    one.server.stop(0)


def test_workers_share_one_stream_and_get_only_their_own_answers(upstream, sidecar):
    relay = sidecar(upstream.address, {"MESHKEEPER_TOKEN": "secret"})
    first, second = Local(relay, hello(1)), Local(relay, hello(2), hello(3))
    upstream.receive(3)
    upstream.answer((2, "b"), (9, "for nobody"), (1, "a"), (3, "c"))
    assert first.read() == [(1, "a")]
    assert second.read() == [(2, "b"), (3, "c")]
    assert upstream.tokens == ["Bearer secret"]
    assert relay.metric("meshkeeper_sidecar_workers") == 3


def test_a_real_coordinator_answers_each_worker_of_a_sidecar(server, sidecar):
    with Raw(sidecar(server.address)).join("job", 256) as raw:
        pairs = [pb.Want(identity=identity((rank % 128, [2], [128]))) for rank in range(256)]
        asked = (pb.Acquire(request=2, wants=[want]) for want in pairs)
        raw.send(*(pb.WorkerMessage(worker=at + 1, acquire=one) for at, one in enumerate(asked)))
        tags = {(answer := raw.read()).worker: answer.grants.grants[0].tag for _ in pairs}
    assert tags == {at + 1: codec.read_identity(w.identity).key for at, w in enumerate(pairs)}


@pytest.mark.parametrize(("world_size", "pauses"), [(8, []), (2000, [0.01]), (131_072, [0.05])])
def test_in_a_large_job_a_message_waits_for_the_node_s_others(monkeypatch, world_size, pauses):
    async def story():
        line, paused = relays._Upstream(), []

        async def pause(seconds):
            paused.append(seconds)
            line.send([hello(2)], relays._Queue())

        monkeypatch.setattr(relays.asyncio, "sleep", pause)
        line.send([pb.WorkerMessage(worker=1, hello={"world_size": world_size})], relays._Queue())
        assert len(await line.next_batch()) == 1 + len(pauses)
        assert paused == pytest.approx(pauses)

    asyncio.run(story())


def test_a_burst_arrives_in_order_and_in_fewer_batches(upstream, sidecar):
    relay = sidecar(upstream.address)
    streams = {worker: Local(relay, hello(worker)) for worker in range(8)}
    for request in range(100):
        for worker, stream in streams.items():
            stream.send(pb.WorkerMessage(worker=worker, inquire=pb.Inquire(request=request)))
    upstream.receive(808)
    for worker in streams:
        requests = [m.inquire.request for m in upstream.messages if m.worker == worker]
        assert requests[1:] == list(range(100))
    assert len(upstream.batches) < 808


def test_behind_a_slow_coordinator_only_progress_is_dropped():
    async def story():
        line = relays._Upstream()
        progress = pb.WorkerMessage(worker=1, progress=pb.Progress(probe=7))
        long = pb.WorkerMessage(worker=1, mesh=pb.MeshRequest(site="x" * (relays.BATCH_BYTES // 2)))
        line.send([progress, long, progress, goodbye(1)], relays._Queue())
        assert await line.next_batch() == [progress, long, goodbye(1)]

    asyncio.run(story())


def test_large_messages_are_not_merged_past_what_the_coordinator_takes(upstream, sidecar):
    # This upstream has gRPC's own limit of 4 MiB.
    stream = Local(sidecar(upstream.address), hello(1))
    for _ in range(4):
        stream.send(pb.WorkerMessage(worker=1, mesh=pb.MeshRequest(site="x" * 3_000_000)))
    upstream.receive(5)
    assert len(upstream.tokens) == 1
    assert stream.call.is_active()


def test_only_a_worker_that_vanishes_is_reported_dead(upstream, sidecar):
    relay = sidecar(upstream.address)
    polite, dying, staying = (Local(relay, hello(worker)) for worker in (1, 2, 3))
    upstream.receive(3)
    polite.send(goodbye(1))
    polite.finish()
    assert list(polite.call) == []
    dying.channel.close()
    upstream.receive(5)
    assert upstream.goodbyes == [(1, False), (2, True)]
    assert staying.call.is_active()


def test_a_worker_that_moved_to_a_new_stream_is_not_dead(upstream, sidecar):
    relay = sidecar(upstream.address)
    new = Local(relay, hello(1, epoch=2))
    upstream.receive(1)
    old = Local(relay, hello(1, epoch=1), hello(2))
    upstream.receive(3)
    old.channel.close()
    upstream.receive(4)
    assert upstream.goodbyes == [(2, True)]
    upstream.answer((1, "still here"))
    assert new.read() == [(1, "still here")]


def test_stopping_reports_no_live_worker_dead_and_loses_no_goodbye(upstream, sidecar):
    relay = sidecar(upstream.address)
    staying, leaving, dying = (Local(relay, hello(worker)) for worker in (1, 2, 3))
    upstream.receive(3)
    leaving.send(goodbye(2))
    for stream in (leaving, dying):
        stream.finish()
        list(stream.call)
    relay.process.send_signal(signal.SIGTERM)
    assert staying.error().code() == grpc.StatusCode.UNAVAILABLE
    assert relay.process.wait(30) == 0
    wait_until(lambda: upstream.ended)
    assert upstream.goodbyes == [(2, False), (3, True)]
    assert not relay.path.exists()


def test_without_a_coordinator_workers_hear_why_and_the_probes_still_pass(upstream, sidecar):
    relay = sidecar(upstream.address)
    stream = Local(relay, hello(1))
    upstream.receive(1)
    upstream.server.stop(0).wait()
    for error in (stream.error(), Local(relay, hello(1, epoch=2)).error()):
        assert error.code() == grpc.StatusCode.UNAVAILABLE
        assert upstream.address in error.details()
    assert relay.get("/readyz")
    assert relay.get("/healthz")


def test_the_sidecar_follows_the_leader_and_keeps_its_address_to_itself(upstream, sidecar):
    standby = Upstream()
    standby.refusal = (grpc.StatusCode.UNAVAILABLE, "no", [(LEADER_METADATA, upstream.address)])
    try:
        relay = sidecar(standby.address)
        wait_until(lambda: upstream.tokens)
        stream = Local(relay, hello(1))
        upstream.receive(1)
        upstream.server.stop(0).wait()
        for error in (stream.error(), *(Local(relay, hello(1)).error() for _ in range(2))):
            assert LEADER_METADATA not in dict(error.trailing_metadata())
    finally:
        standby.server.stop(0)


def test_a_refusal_is_passed_on_and_tried_again_only_for_a_worker(upstream, sidecar):
    upstream.refusal = (grpc.StatusCode.UNAUTHENTICATED, "unknown token", [])
    relay = sidecar(upstream.address)
    wait_until(lambda: "unknown token" in relay.log.read_text())
    for _ in range(20):
        error = Local(relay, hello(1)).error()
        assert error.code() == grpc.StatusCode.UNAUTHENTICATED
        assert "unknown token" in error.details()
        assert dict(error.trailing_metadata())[ERROR_METADATA] == "AccessDeniedError"
    assert len(upstream.tokens) <= 21
    upstream.refusal = None
    stream = Local(relay, hello(1))
    upstream.receive(1)
    assert stream.call.is_active()


def test_a_worker_that_stops_reading_costs_a_reconnect_and_no_death(upstream, sidecar):
    relay = sidecar(upstream.address)
    deaf, other = Local(relay, hello(1)), Local(relay, hello(2))
    upstream.receive(2)
    for _ in range(100):
        upstream.answer((1, "x" * 1_000_000))
    assert "stopped reading" in other.error().details()
    wait_until(lambda: len(upstream.tokens) == 2)
    again = Local(relay, hello(2, epoch=2))
    upstream.receive(3)
    upstream.answer((2, "back"))
    assert again.read() == [(2, "back")]
    assert deaf.error().code() == grpc.StatusCode.UNAVAILABLE
    assert upstream.goodbyes == []


def test_a_malformed_message_ends_only_its_own_stream(upstream, sidecar):
    relay = sidecar(upstream.address)
    good = Local(relay, hello(1))
    upstream.receive(1)
    work = good.channel.stream_stream("/meshkeeper.v1.Coordinator/Work")
    assert work(iter([b"\xff\xff"]), 30).code() == grpc.StatusCode.INVALID_ARGUMENT
    upstream.answer((1, "fine"))
    assert good.read() == [(1, "fine")]
