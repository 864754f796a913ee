"""Joining, closing and exiting leave nothing behind."""

import gc
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from meshkeeper import (
    CoordinatorUnavailableError,
    InvalidConfigError,
    MeshClient,
    MeshkeeperError,
    MeshNotFoundError,
    MissingRanksError,
)
from meshkeeper._runtime.ballot import Ballot
from tests.client.kit import (
    device,
    in_both_worlds,
    join,
    members,
    noise,
    on_both_backends,
    refusal,
    script_environment,
    subgroups,
    usage,
)
from tests.support.ranks import free_port
from tests.support.waiting import wait_until


@in_both_worlds
@on_both_backends
def test_the_last_close_leaves_and_destroys_only_a_default_group_of_its_own(server, ranks, world):
    def work(me):
        with join(world) as first:
            second = MeshClient()
            second.new_group(lane="x")
        assert "closed" in refusal(MeshkeeperError, first.new_group)
        first.close()
        assert subgroups() == 1
        me.sync()
        second.close()
        assert dist.is_initialized() == (world == "user-made")
        assert not dist.is_initialized() or (subgroups(), members()) == (0, [0, 1])
        with MeshClient(job="next", device=device()) as third:
            assert members(third.new_group(lane="x")) == [0, 1]

    ranks.run(work, 2)
    wait_until(lambda: {job.state for job in server.get("jobs")} == {"idle"})
    assert not server.describe("job").lost


def test_a_process_has_one_job_at_a_time(server, ranks):
    def work(me):
        assert "has no job" in refusal(InvalidConfigError, MeshClient().new_group)
        client = join()
        assert "belongs to job" in refusal(InvalidConfigError, MeshClient, job="other")
        assert "belongs to job" in refusal(InvalidConfigError, MeshClient, "127.0.0.1:1", "job")
        assert "contradict" in refusal(InvalidConfigError, MeshClient, job="job", world_size=2)
        assert "process's job, job" in refusal(MeshNotFoundError, client.get_mesh, "other", (1,))

    ranks.run(work, 1)


def test_a_failed_call_on_the_class_leaves_no_client_open(server, ranks):
    def work(me):
        refusal(CoordinatorUnavailableError, MeshClient.get_mesh, "job")
        with MeshClient(address, device="cpu", timeout=60) as client:
            assert MeshClient.get_mesh("job", (1,)) is client.get_mesh("job")
        assert not dist.is_initialized()

    address = server.address
    ranks.run(
        work, 1, {"MESHKEEPER_ADDRESS": f"127.0.0.1:{free_port()}", "MESHKEEPER_TIMEOUT": 0.1}
    )


