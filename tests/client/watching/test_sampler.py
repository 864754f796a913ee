"""What the sampler makes of the recorder, where real ranks can't be made to do it on demand."""

import json

import pytest

from meshkeeper._health.watching import sampler as module
from meshkeeper._health.watching.pace import PaceMeter
from meshkeeper._health.watching.positions import Ages, positions
from meshkeeper._health.watching.reporter import next_pace
from meshkeeper._torch import recorder
from meshkeeper._torch.patches.transfer_log import Route
from meshkeeper._torch.recorder import Count, GroupFacts, Recorded
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation

GLOO, NCCL = ("gloo", "0"), ("nccl", "0")


def group(name="a", members=(4, 2), place=0, collectives=1, routes=(), gloo=True):
    return GroupFacts(name, gloo, "", Ranks.of(members), place, collectives, tuple(routes), False)


def entry(number, finished, at=0.0, key=GLOO, name="a", kind="all_reduce", peer=None):
    return Recorded(key, name, kind, number, "", peer, peer is not None, finished, at)


def status(*counts):
    """As torch writes it."""
    keys = "last_completed_collective", "last_enqueued_collective"
    groups = {at: dict(zip(keys, map(str, c[::-1]), strict=True)) for at, c in enumerate(counts)}
    return {"gloo": json.dumps(groups, separators=(",", ":")).encode()}


def test_only_groups_with_unfinished_operations_are_read():
    found = recorder.unfinished(status((7, 7), (11, 1), (1, -1), (10, 10)))
    assert found == {("gloo", "1"): Count(11, 1), ("gloo", "2"): Count(1, -1)}


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    time = monotonic


@pytest.fixture
def sample(monkeypatch):
    """Samples for some seconds. Returns the standstill, and how often the entries were read."""
    clock, reads = Clock(), []
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(recorder, "used_groups", lambda: [group()])
    sampler = module.Sampler(0)

    def run(seconds, counts, entries, in_torch):
        monkeypatch.setattr(recorder, "statuses", lambda: status(counts))
        monkeypatch.setattr(recorder, "entries", lambda: reads.append(1) or entries)
        monkeypatch.setattr(module.stacks, "may_be_waiting", lambda _: in_torch)
        for _ in range(int(seconds * 20)):
            clock.now += 0.05
            sampler.sample(0.05)
        return sampler.standstill, len(reads)

    run.pace = sampler.pace
    return run


def test_operations_that_ended_out_of_order_are_no_wait_and_are_looked_at_once(sample):
    entries = [entry(1, True), entry(2, True)]
    assert sample(3, (2, 1), entries, in_torch=False) == (None, 0)
    assert sample(60, (2, 1), entries, in_torch=False) == (None, 1)
    pace = sample.pace()
    assert pace.working_seconds == pytest.approx(pace.seconds)


def test_an_operation_that_a_later_one_overtook_is_found_and_so_is_its_end(sample):
    standstill, _ = sample(1.2, (2, 2), [entry(1, False), entry(2, True)], in_torch=True)
    assert standstill.groups[0].pending[0].number == 1
    assert sample(60, (2, 2), [], in_torch=True) == (standstill, 1)
    assert sample(0.05, (2, 1), [], in_torch=False) == (None, 1)


def test_waiting_groups_come_in_the_order_in_which_their_operations_started():
    entries = [entry(1, False, 1.0, NCCL, "c"), entry(1, False, 2.0, ("nccl", "1"), "b")]
    groups = [group("a", collectives=9), group("b", gloo=False), group("c", gloo=False)]
    found = positions(groups, entries, Ages(10.0, {}, {NCCL: 3.0}, {}))
    described = [(one.name, one.started, one.pending_seconds) for one in found]
    assert described == [("c", 1, 3.0), ("b", 1, 8.0), ("a", 9, 0.0)]


def test_each_backend_of_a_group_has_a_position_of_its_own():
    entries = [entry(3, False), entry(90, True, 1.0, NCCL)]
    groups = [group("a", gloo=False), group("a/cpu")]
    found = positions(groups, entries, Ages(5.0, {}, {}, {}))
    assert [(one.name, one.started) for one in found] == [("a/cpu", 3), ("a", 90)]


@pytest.mark.parametrize(("awaited", "pending"), [(1, ()), (2, (Operation("recv", 0, peer=2),))])
def test_a_receive_on_a_gpu_is_pending_once_the_program_waits_for_it(awaited, pending):
    entries = [entry(0, done, key=NCCL, kind="recv", peer=1) for done in (True, False)]
    groups = [group(routes=[Route(None, "recv", 1, False, 2, awaited)], gloo=False)]
    assert positions(groups, entries, Ages(5.0, {}, {}, {}))[0].pending == pending


@pytest.mark.parametrize("over_the_world", [False, True])
def test_only_ranks_of_one_pipeline_stage_are_compared(over_the_world):
    def signature(stage, replica):
        stride, size = (2, 8) if over_the_world else (1, 4)
        place = stage * stride + replica * over_the_world
        peers = [peer for peer in (place - stride, place + stride) if 0 <= peer < size]
        routes = [Route(None, kind, peer, True, 5) for kind in ("send", "recv") for peer in peers]
        pipeline = group(f"pp{replica}", range(size), place, 0, routes)
        return PaceMeter(0.0).take([pipeline, group(f"dp{stage}")], 2.0).signature

    stages = [{signature(stage, replica) for replica in range(2)} for stage in range(4)]
    assert [len(stage) for stage in stages] == [1] * 4
    assert len(set().union(*stages)) == 4


@pytest.mark.parametrize(("world_size", "period"), [(4, 2), (120_000, 30)])
def test_a_node_s_workers_send_their_paces_together_whenever_they_started(world_size, period):
    due = [next_pace(1000 + started / 7, world_size) for started in range(400)]
    assert all(at % period == 0 for at in due)
    assert min(at - (1000 + started / 7) for started, at in enumerate(due)) >= period / 2
    assert next_pace(due[0] + 0.1, world_size) == due[0] + period
