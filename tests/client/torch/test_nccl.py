"""What is particular to NCCL: communicators, options, devices and torch's features around them."""

import gc
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import meshkeeper
from meshkeeper import InvalidConfigError, MeshClient
from meshkeeper._torch import backends, groups, recorder
from tests.client.kit import (
    GRID,
    check_grid,
    device,
    init_world,
    join,
    members,
    recover_together,
    refusal,
    subgroups,
    tensor,
    timeout_of,
    total,
)
from tests.nccl import log
from tests.nccl.devices import on_standin

pytestmark = pytest.mark.nccl

MIXED = "cpu:gloo,cuda:nccl"
needs_three_devices = pytest.mark.skipif(
    torch.cuda.device_count() in (1, 2), reason="needs three devices"
)


def configured(**values):
    options = dist.ProcessGroupNCCL.Options()
    for name, value in values.items():
        setattr(options.config, name, value)
    return options


def blocking(options):
    """Not inside a rank's function, where the word `config` makes cloudpickle take a module."""
    return options.config.blocking


def connects_at_once(world):
    return world == "eager" or backends.connects_when_made("nccl")


@pytest.mark.parametrize("world", ["client-made", "user-made", "eager"])
def test_each_identity_that_is_used_has_one_communicator(server, ranks, world):
    def work(me):
        client = join(world)
        assert log.made() == [4] * connects_at_once(world)
        assert total(1) == 4
        assert client.get_mesh("job", (4,), ("all",)).get_group() is dist.group.WORLD
        assert client.new_group(None, "nccl") is dist.group.WORLD
        grids = [client.get_mesh(f"job/{name}", **GRID) for name in "ab"]
        assert log.made() == [4] + [2, 2] * connects_at_once(world)
        for grid in grids:
            check_grid(grid)
        assert log.made() == [4, 2, 2]
        for grid in grids:
            client.release(grid)
        assert (subgroups(), log.ended()) == (0, [2, 2])
        if me.rank >= 2:  # A split of the default group would wait for the others.
            assert members(client.new_group([2, 3])) == [2, 3]
            assert members(client.new_group([me.rank])) == [me.rank]
        options = dist.ProcessGroupNCCL.Options()
        options.is_high_priority_stream = True
        urgent = client.new_group(pg_options=options)
        assert urgent._get_backend(device()).options.is_high_priority_stream
        assert total(1, urgent) == total(1, dist.new_group()) == 4
        client.close()

    ranks.run(work, 4)


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_sharing_makes_one_communicator_for_each_identity(server, ranks, eager):
    def work(me):
        meshkeeper.share("job")
        init_world(eager)
        for _ in range(2):
            assert total(1) == total(1, dist.new_group()) == 4
            check_grid(init_device_mesh("cuda", (2, 2)))
            pair, _ = dist.new_subgroups(2)
            assert total(1, pair) == 2
        assert log.made() == [4, 2, 2]
        dist.destroy_process_group()

    ranks.run(work, 4)


@pytest.mark.parametrize("nonblocking", [None, "1"])
def test_what_torch_writes_into_options_changes_no_identity(server, ranks, nonblocking):
    def work(me):
        options = configured(max_ctas=2)
        init_world(pg_options=options)
        if me.rank < 2:  # Only these two connect.
            (dist.recv if me.rank else dist.send)(tensor([7]), 1 - me.rank)
            assert blocking(options) == (0 if nonblocking else 1)
        client = MeshClient(job="job", timeout=30)
        assert client.new_group(pg_options=options) is dist.group.WORLD
        assert client.new_group(pg_options={"max_ctas": 2}) is dist.group.WORLD
        plain = client.new_group()
        assert total(1, plain) == 3
        assert client.new_group(pg_options=plain._get_backend(device()).options) is plain
        other_mode = configured(blocking=1 if nonblocking else 0)
        assert client.new_group(pg_options=other_mode) is not plain
        me.sync()

    ranks.run(work, 3, env={"TORCH_NCCL_USE_COMM_NONBLOCKING": nonblocking})


