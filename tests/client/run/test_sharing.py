"""Programs that are legal in plain torch, on real ranks, with the Python switch on."""

import inspect
import os
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group as early_destroy
from torch.distributed import new_group as early_new_group
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import meshkeeper
from meshkeeper._torch.groups import get_timeout
from tests.client.kit import device, init_world, on_both_backends
from tests.client.run.helpers import (
    MERGED,
    PAIR,
    are_merged,
    findings,
    gathered,
    live_groups,
    no_lanes,
    on_a_pair,
    start,
    totals,
)
from tests.support.ranks import free_port

ORDERED_SPLIT = torch.__version__ >= "2.14"


def every_way(me, mode):
    signature = inspect.signature(dist.new_group)
    start(me, mode)
    assert inspect.signature(dist.new_group) == signature
    half = me.rank // 2
    by_hand = [early_new_group(iter(pair)) for pair in ([1, 0], [3, 2])]
    assert by_hand[1 - half] == dist.GroupMember.NON_GROUP_MEMBER
    groups = [by_hand[half], dist.new_subgroups(2)[0]]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    equal = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    deep = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    groups += [*mesh.get_all_groups(), *equal.get_all_groups(), *deep.get_all_groups()]
    groups.append(deep["b", "c"]._flatten("bc").get_group())
    whole = torch.arange(16.0).view(4, 4)
    one, other = (distribute_tensor(whole, each, [Shard(0), Shard(1)]) for each in (mesh, equal))
    assert torch.equal((one + other).full_tensor(), 2 * whole)
    members = [gathered(group) for group in groups]
    dist.barrier()
    return members, [group.group_name for group in groups], live_groups()


def test_every_way_of_making_a_group_is_seen_and_shared(server, ranks):
    stock, audit, share = (
        ranks.run(lambda me, mode=mode: every_way(me, mode)) for mode in ("stock", "audit", "share")
    )
    assert audit == stock
    assert [members for members, _, _ in share] == [members for members, _, _ in stock]
    assert [live for _, _, live in stock + share] == [10] * 4 + [3] * 4
    for rank in range(4):
        assert totals(findings(ranks, "audit", rank)) == (10, 3, 10)
        assert totals(findings(ranks, "share", rank)) == (10, 3, 3)
    pair, column = findings(ranks, "audit")["duplicates"]
    assert (pair["ranks"], pair["backend"], pair["requested"]) == ([0, 1], "gloo", 6)
    assert (column["ranks"], column["group_descs"]) == ([0, 2], ["mesh_dp", "mesh_a"])
    lines, first = inspect.getsourcelines(every_way)
    expected = [first + i for i, line in enumerate(lines) if "mesh_dim_names" in line]
    assert [site.rpartition("/")[2] for site in column["sites"]] == [
        f"test_sharing.py:{line}" for line in expected
    ]
    assert {group["tag"] for group in findings(ranks, "audit")["groups"]} == set(share[0][1])


@on_both_backends
def test_tags_survive_a_restart_that_builds_something_else_first(server, ranks):
    def program(me, extra):
        start(me)
        if extra:
            dist.new_group([0, 3])
        mesh = init_device_mesh(device().type, (2, 2))
        dist.barrier()
        return [group.group_name for group in mesh.get_all_groups()]

    assert ranks.run(lambda me: program(me, False)) == ranks.run(lambda me: program(me, True))


@on_both_backends
def test_destroying_a_group_only_releases_it(server, ranks):
    def program(me):
        start(me)
        first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
        early_destroy(first)
        if me.rank < 2:
            assert are_merged(first, second)
            with pytest.raises(ValueError, match="Invalid process group"):
                dist.destroy_process_group(first)
            assert live_groups() == 1
            assert gathered(second) == [0, 1]
        dist.destroy_process_group(group=second)
        assert live_groups() == 0
        if me.rank < 2:
            with pytest.raises(ValueError, match="Invalid process group"):
                dist.destroy_process_group(second)
        again = dist.new_group([0, 1])
        assert me.rank == 2 or gathered(again) == [0, 1]
        dist.barrier()

    ranks.run(program, 3)
    assert totals(findings(ranks)) == (3, 1, 2)
    assert totals(findings(ranks, rank=2)) == (0, 0, 0)