def test_the_place_comes_from_arguments_or_from_a_per_node_launch(server, ranks):
    def work(me):
        if me.rank == 0:
            MeshClient(job="job", rank=0, world_size=4, device="cpu")
        else:
            MeshClient(device="cpu")
        return dist.get_rank(), members()

    def env(rank):
        if rank == 0:
            return {"RANK": "junk", "WORLD_SIZE": None, "LOCAL_RANK": -1, "MESHKEEPER_JOB": "not"}
        local = {"RANK": rank % 2, "LOCAL_RANK": rank % 2, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        node = {"MESHKEEPER_NODE_RANK": rank // 2, "MESHKEEPER_NODES": 2}
        return {**local, **node, "MESHKEEPER_JOB": "job"}

    assert ranks.run(work, env=env) == [(rank, [0, 1, 2, 3]) for rank in range(4)]


# It forks a pair of ranks for each ending, so that torch is imported once.
ENDINGS = """
import atexit, os, sys
import torch, torch.distributed as dist

def late():
    if ending == "late-handler":
        assert MeshClient.get_mesh(ending) is mesh
        dist.barrier(mesh.get_group())
        try:
            client.new_group(lane="new")
        except MeshkeeperError as error:
            # One write, or the two ranks' lines could run into each other.
            os.write(1, ("refused" if "exiting" in str(error) else str(error)).encode() + b"\\n")
        client.close()

ending = None
atexit.register(late)
from meshkeeper import MeshClient, MeshkeeperError

for name in sys.argv[1:]:
    children = []
    for rank in range(2):
        children.append(os.fork())
        if children[-1] == 0:
            ending = name
            break
    if ending:
        break
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(name, *codes, flush=True)
else:
    os._exit(0)

if ending.startswith("user"):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{ending}", rank=rank, world_size=2)
client = MeshClient(job=ending, rank=rank, world_size=2, device="cpu")
mesh = client.get_mesh(ending, (2,), lane="x")
dist.barrier(mesh.get_group())
if ending.endswith("close"):
    client.close()
if ending.endswith("destroy"):
    dist.destroy_process_group()
if ending == "crash":
    sys.excepthook = lambda *_: None
    raise RuntimeError
"""


@pytest.mark.slow
def test_a_process_exits_cleanly_and_silently_however_it_ends(server, cores, tmp_path):
    clean = ["nothing", "close", "destroy", "user-nothing", "user-close", "user-destroy"]
    (tmp_path / "script.py").write_text(ENDINGS)
    done = subprocess.run(
        [sys.executable, "script.py", *clean, "late-handler", "crash"],
        cwd=tmp_path,
        env=script_environment(MESHKEEPER_ADDRESS=server.address),
        capture_output=True,
        text=True,
    )
    assert not noise(done.stderr)
    assert noise(done.stdout) == [
        *(f"{name} 0 0" for name in clean),
        *("refused", "refused", "late-handler 0 0", "crash 1 1"),
    ]
    wait_until(lambda: {job.state for job in server.get("jobs")} == {"idle"})
    assert [job.name for job in server.get("jobs") if server.describe(job.name).lost] == ["crash"]


def test_nobody_gets_a_group_to_release_while_a_member_is_still_connecting(server, ranks):
    def work(me):
        def connect_slowly(*args, **kwargs):
            made = plain(*args, **kwargs)
            me.wait_for("gave up")
            return made

        client, plain = join(), c10d._new_process_group_helper
        if me.rank == 1:
            mock.patch.object(c10d, "_new_process_group_helper", connect_slowly).start()
            refusal(MissingRanksError, client.new_group, lane="slow")
        else:
            me.wait_for("asked")
            refusal(MissingRanksError, MeshClient(timeout=1).new_group, lane="slow")
        me.sync()
        me.signal("gave up")
        return subgroups()

    launch = ranks.start(work, 2)
    wait_until(lambda: [w.rank for w in server.get("workers") if w.state == "waiting"] == [1])
    ranks.signal("asked")
    assert launch.results() == [0, 0]


def test_the_store_s_host_may_exit_as_soon_as_it_has_its_group(server, ranks):
    def work(me):
        def vote(ballot, timeout):
            plain(ballot, timeout)
            me.wait_for("gone")
            return plain(ballot, timeout)  # As if the host had gone before this rank had read.

        client, plain = join("user-made"), Ballot.vote
        if me.rank == 1:
            mock.patch.object(Ballot, "vote", vote).start()
        return client.new_group(lane="last").size()

    launch = ranks.start(work, 2)
    wait_until(lambda: launch.processes[0].exitcode == 0)
    ranks.signal("gone")
    assert launch.results() == [2, 2]


@pytest.mark.slow
def test_cycles_of_get_and_release_leave_threads_descriptors_and_memory_flat(server, ranks):
    cycles = int(os.environ.get("RELEASE_CYCLES", "150"))

    def work(me):
        client = join()

        def after(count):
            for _ in range(count):
                mesh = client.get_mesh("job", (1, 2), ("dp", "tp"), lane="x")
                assert members(mesh.get_group("tp")) == [0, 1]
                client.release(mesh)
            me.sync()
            gc.collect()
            memory = {
                # Hundreds of tuples come and go between two counts. Anything in them still counts.
                "objects": sum(type(each) is not tuple for each in gc.get_objects()),
                "KiB": psutil.Process().memory_info().rss >> 10,
            }
            return {**usage(), **memory}

        first, last = after(50), after(cycles)
        # A count may catch a thread that is just ending, or that gRPC hasn't named yet.
        wait_until(lambda: usage()["threads"] <= first["threads"], what="no more threads")
        return first, last

    for before, after in ranks.run(work, 2):
        print(f"\n{cycles} cycles: {before} -> {after}")
        assert after["descriptors"] <= before["descriptors"]
        assert after["objects"] - before["objects"] < 75
        # torch itself keeps a little for each group that it has built, such as its store keys.
        assert after["KiB"] - before["KiB"] < 2048 + 6 * cycles


def test_joining_and_closing_again_and_again_leaves_nothing_behind(server, ranks):
    def work(me):
        def cycle():
            with join() as client:
                assert members(client.new_group(lane="x")) == [0, 1]

        cycle()
        before = usage()
        for _ in range(10):
            cycle()
        wait_until(lambda: all(usage()[what] <= before[what] for what in before), 30)

    ranks.run(work, 2)
