"""Real scripts under `meshkeeper launch` resume from memory, and leave plain files."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.client.agent.kit import LAUNCH, STOCK
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.slow


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def lines(cluster):
    path = cluster.folder / "log"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def sources(cluster):
    return [entry.source for entry in cluster.timeline() if entry.kind == "restored"]


@pytest.mark.parametrize("kind", ["fsdp", *long("pipeline")])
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


@pytest.mark.parametrize("launcher", ["launch", *long("torchrun")])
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


@pytest.mark.parametrize("kind", ["sharded", *long("ddp", "FSDPStrategy")])
def test_lightning_resumes_from_memory(cluster, kind):
    program = (SCRIPTS / "protected_lightning.py", cluster.folder, kind)
    assert cluster.start("a", "--nproc-per-node", 2, "--no-warm", program=program).status() == 0
    log = lines(cluster)
    assert [step for step, _ in log] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10]
    assert log[4] == log[5]
    assert sorted(os.listdir(cluster.folder / "checkpoints")) == ["last.ckpt", "step=10.ckpt"]
    assert sources(cluster) == ["memory"]


@pytest.mark.parametrize("state_dict_type", long("SHARDED_STATE_DICT", "FULL_STATE_DICT"))
def test_a_trainer_with_fsdp_on_two_nodes_resumes_from_memory(cluster, state_dict_type):
    program = (SCRIPTS / "protected_trainer.py", cluster.folder, state_dict_type)
    nodes = [cluster.start(name, "--nnodes", 2, "--no-warm", program=program) for name in "ab"]
    assert [node.status(180) for node in nodes] == [0, 0]
    log = lines(cluster)
    assert [step for step, _ in log] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]
    assert log[4:6] == log[6:8]
    assert sorted(os.listdir(cluster.folder / "run")) == ["checkpoint-10", "checkpoint-8"]
    assert "pytorch_model_fsdp" in str(os.listdir(cluster.folder / "run/checkpoint-10"))
    assert sources(cluster) == ["memory"]


@pytest.mark.parametrize("mode", long("disabled", "async"))
def test_torchtitans_manager_needs_only_its_folder(cluster, mode):
    python = ROOT / ".venv-torchtitan/bin/python"
    if not python.exists():
        pytest.skip("`make test-framework-torchtitan` installs torchtitan")
    how = {"launcher": (python, *LAUNCH[1:]), "is_forked": False}
    program = (SCRIPTS / "with_torchtitan.py", cluster.folder, mode)
    assert cluster.start("a", "--nproc-per-node", 2, program=program, **how).status(180) == 0
    log = lines(cluster)
    assert [step for step, _ in log] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10]
    assert log[4] == log[5]
    assert sorted(os.listdir(cluster.folder / "run")) == ["step-10", "step-8"]
    assert sources(cluster) == ["memory"]