@needs_three_devices
def test_a_slurm_task_takes_the_device_of_its_local_rank(server, ranks):
    def work(me):
        with MeshClient(job="job"):
            value = torch.tensor([1]).to("cuda")
            dist.all_reduce(value)
            return dist.get_rank(), value.device.index, value.item()

    def task(rank):
        unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"])
        step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
        return {**unset, **step, "SLURM_PROCID": rank, "SLURM_LOCALID": 2 - rank * 2}

    assert ranks.run(work, 2, env=task) == [(0, 2, 2), (1, 0, 2)]


@needs_three_devices
@pytest.mark.parametrize("world", ["nccl", MIXED, "user-made on Gloo", "user-made and bound"])
def test_groups_are_on_the_clients_device_and_not_on_local_ranks(server, ranks, world):
    def work(me):
        mine = torch.device("cuda", 2 - me.rank * 2)
        arguments = {"device": mine}
        if world == "user-made on Gloo":
            dist.init_process_group("gloo")
        elif world == "user-made and bound":
            dist.init_process_group("nccl", device_id=mine)
            assert "device_id=1" in refusal(
                InvalidConfigError, MeshClient, job="job", device="cuda:1"
            )
            arguments = {}
        else:
            arguments["backend"] = world
        client = MeshClient(job="job", **arguments)
        assert torch.cuda.current_device() == mine.index
        for backend in (None, "nccl", MIXED):
            group, value = client.new_group(None, backend), torch.tensor([1]).to(mine)
            dist.all_reduce(value, group=group)
            assert value.item() == 2
            assert group.bound_device_id in (None, mine)
        client.close()

    ranks.run(work, 2)


@pytest.mark.parametrize("default", ["nccl", "gloo", MIXED])
def test_a_first_collective_waits_for_the_groups_timeout_and_not_the_clients(
    server, ranks, default
):
    def work(me):
        me.sync()
        client = join(backend=default, timeout=3, group_timeout=600)
        group = client.new_group(None, MIXED if default == "gloo" else default)
        assert timeout_of(group) == 600
        if me.rank == 0:  # The peer waits for this one's address.
            me.wait_for("waiting")
            time.sleep(4)
        me.signal("waiting")
        assert total(1, group) == 2
        client.close()

    ranks.run(work, 2)


@needs_three_devices
@pytest.mark.parametrize("default", ["nccl", "gloo"])
def test_sharing_leaves_the_device_to_the_script(server, ranks, default):
    def work(me):
        meshkeeper.share("job")
        dist.init_process_group(default)
        group = dist.new_group(backend="nccl")
        dist.new_group(backend=MIXED)
        assert not torch.cuda.is_initialized()
        assert torch.cuda.current_device() == 0
        assert total(1, group) == 2
        dist.destroy_process_group()

    ranks.run(work, 2)


def test_torchs_own_features_work_in_the_clients_world(server, ranks):
    def work(me):
        client = join()
        was_bound = dist.group.WORLD.bound_device_id
        pair = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        assert total(me.rank, pair) == (1 if me.rank < 2 else 5)
        assert log.made() == [4, 2]
        assert dist.group.WORLD.bound_device_id == was_bound
        if me.rank < 2:
            parent = client.new_group([0, 1], lane="parent")
            assert members(dist.split_group(parent, [[0], [1]])) == [me.rank]
        if hasattr(c10d, "_create_nccl_lazy_process_group"):
            for name in ("nccl-lazy", "nccl2"):
                group = client.new_group(None, name, pg_options=dist.ProcessGroupNCCL.Options())
                assert (dist.get_backend(group), total(1, group)) == (name, 4)
                assert client.new_group(None, name) is group
        client.close()

    ranks.run(work, 4)


def test_a_group_that_is_carried_over_keeps_its_flight_recorder(server, ranks):
    def work(me):
        group = join().new_group(lane="kept")
        assert total(1, group) == 1
        detached = groups.detach(group)
        groups.destroy_default()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        groups.attach(detached)
        del detached
        assert total(1, group) == 1
        return sum(dump(True, False).count(b"all_reduce") for dump in recorder._dumps().values())

    assert ranks.run(work, 1) == [2]


