"""Real scripts under `meshkeeper launch` resume from memory, and leave plain files."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.client.agent.kit import STOCK
from tests.support.waiting import wait_until

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.slow


def lines(cluster):
    path = cluster.folder / "log"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def sources(cluster):
    return [entry.source for entry in cluster.timeline() if entry.kind == "restored"]


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("pipeline", marks=pytest.mark.long)])
def test_a_model_with_no_replica_resumes_on_a_spare_and_then_smaller(cluster, kind):
    def start(name):
        program = (SCRIPTS / "sharded.py", cluster.folder, kind)
        return cluster.start(name, "--nnodes", "1:2", "--no-warm", program=program)

    def has_saved_after(loads):
        events = [line["event"] for line in lines(cluster)]
        assert all(node.is_running for node in running)
        return events.count("loaded") == loads and events[-4:] == ["saving"] * 4

    running = [start("a"), start("b")]
    wait_until(lambda: has_saved_after(0))
    running.append(start("c"))
    running[2].says("keeps c as a spare")
    for loads in (1, 2):
        running.pop(0).kill()
        wait_until(lambda: has_saved_after(loads))  # noqa: B023
    assert sources(cluster) == ["memory", "memory"]
    (cluster.folder / "stop").touch()
    assert running[0].status() == 0
    saved, worlds = {}, []
    for line in lines(cluster):
        if line["event"] == "saving":
            saved[line["step"]] = line["digest"]
        else:
            assert (line["digest"], line["step"] >= max(saved) - 2) == (saved[line["step"]], True)
            worlds.append(line["world"])
    assert worlds == [2, 1]
    last, run = lines(cluster)[-1]["step"], cluster.folder / "run"
    assert set(os.listdir(run)) == {f"step-{last - 1}", f"step-{last}"}
    assert not list(cluster.folder.glob(".meshkeeper-*"))
    dcp.load(loaded := {"model": {"1.bias": torch.zeros(64)}}, checkpoint_id=run / f"step-{last}")
    assert loaded["model"]["1.bias"].any()


@pytest.mark.parametrize("launcher", ["launch", pytest.param("torchrun", marks=pytest.mark.long)])
def test_a_trainer_that_is_killed_in_a_save_resumes_from_the_one_before(cluster, launcher):
    program, flags = (SCRIPTS / "protected_trainer.py", cluster.folder), ("--nproc-per-node", 2)
    if launcher == "launch":
        node = cluster.start("a", *flags, "--no-warm", program=program)
    else:  # With no memory, the same holds at storage.
        assert cluster.start("a", "--standalone", *flags, launcher=STOCK, program=program).status()
        script = program[0].read_text().replace("(6, 1)", "None")
        (again := cluster.folder / "again.py").write_text(script)
        node = cluster.start(
            "b", "--standalone", *flags, launcher=STOCK, program=(again, program[1])
        )
    assert node.status() == 0
    log = lines(cluster)
    assert [step for step, _ in log] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]
    assert log[4:6] == log[6:8]
    assert sorted(os.listdir(cluster.folder / "run")) == ["checkpoint-10", "checkpoint-8"]
    assert launcher != "launch" or sources(cluster) == ["memory"]


@pytest.mark.parametrize("kind", ["sharded", pytest.param("ddp", marks=pytest.mark.long)])
def test_lightning_resumes_from_memory(cluster, kind):
    program = (SCRIPTS / "protected_lightning.py", cluster.folder, kind)
    assert cluster.start("a", "--nproc-per-node", 2, "--no-warm", program=program).status() == 0
    log = lines(cluster)
    assert [step for step, _ in log] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10]
    assert log[4] == log[5]
    assert sorted(os.listdir(cluster.folder / "checkpoints")) == ["last.ckpt", "step=10.ckpt"]
    assert sources(cluster) == ["memory"]
