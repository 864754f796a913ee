"""A bundle says exactly what its workers said, whichever way it is read."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.limits import MAX_BUNDLE_BYTES, MAX_BUNDLE_WORKERS, MAX_WORLD_SIZE
from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.protocol import wire
from meshkeeper_proto.protocol.bundle_reader import BundleReader
from meshkeeper_proto.protocol.bundles import bundle, message_of, others_of
from meshkeeper_proto.protocol.reader import WorkerReader
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.proto.strategies import layouts, seeded, shapes

MESH = Mesh("job", (Dim("dp", -1), Dim("tp", 2)))
STEP = (m.Operation("all_reduce", 7, "float32[4]", None, "model.py:8"),)


def envelope(worker, message):
    out = pb.WorkerMessage()
    wire.write_from_worker(worker, message, out)
    return out


def all_that_it_says(rank, lists):
    """Every field is set, so that one which a bundle forgets shows."""
    groups = [Identity(Ranks.of(ranks), "nccl", '{"a":1}', "lane") for ranks in lists]
    wants = tuple((group, at) for at, group in enumerate(groups))
    live = (m.GroupState(g, 2, m.Phase.LIVE, "", m.Traffic(3, 4), (), True) for g in groups)
    failed = (m.GroupState(g, 1, m.Phase.FAILED, "why", None, (5,)) for g in groups)
    report = m.Report(tuple(live), True, 9)
    claim = m.Claim("job", rank, 99, "host", 40 + rank, "run", "id", m.Node(1, "n"), "1.0", rank)
    terms, join = m.Terms(1.0, 2, True, 4, True), m.Join(3, "host:1", "job")
    positions = tuple(
        m.Position(group.key, "dp", group.ranks, 7, STEP, STEP, rank / 8) for group in groups
    )
    pace = m.Pace(2 + rank / 16, 1 + rank / 32, 10 + rank, 77)
    return [
        m.Hello(2, claim, "g", True, True, join, report, 5, True, terms, f"host:{rank}"),
        m.Hello(3, replace(claim, launch_rank=None, spare=True)),
        m.MeshRequest(4, "job", MESH, "train.py:1", 2, wants),
        m.MeshRequest(5, "job", wants=wants, template="grid"),
        m.Acquire(6, wants, "job", "train.py:2", 3),
        report,
        m.Report(tuple(failed)),
        m.Progress("g", 20 + rank, positions, None, ("train.py:3 in main",), rank / 4, 12),
        m.Progress("g", pace=pace),
    ]


def node(size=8):
    lists = [[range(r % 2, 16, 2), [r - r % 2, r - r % 2 + 1], range(16)] for r in range(size)]
    return {100 + rank: all_that_it_says(rank, own) for rank, own in enumerate(lists)}


def batch_of(said):
    return [envelope(worker, message) for worker, own in said.items() for message in own]


def sent(messages):
    data = pb.WorkerBatch(messages=bundle(messages)).SerializeToString()
    return pb.WorkerBatch.FromString(data).messages


def hear(bundles):
    """By worker: each message put together again, and what the short cut makes of it."""
    heard, reader, short_cut = defaultdict(list), WorkerReader(), BundleReader()
    for merged in bundles:
        first = reader.read(merged)
        heard[merged.worker].append((first, first))
        for other in others_of(merged):
            own = reader.read(message_of(other, merged))
            heard[other.worker].append((own, short_cut.read(first, other)))
    return heard


def test_a_node_s_workers_take_one_message_for_each_thing_that_they_say():
    said = node()
    bundles = sent(batch_of(said))
    assert len(bundles) == len(said[100])
    assert hear(bundles) == {worker: [(one, one) for one in own] for worker, own in said.items()}


@seeded
@given(st.lists(shapes.flatmap(layouts), min_size=1, max_size=3), st.data())
def test_whatever_workers_say_arrives_whole_and_in_their_order(lists, data):
    said = {}
    for rank in range(data.draw(st.integers(1, 5))):
        shifts = data.draw(st.lists(st.sampled_from([0, 0, 1, 50]), min_size=3, max_size=3))
        own = [[r + shift for r in ranks] for ranks, shift in zip(lists, shifts, strict=False)]
        choices = [*all_that_it_says(rank, own), m.Inquire(1), m.Goodbye()]
        order = data.draw(st.sampled_from([(0, 2, 5, 7), (5, 5, 9, 4, 10), (2, 0, 8, 6)]))
        said[rank] = [choices[at] for at in order]
    heard = hear(sent(batch_of(said)))
    assert {worker: [own for own, _ in pairs] for worker, pairs in heard.items()} == said
    for own, quick in (pair for pairs in heard.values() for pair in pairs):
        assert quick is None or repr(quick) == repr(own)


def test_a_worker_that_has_moved_to_another_rank_speaks_for_itself():
    claims = [m.Claim("job", rank, 4, "host", 1, launch_rank=3 - rank) for rank in range(4)]
    said = {claim.rank: [m.Hello(1, claim)] for claim in claims}
    assert list(sent(batch_of(said))) == batch_of(said)


def test_a_field_of_a_newer_release_is_passed_on_for_each_worker():
    unknown = b"\xf8\x07\x01"  # Field 127 has the value 1.
    messages = batch_of({worker: [m.Report(hits=1)] for worker in range(3)})
    for message in messages[1:]:
        message.report.MergeFromString(unknown)
    plain, newer = sent(messages)
    assert (plain.worker, newer.worker, newer.others.workers) == (0, 1, [2])
    assert message_of(*others_of(newer), newer).report.SerializeToString().endswith(unknown)


@pytest.mark.parametrize("name_length", [1, 3000])
def test_bundles_keep_to_their_limits(name_length):
    position = m.Position("", "", Ranks.of([0]), 1)
    messages = [envelope(worker, m.Progress("g", positions=(position,))) for worker in range(200)]
    for message in messages:
        message.progress.positions[0].name = "n" * name_length
    bundles = sent(messages)
    assert [w for each in bundles for w in (each.worker, *each.others.workers)] == list(range(200))
    assert max(each.ByteSize() for each in bundles) <= MAX_BUNDLE_BYTES
    assert max(len(others_of(each)) for each in bundles) < MAX_BUNDLE_WORKERS
    assert len(bundles) <= 25


@pytest.mark.parametrize("column", ["workers", "shifts", "numbers", "texts"])
def test_a_bundle_whose_lists_do_not_match_is_refused(column):
    hello = sent(batch_of(node()))[0]
    getattr(hello.others, column).pop()
    with pytest.raises(InvalidMeshError, match="too much or too little"):
        others_of(hello)


@pytest.mark.parametrize("shift", [-1, MAX_WORLD_SIZE - 1, 2**31 - 1, -(2**31)])
def test_a_shift_past_either_end_of_the_ranks_is_an_error_of_that_worker(shift):
    merged = envelope(1, m.Acquire(1, ((Identity(Ranks.of([1, 0]), "gloo"), 0),)))
    merged.others.CopyFrom(pb.Others(workers=[2], shifts=[shift]))
    (other,) = others_of(merged)
    assert BundleReader().read(WorkerReader().read(merged), other) is None
    with pytest.raises(InvalidMeshError, match=r"is (negative|past the limit)"):
        WorkerReader().read(message_of(other, merged))
