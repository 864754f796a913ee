"""torch's own ways to save and load, on one rank."""

import io
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

from meshkeeper._torch.patches import saves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("has_memory", [False, True])
def test_what_torch_saves_loads_here_and_without_meshkeeper(memories, run, monkeypatch, has_memory):
    files = memories.start_round("ab")[0]
    if has_memory:
        monkeypatch.setenv("MESHKEEPER_MEMORY", memories.agents[1])
    monkeypatch.setattr(os, "sync", lambda: pytest.fail("the whole machine was synced"))
    state, url = {"weight": torch.rand(700_000), "step": 1}, f"meshkeeper://{run}"
    dcp.save({**state, "step": 0}, checkpoint_id=f"{url}/last")
    dcp.async_save(state, checkpoint_id=f"{url}/last").result()
    dcp.save(state, checkpoint_id=f"{url}/own", use_collectives=False)
    assert torch.serialization.get_crc32_options()
    torch.save(state, files.open(f"{url}/one.pt", "wb"))
    assert torch.equal(torch.load(files.open(f"{url}/one.pt"))["weight"], state["weight"])
    for path in (f"{url}/last", f"{url}/own", run / "last", run / "own"):
        dcp.load(loaded := {"weight": torch.zeros(700_000), "step": -1}, checkpoint_id=path)
        assert torch.equal(loaded["weight"], state["weight"]) and loaded["step"] == 1
        if path == f"{url}/own":
            assert memories.finish() == []
    assert sorted(os.listdir(run)) == ["last", "one.pt", "own"]


def test_a_save_that_fails_leaves_the_last_version_whole(memories, run, monkeypatch):
    def fail(data, stream):
        if isinstance(stream, io.BytesIO):
            return plain(data, stream)
        stream.write(b"half")
        raise RuntimeError("no more")

    memories.start_round("a")
    monkeypatch.setenv("MESHKEEPER_MEMORY", memories.agents[0])
    url, plain = f"meshkeeper://{run}/last", torch.save
    dcp.save({"weight": torch.ones(4)}, checkpoint_id=url)
    writer = FsspecWriter(url)
    saves._remove_old_metadata(lambda *_: None, writer, [dcp.SavePlan([])])
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(dcp.CheckpointException, match="no more"):
        dcp.save({"weight": torch.zeros(4)}, checkpoint_id=url)
    dcp.load(loaded := {"weight": torch.zeros(4)}, checkpoint_id=url)
    assert loaded["weight"].all()
    assert memories.finish() == []
    dcp.load(loaded := {"weight": torch.zeros(4)}, checkpoint_id=run / "last")
    assert loaded["weight"].all()
