"""Checkpoints in memory before an object store, which has no folders and can't rename.

`make test-s3` runs these, through s3fs and against moto's server on loopback.
"""

import os
import subprocess

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.client.checkpoint.kit import Memories, load, names_in, save, save_shards
from tests.client.checkpoint.test_launched import SCRIPTS, lines, sources
from tests.support.ports import free_port
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

BUCKET = "s3://bucket"
RUN = f"{BUCKET}/run"


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A file system with no cache, and an empty bucket."""
    port, log = free_port(), tmp_path / "moto.log"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    command = [ROOT / ".tools/moto/bin/moto_server", "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as moto:
        try:
            wait_until(lambda: "Running on" in log.read_text())
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            files = fsspec.filesystem("s3", use_listings_cache=False)
            files.mkdir(BUCKET)
            yield files
        finally:
            moto.kill()


def test_saves_overwrites_and_deletions_reach_it_across_restarts(s3, memories):
    for step, hosts in enumerate(("ab", "bc", "cd"), 1):
        files = memories.start_round(hosts)
        assert load(files[1], f"{RUN}/last") == (str(step - 1) if step > 1 else None)
        for name in (f"step-{step}", "last"):
            save(files, f"{RUN}/{name}", str(step))
        if step > 1:
            files[0].rm(f"{RUN}/step-{step - 1}", recursive=True)
        save_shards(files, f"{RUN}/unfinished", "never")
        memories.has_safe(f"{RUN}/last")
        if step < 3:
            memories.lose(hosts[0])
    assert memories.finish(has_succeeded=False) == []
    assert (names_in(s3, BUCKET), names_in(s3, RUN)) == (["run"], ["last", "step-3"])
    assert load(s3, f"{RUN}/last") == load(s3, f"{RUN}/step-3") == "3"
    with Memories("the next launch") as later:
        (files,) = later.start_round("e")
        assert (names_in(files, RUN), load(files, f"{RUN}/last")) == (["last", "step-3"], "3")


def test_a_file_that_does_not_fit_in_memory_is_written_through(s3, memories):
    files = memories.start_round("ab", limit=1 << 20)
    save(files, f"{RUN}/big", "big", size=12 << 20)
    assert load(files[0], f"{RUN}/big") == "big"
    assert memories.finish() == []
    assert load(s3, f"{RUN}/big") == "big"


def test_outside_a_launch_it_is_the_bucket_itself(s3):
    for value in (1.0, 2.0):
        dcp.save({"w": torch.full((4,), value)}, checkpoint_id=f"meshkeeper://{RUN}", no_dist=True)
    for url in (RUN, f"meshkeeper://{RUN}"):
        dcp.load(state := {"w": torch.zeros(4)}, checkpoint_id=url, no_dist=True)
        assert state["w"].tolist() == [2.0] * 4


def test_fsdp_loses_a_node_and_leaves_plain_objects(s3, cluster, server):
    program = (SCRIPTS / "sharded.py", cluster.folder, "fsdp", BUCKET)
    nodes = [cluster.start(name, "--nnodes", "1:2", "--no-warm", program=program) for name in "ab"]
    wait_until(lambda: len(lines(cluster)) >= 6 or not nodes[0].is_running, what="some saves")
    nodes[0].kill()
    (loaded,) = wait_until(lambda: [line for line in lines(cluster) if line["event"] == "loaded"])
    (cluster.folder / "stop").touch()
    assert nodes[1].status() == 0
    saved = next(line for line in lines(cluster) if line["step"] == loaded["step"])
    assert (loaded["digest"], sources(cluster)) == (saved["digest"], ["memory"])
    last = lines(cluster)[-1]["step"]
    assert set(names_in(s3, RUN)) == {f"step-{last - 1}", f"step-{last}"}
    assert names_in(s3, BUCKET) == ["run"]
    dcp.load(state := {"model": {"1.bias": torch.zeros(64)}}, checkpoint_id=f"{RUN}/step-{last}")
    assert state["model"]["1.bias"].any()
