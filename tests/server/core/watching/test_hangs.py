"""The rule that follows waits, on seeded random programs with a planted fault, and by hand."""

import random
from dataclasses import replace

import pytest

from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.messages import Operation, Position
from meshkeeper_server.core.facts.diagnosis import Cause, Obstacle, Verdict
from meshkeeper_server.core.state import Timing
from meshkeeper_server.core.watching import hangs
from meshkeeper_server.core.watching.wait_graph import Absence, Scene
from tests.server.core.watching.programs import Call, Run, correct_programs, sighting

SEEDS = range(150)


def find(scene):
    search = hangs.find(scene, Timing())
    try:
        while True:
            next(search)
    except StopIteration as end:
        return end.value.hang


def planted(seed):
    rng = random.Random(seed)
    programs = correct_programs(rng)
    rank = rng.choice(list(programs))
    return rng, programs, rank, rng.randrange(len(programs[rank]))


def shortest_cycle(run):
    """Its length, by brute force over the ranks."""
    reached = {rank: {rank} for rank in run.programs}
    for length in range(1, len(reached) + 1):
        reached = {
            rank: {n for r in ranks for n in run.needs(r)} for rank, ranks in reached.items()
        }
        if any(rank in ranks for rank, ranks in reached.items()):
            return length
    return 0


def test_a_correct_program_has_no_hang():
    for seed in SEEDS:
        run = Run(correct_programs(random.Random(seed)))
        assert not run.blocked and find(run.scene()) is None, seed


@pytest.mark.parametrize(
    ("cause", "verdict"),
    [(Cause.IDLE, Verdict.STALLED), (Cause.SILENT, Verdict.STALLED), (Cause.LOST, Verdict.LOST)],
)
def test_a_rank_that_stops_is_the_only_culprit(cause, verdict):
    far_from_it = 0
    for seed in SEEDS:
        _, programs, rank, at = planted(seed)
        run = Run({**programs, rank: programs[rank][:at]})
        absent = {} if cause is Cause.IDLE else {rank: cause}
        hang = find(run.scene(absent=absent))
        assert (hang.verdict, hang.culprits) == (verdict, {rank: cause}), seed
        assert hang.blocked == run.blocked and rank in hang.chain[-1].awaited, seed
        for wait, following in zip(hang.chain, hang.chain[1:], strict=False):
            assert set(wait.awaited) & set(following.waiting), seed
        assert find(run.scene(4.9, absent)) is None, seed
        far_from_it += len(hang.chain) > 2
    assert far_from_it > 20


@pytest.mark.parametrize("change", [{"size": "int8[1]"}, {"kind": "reduce"}])
def test_a_rank_that_differs_is_named_and_in_a_pair_its_peer_too(change):
    for seed in SEEDS:
        rng, programs, rank, _ = planted(seed)
        sized = [at for at, call in enumerate(programs[rank]) if call.size and call.peer is None]
        if sized:
            at = rng.choice(sized)
            call = programs[rank][at] = replace(programs[rank][at], **change)
            hang = find(Run(programs).scene())
            expected = call.group if len(call.group) == 2 else (rank,)
            assert (hang.verdict, tuple(hang.culprits)) == (Verdict.MISMATCH, expected), seed


@pytest.mark.parametrize("fault", ["skip", "swap"])
def test_a_skipped_or_swapped_call_gives_the_shortest_cycle_or_those_who_differ(fault):
    cycles = 0
    for seed in range(400):
        _, programs, rank, at = planted(seed)
        two = programs[rank][at : at + 2]
        programs[rank][at : at + 2] = two[1:] if fault == "skip" else two[::-1]
        run = Run(programs)
        hang = find(run.scene())
        if not run.blocked:
            assert hang is None, seed
            continue
        assert hang.blocked == run.blocked, seed
        causes, culprits = set(hang.culprits.values()), set(hang.culprits)
        if causes == {Cause.IN_CYCLE}:
            cycles += 1
            assert len(culprits) == shortest_cycle(run), seed
            assert all(culprits & set(run.needs(culprit)) for culprit in culprits), seed
        elif causes == {Cause.DIFFERS}:
            calls = {run.call(member) for member in run.call(min(culprits)).group} - {None}
            assert len(calls) > 1, seed
        else:  # It skipped the last call, and is done.
            assert hang.culprits == {rank: Cause.IDLE} and not run.call(rank), seed
    assert cycles > 100


