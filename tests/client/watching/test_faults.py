"""Each kind of fault gets its verdict and its culprit, on real ranks."""

import json
import os
import signal
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import meshkeeper
from tests.client import kit
from tests.client.watching.jobs import (
    CULPRIT,
    DIMS,
    SHAPE,
    WORLD_SIZE,
    Trainer,
    await_verdict,
    command,
    diagnose,
    functions,
    kinds,
)
from tests.support.waiting import wait_until

OTHERS = [rank for rank in range(WORLD_SIZE) if rank != CULPRIT]


def with_a_client(me):
    client = kit.join()
    mesh = client.get_mesh("job", SHAPE, DIMS)
    pair = dist.get_process_group_ranks(mesh.get_group("tp"))
    return Trainer(me, mesh, client.new_group(pair, lane="second"))


def with_plain_groups(me):
    meshkeeper.watch("job")
    kit.init_world()
    return Trainer(me, init_device_mesh(kit.device().type, SHAPE, mesh_dim_names=DIMS))


def with_faults(start, *faults):
    def on_rank(me):
        trainer = start(me)
        trainer.step()
        for fault in faults:
            me.sync()
            try:
                for mistake in (fault, "", "", ""):
                    trainer.step(mistake)
            except RuntimeError:  # Over a network, NCCL tells a dead rank's own peers.
                if fault != "killed":
                    raise
                traceback.print_exc()
            me.wait_for(f"saw the end of {fault}")

    return on_rank


def mend(server, ranks, fault):
    ranks.signal(f"mend {fault}")
    await_verdict(server, "healthy")
    ranks.signal(f"saw the end of {fault}")


@pytest.mark.slow
def test_a_rank_that_stands_still_is_named_and_the_job_is_healthy_again(server, ranks):
    os.mkfifo(ranks.folder / "pipe")
    launch = ranks.start(with_faults(with_a_client, "loader", "GIL", "SIGSTOP"), WORLD_SIZE)

    found = diagnose(server, "stalled", [CULPRIT], OTHERS)
    (culprit,) = found["culprits"]
    assert (culprit["host"], culprit["pid"]) == (kit.HOST, launch.pid(CULPRIT))
    assert "load_batch" in functions(culprit)
    assert "no stack may show" not in json.dumps(found)
    blame = "job has been stalled"
    wait_until(lambda: all(blame in launch.output(rank) for rank in OTHERS))
    assert [launch.output(rank).count(blame) for rank in range(3)] == [1, 0, 1]
    mend(server, ranks, "loader")

    found = diagnose(server, "stalled", [CULPRIT], OTHERS)
    assert functions(found["culprits"][0])[-1] == "load_batch"
    os.close(os.open(ranks.folder / "pipe", os.O_WRONLY))
    mend(server, ranks, "GIL")

    diagnose(server, "stalled", [CULPRIT], OTHERS)
    launch.send(CULPRIT, signal.SIGCONT)
    mend(server, ranks, "SIGSTOP")

    launch.results()
    kinds = [event["kind"] for event in command(server, "events", "job")]
    assert {"stalled", "resumed"} <= set(kinds)
    assert "failed" not in kinds


@pytest.mark.slow
def test_mistakes_in_the_program_are_mismatches(server, ranks):
    faults = ("no send", "opposite orders", "skipped collective", "wrong size")
    ranks.start(with_faults(with_a_client, *faults), WORLD_SIZE)
    everyone = range(WORLD_SIZE)

    diagnose(server, "mismatch", [CULPRIT, 5], everyone)
    mend(server, ranks, "no send")
    diagnose(server, "mismatch", [0, CULPRIT], everyone)
    mend(server, ranks, "opposite orders")
    # Rank 1 goes on to its next step, and waits for the second stage, which waits for rank 3.
    diagnose(server, "mismatch", [CULPRIT, 3, 5, 7], everyone)
    mend(server, ranks, "skipped collective")
    found = diagnose(server, "mismatch", [CULPRIT, 3], everyone)
    assert "float32[0]" in found["culprits"][0]["reason"]


