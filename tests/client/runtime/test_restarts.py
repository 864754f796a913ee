"""Tags and definitions outlive the workers that first asked for them."""

import json
import subprocess
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from meshkeeper import MeshClient, RankLostError
from meshkeeper_proto.model.mesh import Dim, Mesh
from tests.client.kit import (
    GRID,
    check_grid,
    device,
    in_both_worlds,
    init_world,
    join,
    members,
    names,
    on_both_backends,
    refusal,
    script_environment,
    torchrun,
    waiting,
    worker,
)
from tests.support.waiting import wait_until


def test_a_saved_dtensor_loads_after_a_restart_that_builds_other_groups_first(server, ranks):
    whole = torch.arange(16.0).view(4, 4)

    def save(me):
        mesh = join().get_mesh("job", **GRID)
        sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        torch.save(sharded, me.folder / f"{me.rank}.pt")

    def load(me, job):
        client = join(job=job)
        client.get_mesh(f"{job}/extra", mesh=[[0, 3], [2, 1]])
        client.get_mesh(job, **GRID)
        loaded = torch.load(me.folder / f"{me.rank}.pt", weights_only=False)
        assert torch.equal(loaded.full_tensor(), whole)

    ranks.run(save)
    server.stop()
    server.start()
    ranks.run(lambda me: load(me, "job"))
    ranks.run(lambda me: load(me, "another-job"))


@pytest.mark.slow
def test_a_warm_compile_cache_is_hit_after_a_restart(server, ranks, tmp_path):
    def work(me, extra):
        from torch._dynamo.utils import counters
        from torch._inductor import config

        client = join()
        if extra:
            client.get_mesh("job/extra", mesh=[0, 2])
        mesh = client.get_mesh("job/pair", mesh=[0, 1])
        if me.rank == 2:
            return None
        # The graph has no kernel of its own, so this spares every use of the C++ compiler.
        config.cpp.vec_isa_ok = False
        whole = torch.arange(16.0).view(4, 4)
        gather = torch.compile(
            lambda x: x.redistribute(mesh, [Replicate()]).to_local() @ whole, fullgraph=True
        )
        assert torch.equal(gather(distribute_tensor(whole, mesh, [Shard(0)])), whole @ whole)
        found = counters["inductor"]
        return found["fxgraph_cache_hit"], found["fxgraph_cache_miss"], names(mesh)[0]

    def env(rank):
        cache = tmp_path / f"cache-{rank}"
        return {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": 1}

    cold = ranks.run(lambda me: work(me, extra=False), 3, env)
    tag = cold[0][2]
    assert cold[:2] == [(0, 1, tag)] * 2
    assert any(tag in code.read_text() for code in (tmp_path / "cache-0").rglob("*.py"))
    assert ranks.run(lambda me: work(me, extra=True), 3, env)[:2] == [(1, 0, tag)] * 2


RESTARTED = """
import json, os, signal
import torch, torch.distributed as dist
from meshkeeper import MeshClient

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
group = MeshClient.get_mesh("job", (2,), ("x",), lane="x").get_group()
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total, group=group)
with open(f"{attempt}-{dist.get_rank()}.json", "w") as file:
    json.dump([group.group_name, int(total)], file)
dist.barrier()
if attempt == "0":
    os._exit(1) if dist.get_rank() else signal.pause()
"""


@pytest.mark.slow
def test_torchrun_restarts_its_workers_with_the_same_tags(server, cores, tmp_path):
    (tmp_path / "script.py").write_text(RESTARTED)
    done = subprocess.run(
        [*torchrun(2, "--max-restarts", "1"), "script.py"],
        cwd=tmp_path,
        env=script_environment(MESHKEEPER_ADDRESS=server.address, CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (tag,) = [group.tag for group in server.get("groups") if group.identity.lane]
    assert [json.loads(path.read_text()) for path in tmp_path.glob("*.json")] == [[tag, 3]] * 4
    assert server.get("jobs")[0].generation == 2


def test_initialising_again_over_a_store_with_stale_keys_joins_afresh(server, ranks):
    def work(me):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        store = dist.FileStore(str(me.folder / "store"), -1)
        seen = []
        for _ in range(3):
            # Plain torch would read its own stale addresses, so this world connects to nobody.
            dist.init_process_group("fake", store=store, rank=me.rank, world_size=4)
            mesh = MeshClient.get_mesh("job", **GRID, backend="gloo")
            check_grid(mesh)
            seen.append(names(mesh))
            me.sync()
            dist.destroy_process_group()
        assert seen == seen[:1] * 3

    ranks.run(work)


@in_both_worlds
@on_both_backends
def test_after_destroy_process_group_the_next_request_joins_afresh(server, ranks, world):
    def work(me):
        seen = []
        for job in ["job", "job", "next"]:
            if world == "user-made":  # On the same port, which the old store must have given up.
                init_world()
                assert not c10d._get_default_store().check(["used"])
                dist.barrier()
                c10d._get_default_store().set("used", "")
            mesh = MeshClient.get_mesh(job, **GRID)
            check_grid(mesh)
            seen.append(names(mesh))
            me.sync()
            dist.destroy_process_group()
            assert "meshkeeper" not in [thread.name for thread in threading.enumerate()]
            me.sync()
        assert seen == seen[:1] * 3

    ranks.run(work)
    assert {job.name: job.generation for job in server.get("jobs")} == {"job": 2, "next": 1}


@on_both_backends
def test_an_open_size_fits_each_new_world(server, ranks):
    def work(me, *definition):
        mesh = MeshClient(device=device()).get_mesh("job", *definition)
        assert members(mesh.get_group("dp")) == list(range(me.rank % 2, me.world_size, 2))
        return tuple(mesh.shape)

    assert ranks.run(lambda me: work(me, (-1, 2), ("dp", "tp")), 2) == [(1, 2)] * 2
    assert ranks.run(work, 4) == [(2, 2)] * 4
    assert [stored.version for stored in server.get("meshes")] == [1]


def test_an_apply_takes_effect_at_the_next_restart(server, ranks):
    def apply(size):
        server.apply(Mesh("job", (Dim("dp", -1), Dim("tp", size))))

    def work(me):
        client = join()
        if me.rank >= 2:
            me.wait_for("applied")
        client.release(client.get_mesh("job"))
        return tuple(client.get_mesh("job").shape)

    apply(4)
    joining = ranks.start(work, only=[0, 1])
    wait_until(lambda: len(waiting(server)) == 2)
    apply(2)
    late = ranks.start(work, only=[2, 3])
    wait_until(lambda: server.describe("job").pins and waiting(server) == [0, 1])
    apply(1)
    ranks.signal("applied")
    assert joining.results() + late.results() == [(2, 2)] * 4
    assert ranks.run(work) == [(4, 1)] * 4


def test_a_new_attempt_waits_for_the_last_worker_of_the_old_one(server, ranks):
    def old(me):
        client = join("user-made")
        client.new_group(lane="x")
        if me.rank == 1:
            me.wait_for("shut down")
            assert "rank 0" in refusal(RankLostError, client.new_group, lane="y")

    def new(me):
        return members(join().new_group(lane="x"))

    first = ranks.start(old, 2)
    wait_until(lambda: first.processes[0].exitcode == 0)
    second = ranks.start(new, 2)
    warning = f"waits for {worker(first, 1)} to go"
    wait_until(lambda: warning in second.output(1))
    ranks.signal("shut down")
    first.results()
    assert second.results() == [[0, 1]] * 2
    assert server.get("jobs")[0].generation == 2