def test_the_shortest_of_several_cycles_is_chosen():
    for seed in SEEDS:
        rng = random.Random(seed)
        world = tuple(range(rng.randint(2, 40)))
        sources = {rank: rng.choice([r for r in world if r != rank]) for rank in world}
        run = Run({rank: [Call(world, "recv", peer=peer)] for rank, peer in sources.items()})
        assert len(find(run.scene()).culprits) == shortest_cycle(run), seed


def position(name, members, started=0, *pending, seconds=10.0):
    return Position(name, name, Ranks.of(members), started, (), pending, seconds)


def inside(name, members, seconds=10.0):
    return position(name, members, 1, Operation("all_reduce", 1), seconds=seconds)


def scene(*sightings, absences=None):
    return Scene(10.0, len(sightings), {r: s for r, s in enumerate(sightings) if s}, absences or {})


def test_opposite_orders_are_a_cycle_even_where_both_calls_are_enqueued():
    a, b = inside("a", [0, 1]), inside("b", [0, 1])
    hang = find(scene(sighting(a, b), sighting(b, a)))
    assert (hang.verdict, list(hang.culprits)) == (Verdict.MISMATCH, [0, 1])
    assert {wait.obstacle for wait in hang.chain} == {Obstacle.QUEUED}
    assert find(scene(sighting(a, b), sighting(a, b))) is None


def test_a_wait_is_followed_through_an_operation_that_is_queued():
    dp, tp = inside("dp", [0, 1]), inside("tp", [1, 2])
    hang = find(scene(sighting(dp), sighting(tp, dp), sighting()))
    assert hang.culprits == {2: Cause.IDLE}
    assert [wait.group.name for wait in hang.chain] == ["dp", "tp"]


def test_a_stage_that_moves_is_blamed_only_after_much_longer():
    def waiting(seconds):
        receive = position("pp", [0, 1], 0, Operation("recv", 0, peer=1), seconds=seconds)
        return scene(sighting(receive), sighting(still=0.3))

    assert find(waiting(29)) is None
    assert find(waiting(30)).culprits == {1: Cause.BUSY}


def test_an_operation_that_all_have_started_is_a_stall_without_culprits_after_much_longer():
    assert find(scene(*[sighting(inside("dp", [0, 1], 29))] * 2)) is None
    hang = find(scene(*[sighting(inside("dp", [0, 1], 30))] * 2))
    assert (hang.verdict, hang.culprits, hang.blocked) == (Verdict.STALLED, {}, (0, 1))


def test_a_receive_from_anyone_is_no_deadlock_while_a_rank_is_free_to_send():
    server = sighting(position("w", [0, 1, 2], 0, Operation("recv", 0)))
    client = sighting(position("w", [0, 1, 2], 0, Operation("recv", 0, peer=0)))
    assert find(scene(server, client, sighting())).culprits == {2: Cause.IDLE}
    assert find(scene(server, client, client)).verdict is Verdict.MISMATCH


def test_a_rank_that_was_out_of_reach_long_before_is_blamed_only_if_no_other_is():
    waiter, away = sighting(inside("dp", [0, 1, 2])), {1: Absence(Cause.LOST, -60)}
    assert find(scene(waiter, None, sighting(), absences=away)).culprits == {2: Cause.IDLE}
    assert find(scene(waiter, None, waiter, absences=away)).culprits == {1: Cause.LOST}


def test_a_peer_that_stopped_when_a_rank_died_is_not_the_culprit():
    dead = {2: Absence(Cause.LOST, 0.1)}
    hang = find(scene(sighting(inside("dp", [0, 1])), sighting(), None, absences=dead))
    assert (hang.verdict, hang.culprits, hang.bystanders) == (Verdict.LOST, {2: Cause.LOST}, (1,))


def test_members_from_other_jobs_are_never_blamed():
    link = inside("link", [0, 1, 2, 3], seconds=1000)
    transfer = position("link", [0, 7], 0, Operation("recv", 0, peer=7), seconds=1000)
    assert find(scene(sighting(link), sighting(link))) is None
    assert find(scene(sighting(transfer), sighting(inside("dp", [0, 1], 1000)))) is None
    assert find(scene(sighting(link), sighting())).culprits == {1: Cause.IDLE}


def test_the_work_is_linear_even_for_one_cycle_through_all_ranks():
    def cost(size):
        members = range(size)
        receives = (Operation("recv", 0, peer=(rank + 1) % size) for rank in members)
        ring = scene(*(sighting(position("pp", members, 0, receive)) for receive in receives))
        assert len(find(ring).culprits) == size and len(find(ring).chain) == hangs.LONGEST_CHAIN
        return sum(hangs.find(ring, Timing()))

    assert cost(4000) < 4.2 * cost(1000)