@on_both_backends
def test_a_duplicate_of_the_world_is_a_handle_on_the_default_group(server, ranks):
    def program(me, new_group):
        duplicate = new_group()
        assert are_merged(duplicate, dist.group.WORLD)
        dist.destroy_process_group(duplicate)
        assert gathered(dist.group.WORLD) == [0, 1]
        dist.destroy_process_group(dist.group.WORLD)
        assert not dist.is_initialized()

    on_a_pair(ranks, "default", program)
    report = findings(ranks)
    assert totals(report) == (1, 0, 0)
    assert [(group["ranks"], group["default"]) for group in report["duplicates"]] == [
        ([0, 1], True)
    ]


@pytest.mark.parametrize("by_name", [False, True])
@on_both_backends
def test_destroy_and_init_again(server, ranks, by_name):
    ports = [free_port(), free_port()]

    def program(me):
        meshkeeper.share("job")
        names = []
        for port in ports:
            init_world(init_method=f"tcp://127.0.0.1:{port}", rank=me.rank, world_size=3)
            dist.new_group()
            if me.rank:  # Rank 0 asks for nothing more, and the others don't wait for it.
                group = dist.new_group([1, 2], use_local_synchronization=True)
                assert gathered(group) == [1, 2]
                names.append(group.group_name)
            dist.barrier()
            dist.destroy_process_group(dist.group.WORLD if by_name else None)
        return names

    _, one, two = ranks.run(program, 3)
    assert one == two == [one[0]] * 2


def test_non_members_and_mistakes_get_torchs_own_answers(server, ranks):
    def program(me, mode):
        start(me, mode)
        answers = []
        for arguments in (
            {"ranks": [1 - me.rank], "use_local_synchronization": True},
            {"ranks": [0, 7]},
            {"ranks": [-1]},
            {"ranks": 3},
            {"timeout": 5},
            {"backend": "nonesuch"},
            {"colour": "red"},
        ):
            try:
                answers.append(dist.new_group(**arguments))
            except Exception as error:
                answers.append(repr(error))
        assert gathered(dist.new_group([0, 1], timeout=timedelta(days=1000))) == [0, 1]
        return answers

    stock = ranks.run(lambda me: program(me, "stock"), 2)
    assert ranks.run(lambda me: program(me, "share"), 2) == stock
    assert totals(findings(ranks)) == (1, 1, 1)


@on_both_backends
def test_torchs_own_groups_still_find_each_other(server, ranks):
    def program(me):
        start(me)
        for _ in range(3):
            dist.new_group([0, 1])
        tagged = dist.distributed_c10d._new_group_with_tag([1, 2], pg_tag="compile")
        dist.new_group([0, 2])
        last = dist.distributed_c10d._new_group_with_tag(pg_tag="guards")
        assert me.rank == 0 or gathered(tagged) == [1, 2]
        return gathered(last)

    assert ranks.run(program, 3) == [[0, 1, 2]] * 3
    report = findings(ranks)
    assert totals(report) == (5, 3, 3)
    assert [entry["reason"] for entry in report["unshareable"]] == [
        "torch looks it up by a tag of its own"
    ]


def test_meshes_that_differ_only_in_their_backend(server, ranks):
    def program(me):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        start(me)
        real, fake = (
            init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"), backend_override=override)
            for override in ({}, {"b": "fake"})
        )
        assert are_merged(real.get_group("a"), fake.get_group("a"))
        assert [dist.get_backend(mesh.get_group("b")) for mesh in (real, fake)] == ["gloo", "fake"]
        return gathered(real.get_group("b"))

    assert ranks.run(program) == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="torch always sorts"
)
@on_both_backends
def test_unsorted_ranks_are_another_group(server, ranks):
    rules = no_lanes(ranks)

    def program(me):
        start(me, rules=rules)
        return [gathered(dist.new_group([1, 0], sort_ranks=sort)) for sort in (False, True, False)]

    assert ranks.run(program, 2) == [[[1, 0], [0, 1], [1, 0]]] * 2
    assert totals(findings(ranks)) == (3, 1, 1)


