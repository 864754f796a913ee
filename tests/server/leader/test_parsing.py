"""A message that is parsed in pieces is the one that protobuf parses in one call."""

import random

import pytest
from google.protobuf.message import DecodeError

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.leader import parsing


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(parsing, "PIECE_BYTES", 24)


def random_batch(chance):
    def some(make):
        return [make() for _ in range(chance.choice((0, 1, 2, 9)))]

    def block():
        return pb.RankBlock(start=chance.randrange(1 << 19), counts=some(lambda: 300))

    def state():
        ranks = pb.RankList(blocks=some(block))
        return pb.GroupState(identity=pb.Identity(ranks=ranks, lane="€" * chance.randrange(20)))

    def message():
        body = chance.choice(
            (
                {"hello": pb.Hello(job="job", report=pb.Report(groups=some(state)))},
                {"crash": pb.Crash(stack=some(lambda: "frame" * 6))},
                {"progress": pb.Progress(still_seconds=0.5, stack=some(lambda: "frame"))},
            )
        )
        return pb.WorkerMessage(worker=chance.getrandbits(64), **body)

    return pb.WorkerBatch(messages=some(message))


def outcome(parse, data):
    try:
        message = parse(data)
    except DecodeError:
        return "refused"
    message.DiscardUnknownFields()
    return message.SerializeToString()


def test_whole_and_damaged_messages_give_protobufs_result():
    chance, seen = random.Random(0), set()
    for _ in range(300):
        data = random_batch(chance).SerializeToString()
        at = chance.randrange(len(data) + 1)
        for tried in (data, data[:at], data[:at] + chance.randbytes(1) + data[at + 1 :]):
            ours = outcome(lambda data: parsing.parse_in_pieces(pb.WorkerBatch, data)[0], tried)
            assert ours == outcome(pb.WorkerBatch.FromString, tried)
            seen.add(ours == "refused")
    assert seen == {True, False}


def test_the_long_fields_are_named():
    short, long = (pb.WorkerMessage(crash={"exception": "x" * size}) for size in (1, 100))
    data = pb.WorkerBatch(messages=[short, long, short]).SerializeToString()
    batch, [named] = parsing.parse_in_pieces(pb.WorkerBatch, data)
    assert named is batch.messages[1]


def test_a_huge_free_text_is_shortened_unread():
    text = "€" * 100_000
    sent = pb.Hello(host=text, job="job"), pb.Crash(exception=text, stack=["first", text, "last"])
    hello, crash = (parsing.parse_in_pieces(type(m), m.SerializeToString())[0] for m in sent)
    start = "€" * ((64 << 10) // 3)
    assert (hello.host, hello.job) == (start, "job")
    assert (crash.exception, list(crash.stack)) == (start, ["first", start, "last"])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.RankBlock(counts=[1] * 100_000), "bytes of counts"),
        (pb.Identity(lane="a" * 100_000), "bytes of lane"),
        (pb.RankList(blocks=[{}] * 200), "a RankList has over 100 items"),
    ],
    ids=["numbers", "name", "items"],
)
def test_a_field_far_past_its_limit_is_refused_unread(monkeypatch, message, cause):
    monkeypatch.setattr(parsing, "_MOST_FIELDS", 100)
    with pytest.raises(InvalidMeshError, match=cause):
        parsing.parse_in_pieces(type(message), message.SerializeToString())


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_a_newer_releases_field_is_dropped(size):
    known = pb.Confirm(generation="generation", rank=1).SerializeToString()
    newer = pb.Hello(beacon="a" * size).SerializeToString()
    assert parsing.parse_in_pieces(pb.Confirm, newer + known)[0].SerializeToString() == known
