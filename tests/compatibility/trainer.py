"""Ranks that run on any release. They are forked, since importing torch is most of their time."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from meshkeeper import MeshClient, MeshkeeperError

SPARE = "spare"


def total(group, rank):
    tensor = torch.tensor([rank + 1.0])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def pause(order, rank):
    """If the order says so, wait here until the test has changed the coordinator."""
    folder = Path(order["folder"])
    if order["pauses"]:
        (folder / f"paused-{rank}").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)


def meshes(order, rank):
    job = order["job"]
    with MeshClient(order["address"], job, rank, 2, "cpu") as client:
        applied = client.get_mesh(job)
        pause(order, rank)
        defined = client.get_mesh(f"{job}/own", (1, 2), ("pp", "ep"))
        side = client.new_group(range(2), lane="side")
        client.release(side)
        side = client.new_group(range(2), lane="side")
        groups = [applied.get_group("dp"), applied.get_group("tp"), defined.get_group("ep"), side]
        return {
            "sums": [total(group, rank) for group in groups],
            "reused": groups[0] is groups[2],
            "tag": side.group_name,
        }


def template_and_link(order, rank):
    """Each rank is a job of its own."""
    with MeshClient(order["address"], f"side-{rank}", 0, 1, "cpu") as client:
        mesh = client.get_mesh(f"side-{rank}", template="line")
        link = client.link("weights", {"side-0": None, "side-1": None})
        return [mesh.mesh_dim_names, total(link, rank)]


def elastic(order, rank):
    """Rank 1 dies in the fourth of six steps, after the pause."""
    seat = {"spare": True} if rank == SPARE else {"rank": rank, "world_size": 2}
    with MeshClient(order["address"], order["job"], device="cpu", **seat) as client:
        for attempt in client.attempts():
            with attempt:
                mesh = client.get_mesh(order["job"], (-1,), ("dp",))
                state = attempt.restore(mesh, replicated="dp") or {"step": 0, "sum": 0.0}
                while state["step"] < 6:
                    if state["step"] == 2:
                        pause(order, rank)
                    if state["step"] == 3 and rank == 1:
                        os.kill(os.getpid(), signal.SIGKILL)
                    state["sum"] += total(mesh.get_group("dp"), dist.get_rank())
                    state["step"] += 1
                    attempt.commit(state)
                result = {**state, "rank": dist.get_rank()}
    return result


def run(order, rank):
    try:
        result = globals()[order["program"]](order, rank)
    except MeshkeeperError as error:
        result = {"error": type(error).__name__, "message": str(error)}
    (Path(order["folder"]) / f"{rank}.json").write_text(json.dumps(result))


def serve():
    """Each line of the input is a job to run, and is answered with a line of exit codes."""
    print("ready", flush=True)
    for order in map(json.loads, sys.stdin):
        os.environ["MESHKEEPER_TIMEOUT"] = str(order["timeout"])
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run, args=(order, rank)) for rank in order["ranks"]]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        print(json.dumps([process.exitcode for process in ranks]), flush=True)


if __name__ == "__main__":
    serve()