def test_a_rebuilt_group_inherits_no_symmetric_workspace(server, ranks):
    def work(me):
        client, workspaces = join(), _symmetric_memory._group_name_to_workspace_tensor
        first, other = client.new_group(lane="x"), client.new_group(lane="y")
        for group in (dist.group.WORLD, first, other):
            workspaces[group.group_name] = tensor([0])
        client.release(first)
        client.new_group(lane="x")
        assert set(workspaces) == {"0", other.group_name}
        client.close()
        join()
        assert "0" not in workspaces

    ranks.run(work, 1)


def test_a_group_that_a_live_graph_has_captured_stays_connected(server, ranks):
    def work(me):
        # The stand-in can't capture, so only torch's Python methods run.
        cls, were_reset = torch.cuda.CUDAGraph, []
        cls.capture_begin = cls.capture_end = lambda graph: None
        cls.reset = lambda graph: were_reset.append(graph)

        def capture(group):
            graph = cls()
            graph.capture_begin()
            total(1, group)
            graph.capture_end()
            return graph

        client = join()
        live, reset, deleted, outside = (client.new_group(lane=lane) for lane in "abcd")
        graphs = [capture(live), capture(dist.group.WORLD), capture(reset)]
        graphs[2].reset()
        capture(deleted)
        gc.collect()
        total(1, outside)
        client.release(live)
        assert (log.ended(), subgroups()) == ([], 3)
        assert total(1, client.new_group(lane="a")) == 2
        client.close()
        assert (len(log.made()), len(log.ended()), dist.is_initialized()) == (6, 4, False)

        # An abort can't spare a group, so it ends the graphs instead.
        graph = capture(join().new_group())
        groups.destroy_default(abort=True)
        assert were_reset == [graphs[2], graph]

    launch = ranks.start(work, 2)
    launch.results()
    assert launch.output(0).count("because a CUDA graph has captured it") == 2


def test_nccls_entries_are_not_dumped_during_a_capture(server, ranks):
    def work(me):
        cls = torch.cuda.CUDAGraph
        cls.capture_begin = cls.capture_end = lambda graph: None
        join()
        total(1)
        graph, counts = cls(), [len(recorder.entries())]
        graph.capture_begin()
        counts.append(len(recorder.entries()))
        graph.capture_end()
        return [*counts, len(recorder.entries())]

    assert ranks.run(work, 2) == [[1, 0, 1]] * 2


@needs_three_devices
def test_a_spare_that_sees_several_gpus_must_be_told_which_is_its_own(server, ranks):
    def work(me):
        with pytest.raises(InvalidConfigError, match=r"this spare sees \d+ devices.*LOCAL_RANK"):
            MeshClient(job="job", spare=True, device="cuda")

    ranks.run(work, 1, env={"LOCAL_RANK": None, "RANK": None, "WORLD_SIZE": None})


def test_a_real_graph_outlives_its_group_s_release_and_does_not_hold_up_a_recovery(server, ranks):
    if on_standin():
        pytest.skip("needs a real GPU, to capture")

    def work(me):
        def capture(group):
            assert total(1, group) == 2  # NCCL can't connect during a capture.
            graph, value = torch.cuda.CUDAGraph(), tensor([1.0])
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                dist.all_reduce(value, group=group)
            graph.replay()
            assert value.item() == 2
            return graph, value

        client = join()
        graph, value = capture(group := client.new_group(lane="released"))
        client.release(group)
        graph.replay()
        assert (value.item(), subgroups()) == (4, 0)
        doomed, _ = capture(client.new_group(lane="held"))
        client.check()
        recover_together(me, client)
        with pytest.raises(RuntimeError):
            doomed.replay()
        assert total(1, client.new_group(lane="held")) == 2

    ranks.run(work, 2)


def test_torchcomms_is_refused(server, ranks):
    def work(me):
        client = join()
        with mock.patch.object(c10d, "_use_torchcomms_enabled", lambda: True, create=True):
            assert "TORCHCOMMS" in refusal(InvalidConfigError, client.new_group, lane="x")

    ranks.run(work, 1)
    assert [group for group in server.get("groups") if group.identity.lane] == []