@on_both_backends
def test_split_group_counts_ranks_within_its_parent(server, ranks):
    def program(me):
        start(me)
        parent, pair = dist.new_group([1, 2, 3]), dist.new_group([1, 3])
        half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        assert gathered(half) == [me.rank % 2, me.rank % 2 + 2]
        if me.rank == 2:
            outsider = dist.GroupMember.NON_GROUP_MEMBER if ORDERED_SPLIT else None
            assert dist.split_group(parent, [[0, 2]]) == outsider
        elif me.rank:
            assert are_merged(dist.split_group(parent, [[0, 2]]), pair, half)
            assert gathered(dist.split_group(parent, [[2, 0]])) == (
                [3, 1] if ORDERED_SPLIT else [1, 3]
            )
        dist.barrier()

    ranks.run(program)


@pytest.mark.skipif(not ORDERED_SPLIT, reason="torch can't split Gloo groups")
def test_split_group_answers_as_torch_does(server, ranks):
    def program(me, mode):
        start(me, mode)
        groups = [dist.split_group(split_ranks=[[2, 0]]) for _ in range(2)]
        members = groups if me.rank == 1 else [gathered(group) for group in groups]
        dist.barrier()
        return members

    stock = ranks.run(lambda me: program(me, "stock"), 3)
    for mode, built in (("audit", 2), ("share", 1)):
        assert ranks.run(lambda me, mode=mode: program(me, mode), 3) == stock
        assert totals(findings(ranks, mode)) == (2, 1, built)


def test_it_can_be_turned_on_late_and_beside_a_client(server, ranks):
    def program(me):
        mesh = meshkeeper.MeshClient.get_mesh("job", (2, 2), ("dp", "tp"))
        meshkeeper.share("job")
        with pytest.raises(meshkeeper.InvalidConfigError, match="already audited or shared"):
            meshkeeper.audit()
        group, _ = dist.new_subgroups(2)
        assert are_merged(group, mesh.get_group("tp"))
        dist.destroy_process_group(group)
        return gathered(mesh.get_group("tp"))

    assert ranks.run(program) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_slow_rank_is_waited_for_longer_than_the_default_groups_timeout(server, ranks):
    def program(me):
        me.sync()
        start(me, timeout=timedelta(seconds=3))
        if me.rank == 1:
            time.sleep(4)
        dist.new_group([0, 1])
        me.sync()

    ranks.run(program, 3, env={"MESHKEEPER_TIMEOUT": None})
    assert totals(findings(ranks)) == (1, 1, 1)


def test_a_fake_world_needs_no_coordinator(ranks):
    def program(me):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        meshkeeper.share("job", report=me.folder / "share-0.json")
        dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
        for _ in range(2):
            init_device_mesh("cpu", (8, 8))

    ranks.run(program, 1, env={"MESHKEEPER_ADDRESS": f"unix:{ranks.folder}/absent"})
    assert totals(findings(ranks)) == (4, 2, 4)
    assert findings(ranks)["connected"] == 0


@on_both_backends
def test_an_audit_keeps_no_group_alive(ranks):
    def program(me):
        start(me, "audit")
        groups = [weakref.ref(dist.new_group()), weakref.ref(dist.group.WORLD)]
        dist.destroy_process_group(groups[0]())
        assert groups[0]() is None
        dist.destroy_process_group()
        assert groups[1]() is None

    ranks.run(program, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("del _new_group_with_tag", "no torch.distributed.distributed_c10d._new_group_with_tag"),
        ("del _new_process_group_helper", "no torch.distributed.distributed_c10d._new_process"),
        ("def new_group(): pass", "new_group doesn't call _new_group_with_tag"),
    ],
)
def test_a_torch_whose_private_names_moved_is_refused_at_once(ranks, change, message):
    def program(me):
        exec(change, vars(dist.distributed_c10d))
        with pytest.raises(meshkeeper.MeshkeeperError) as caught:
            meshkeeper.audit()
        return str(caught.value)

    (text,) = ranks.run(program, 1)
    assert message in text
    assert torch.__version__ in text