@pytest.mark.slow
def test_a_slow_rank_and_a_killed_one_in_a_script_that_is_only_watched(server, ranks):
    def on_rank(me):
        trainer = with_plain_groups(me)
        for phase, factor in (("slow", 2), ("healthy", 1)):
            while not kit.total(int((me.folder / f"signal-saw {phase}").exists())):
                trainer.step(work=0.1 * (factor if me.rank == CULPRIT else 1))
        try:
            for fault in ("killed", "", "", ""):
                trainer.step(fault)
        except RuntimeError:  # Gloo tells the dead rank's own peers, and the rest wait for those.
            me.wait_for("the end")

    ranks.start(on_rank, WORLD_SIZE)
    diagnose(server, "slow", [CULPRIT])
    ranks.signal("saw slow")
    await_verdict(server, "healthy")
    ranks.signal("saw healthy")
    diagnose(server, "lost", [CULPRIT], [2, 4, 6, 7])


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("start", "last_fault", "verdict", "culprits"),
    [
        (with_plain_groups, "killed", "lost", [CULPRIT]),
        (with_plain_groups, "no send", "mismatch", [CULPRIT, 5]),
        (with_a_client, "opposite orders", "mismatch", [0, CULPRIT]),
    ],
)
def test_faults_on_nccl(server, ranks, start, last_fault, verdict, culprits):
    ranks.start(with_faults(start, "loader", last_fault), WORLD_SIZE, env={"STANDIN_SOCKETS": 1})
    found = diagnose(server, "stalled", [CULPRIT], OTHERS)
    assert "load_batch" in functions(found["culprits"][0])
    mend(server, ranks, "loader")
    diagnose(server, verdict, culprits, OTHERS)


@pytest.mark.nccl
def test_ranks_that_wait_for_nccl_to_connect_name_the_one_that_has_not_come(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()
        mesh = init_device_mesh("cuda", (3, 2), mesh_dim_names=("dp", "tp"))
        if me.rank == CULPRIT:
            me.wait_for("mend loader")
        for group in mesh.get_all_groups():
            kit.total(1, group)
        me.wait_for("saw the end of loader")

    ranks.start(on_rank, 6)
    diagnose(server, "stalled", [CULPRIT], [0, 2, 3, 4, 5])
    mend(server, ranks, "loader")


@pytest.mark.nccl
def test_a_rank_that_connects_after_a_recovery_is_not_taken_to_be_in_the_old_group(server, ranks):
    def on_rank(me):
        client = meshkeeper.MeshClient(job="job")
        for _ in range(3):
            kit.total(1, client.new_group(lane="gradients"))
        kit.recover_together(me, client)
        group = client.new_group(lane="gradients")
        if me.rank == CULPRIT:
            me.wait_for("mend loader")
        kit.total(1, group)
        me.wait_for("saw the end of loader")

    ranks.start(on_rank, 2)
    found = diagnose(server, "stalled", [CULPRIT], [0])
    assert found["chain"][-1]["text"].startswith("rank 0 is in connect of")
    mend(server, ranks, "loader")


def test_a_watched_script_that_goes_on_with_a_client_finishes_only_once(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()
        me.wait_for("watched")
        with meshkeeper.MeshClient(job="job"):
            kit.total(1)

    launch = ranks.start(on_rank, 2)
    await_verdict(server, "healthy")
    ranks.signal("watched")
    launch.results()
    wait_until(lambda: server.get("jobs")[0].state == "idle")
    assert kinds(server) == ["started", "started", "finished"]


@pytest.mark.slow
def test_waits_inside_ddp_fsdp2_and_dtensor_are_followed_under_share(server, ranks):
    wrappers = ("DDP", "FSDP2", "DTensor")

    def on_rank(me):
        meshkeeper.share("job")
        kit.init_world()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        layers = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
        ddp = DistributedDataParallel(layers, process_group=mesh.get_group("dp"), bucket_cap_mb=1)
        fsdp = fully_shard(nn.Linear(600, 4), mesh=mesh["dp"])
        shards = distribute_tensor(torch.ones(4, 4), mesh["dp"], [Shard(0)])
        steps = (
            lambda: ddp(torch.ones(1, 600)).sum().backward(),
            lambda: fsdp(torch.ones(1, 600)).sum().backward(),
            lambda: shards.full_tensor().sum(),
        )
        for culprit, (wrapper, step) in enumerate(zip(wrappers, steps, strict=True)):
            for number in range(5):
                if (me.rank, number) == (culprit, 3):
                    me.wait_for(f"mend {wrapper}")
                step()
                kit.total(1, mesh.get_group("tp"))
            me.wait_for(f"saw the end of {wrapper}")

    launch = ranks.start(on_rank)
    for culprit, wrapper in enumerate(wrappers):
        diagnose(server, "stalled", [culprit], {0, 1, 2, 3} - {culprit})
        mend(server, ranks, wrapper)
    launch.results()
