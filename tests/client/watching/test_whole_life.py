"""A process is watched from its start until it has exited, and the first cause is the one named."""

import re
import signal

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import meshkeeper
from tests.client import kit
from tests.client.watching.jobs import (
    QUICK_THROUGHOUT,
    await_culprit,
    await_diagnosis,
    await_verdict,
    command,
    diagnose,
    kinds,
)
from tests.support.ports import free_port
from tests.support.waiting import wait_until

SERVER_FLAGS = QUICK_THROUGHOUT

HANGS_EVERYWHERE = """
import atexit, threading
rank = int(os.environ["RANK"])
hang("start", rank == 1)
import torch, torch.distributed as dist

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        hang("one loader", (rank, index) == (1, 2))
        hang("storage", index == 4)
        return torch.ones(1)

def upload():
    hang("thread", rank == 1)

def flush():
    hang("exit handler", rank == 1)

dist.init_process_group("gloo")
for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
    dist.all_reduce(batch)
threading.Thread(target=upload).start()
atexit.register(flush)
dist.destroy_process_group()
"""

RAISES = """
import sys, torch, torch.distributed as dist

def train():
    for step in range(5):
        if (dist.get_rank(), step) == (1, 3):
            raise ValueError("the loss is NaN")
        dist.all_reduce(torch.ones(1), group=group)

dist.init_process_group("gloo")
group = dist.new_group()
try:
    train()
finally:
    if sys.argv[1] == "barrier":
        dist.barrier()
    dist.destroy_process_group()
    del group
    hang("cleanup", os.environ["RANK"] == "1")
"""

CLOSES_ITS_CLIENT = """
import threading, torch, torch.distributed as dist, meshkeeper

def upload(rank):
    hang("thread", rank == 1)

with meshkeeper.MeshClient(device="cpu"):
    dist.all_reduce(torch.ones(1))
    threading.Thread(target=upload, args=(dist.get_rank(),)).start()
"""

STARTS_DIFFERENT_COLLECTIVES = """
import resource, torch, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dist.init_process_group("gloo")
hang("joining")
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(4))
else:
    dist.reduce_scatter_tensor(torch.ones(1000), torch.ones(2000))
"""


def has_ended(found):
    return found.ended_at


@pytest.mark.slow
def test_a_hang_is_named_by_its_line_from_before_torch_is_imported_to_the_exit_handlers(
    server, script
):
    loop = "for batch in"
    script.start(HANGS_EVERYWHERE, ranks=2)
    await_culprit(server, 1, script.line('"start"'))
    script.mend("start")

    await_culprit(server, 1, script.line(loop))
    found = await_diagnosis(server, lambda found: any(c.child.pid for c in found.culprits))
    assert script.line('"one loader"') in found.culprits[0].child.user_frame
    script.mend("one loader")

    found = await_diagnosis(server, lambda found: any(s.child.pid for s in found.stacks))
    (shared,) = found.stacks
    assert found.verdict == "quiet"
    assert script.line(loop) in shared.user_frame
    assert script.line('"storage"') in shared.child.user_frame
    script.mend("storage")

    for place in ("thread", "exit handler"):
        await_culprit(server, 1, script.line(f'"{place}"'))
        script.mend(place)
    assert script.exit_codes() == [0, 0]
    await_diagnosis(server, has_ended)
    assert {"finished"} == {"finished", "failed", "lost"} & set(kinds(server))


@pytest.mark.slow
def test_a_rank_that_has_closed_its_client_and_does_not_exit_is_named(server, script):
    script.start(CLOSES_ITS_CLIENT, ranks=2)
    await_culprit(server, 1, script.line('"thread"'))
    script.mend("thread")
    assert script.exit_codes() == [0, 0]
    await_diagnosis(server, has_ended)
    assert not {"failed", "lost"} & set(kinds(server))


@pytest.mark.slow
def test_an_exception_behind_a_finally_is_the_first_failure_in_each_of_two_launches(server, script):
    port = free_port()

    def failures():
        return [event for event in command(server, "events", "job") if event["kind"] == "failed"]

    script.start(RAISES, "destroy", ranks=2, port=port)
    wait_until(lambda: server.get("jobs") and "Connection" in script.output(), 40)
    script.mend("cleanup")  # So its peer's error is the first to end a process.
    assert script.exit_codes() == [1, 1]
    found = await_diagnosis(server, has_ended)
    assert [culprit.rank for culprit in found.culprits] == [1]
    assert script.line("raise ValueError") in found.culprits[0].user_frame
    earlier = failures()
    assert (earlier[0]["ranks"], "the loss is NaN" in earlier[0]["text"]) == ([1], True)

    script.start(RAISES, "barrier", ranks=2, port=port)
    await_diagnosis(server, lambda found: found.verdict == "mismatch")
    first = wait_until(lambda: failures()[len(earlier) :])[0]
    assert (first["ranks"], "the loss is NaN" in first["text"]) == ([1], True)
    await_diagnosis(server, lambda found: "the loss is NaN" in str(found))


def test_a_rank_that_never_started_is_named(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()

    ranks.start(on_rank, 3, only=[0, 1])
    found = diagnose(server, "stalled", [2], [0, 1])
    assert "init_process_group" in found["chain"][0]["text"]


def test_ranks_that_disagree_in_new_group_are_shown_with_their_call_sites(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()
        if me.rank == 1:
            dist.new_group([1, 2])
        else:
            dist.new_group([0, 1])
        dist.barrier()

    lines = [kit.site(offset).rpartition(":")[2] for offset in (-3, -5)]
    ranks.start(on_rank, 3)
    reasons = [culprit["reason"] for culprit in diagnose(server, "mismatch", [0, 1])["culprits"]]
    assert [reason.rpartition(":")[2] for reason in reasons] == lines
    assert "new_group #1 (ranks 1-2)" in reasons[1]


def test_a_rank_that_skips_new_group_is_named_and_the_scripts_mesh_is_known(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")
        kit.init_world()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for fault, step in (
            ("new_group", dist.new_group),
            ("reduce", lambda: kit.total(1, mesh.get_group("tp"))),
        ):
            kit.total(1)
            if me.rank == 1:
                me.wait_for(f"mend {fault}")
            step()
        kit.total(1)

    launch = ranks.start(on_rank)
    assert "new_group" in diagnose(server, "stalled", [1], [0, 2, 3])["chain"][-1]["text"]
    ranks.signal("mend new_group")
    await_diagnosis(server, lambda found: found.chain and " tp" in found.chain[-1].text)
    (mesh,) = wait_until(lambda: command(server, "describe", "job")["job"]["watched_meshes"], 10)
    assert "dp" in str(mesh)
    assert "tp" in str(mesh)
    ranks.signal("mend reduce")
    launch.results()


@pytest.mark.slow
def test_when_gloo_aborts_a_rank_the_diagnosis_says_what_was_last_started(server, script):
    script.start(STARTS_DIFFERENT_COLLECTIVES, ranks=2)
    await_verdict(server, "healthy")
    script.mend("joining")
    assert -signal.SIGABRT in script.exit_codes()
    found = await_diagnosis(server, has_ended)
    assert [culprit.rank for culprit in found.culprits] == [0]
    # Older releases of Gloo carry a reduce-scatter out as an all-reduce, and record it as one.
    last = r"rank 1 was last in (all_reduce|reduce_scatter) #1 \(float32\[2000\]\)"
    assert re.search(last, " ".join(found.notes))
    assert "a fatal signal: Aborted, in all_reduce" in found.headline
    assert "train.py" in found.culprits[0].user_frame