@on_both_backends
def test_a_rank_may_leave_while_others_still_make_groups(server, ranks):
    def program(me):
        start(me)
        dist.barrier()
        if me.rank == 2:
            dist.destroy_process_group()
            me.signal("left")
            return None
        me.wait_for("left")
        return gathered(dist.new_group([0, 1], use_local_synchronization=True))

    assert ranks.run(program, 3) == [[0, 1], [0, 1], None]


@pytest.mark.parametrize("scope", ["world", *MERGED])
def test_repeated_destroys_leave_the_world_and_timeouts_go_back(server, ranks, scope, backend):
    if (scope, backend) == ("world", "nccl"):
        pytest.skip("only Gloo's duplicates of the world get lanes")

    def program(me, new_group):
        kept = new_group() if scope == "subgroup" else dist.group.WORLD
        usual = get_timeout(kept)
        longer = [new_group(timeout=timedelta(hours=hours)) for hours in (2, 3)]
        for hours in (3, 2):
            assert get_timeout(longer[-1]) == hours * 3600
            dist.destroy_process_group(longer.pop())
        assert get_timeout(kept) == usual
        if scope == "subgroup":
            dist.destroy_process_group(kept)
        group = new_group()
        dist.destroy_process_group(group)
        for _ in range(2):
            with pytest.raises(ValueError, match="Invalid process group"):
                dist.destroy_process_group(group)
        assert dist.is_initialized()
        return gathered(new_group() if scope == "subgroup" else kept)

    assert on_a_pair(ranks, scope, program) == [PAIR] * 2


def test_destroying_an_old_group_again_leaves_its_successors_lane_taken(server, ranks):
    def program(me, new_group):
        old = new_group()
        dist.destroy_process_group(old)
        successor = new_group()
        assert successor.group_name == old.group_name
        with pytest.raises(ValueError, match="Invalid process group"):
            dist.destroy_process_group(old)
        assert not are_merged(new_group(), successor)

    on_a_pair(ranks, "world", program)


@on_both_backends
def test_destroying_the_world_takes_it_though_a_duplicate_is_held(server, ranks):
    def program(me, new_group):
        assert gathered(new_group()) == PAIR
        dist.destroy_process_group(group=dist.GroupMember.WORLD)
        return dist.is_initialized()

    assert on_a_pair(ranks, "default", program) == [False] * 2


def test_a_permuted_mesh_is_left_as_torch_makes_it(server, ranks):
    def program(me, mode):
        start(me, mode)
        whole, seen = torch.arange(3.0), []
        for layout in ([2, 0, 1], [1, 0]):
            mesh = DeviceMesh("cpu", layout)
            if me.rank in layout:
                sharded = distribute_tensor(whole[: len(layout)], mesh, [Shard(0)])
                seen.append((gathered(mesh.get_group()), sharded.full_tensor().tolist()))
        dist.barrier()
        return seen

    stock = ranks.run(lambda me: program(me, "stock"), 3)
    assert ranks.run(lambda me: program(me, "share"), 3) == stock


def test_two_worlds_in_one_launch_run_unshared_and_say_why(server, ranks):
    ports = [free_port(), free_port()]

    def program(me):
        half, rank = divmod(me.rank, 2)
        meshkeeper.share("job")
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(ports[half]))
        dist.init_process_group("gloo")
        members = gathered(dist.new_group())
        me.sync()
        return members

    launch = ranks.start(program)
    assert launch.results() == [PAIR] * 4
    for rank in range(4):
        assert "not shared, because it has only 2 of the launch's 4" in launch.output(rank)
