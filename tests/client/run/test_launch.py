"""The command, on scripts that load torch themselves."""

import json
import os
import subprocess
import sys

import pytest

from tests.client.run.helpers import NO_LANES
from tests.support.ranks import free_port

RUN = ["-m", "meshkeeper", "run"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

TRAIN = """\
import atexit, importlib.util, os, sys
assert "torch" not in sys.modules and importlib.util.find_spec("torch")
os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"  # Read once, as torch loads.
{first_import}
import torch, torch.distributed as dist
groups = []
atexit.register(lambda: [dist.destroy_process_group(group) for group in groups])
dist.init_process_group("gloo")
for _ in range(3):
    groups += dist.new_subgroups(1)[:1]
groups.append(dist.new_group())
assert dist.get_debug_level() == dist.DebugLevel.INFO and ("grpc" in sys.modules) == {loads_grpc}
dist.barrier()
"""


@pytest.fixture
def python(cores, tmp_path):
    def python(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )

    return python


@pytest.mark.slow
def test_an_audit_reports_after_an_exception(python, tmp_path):
    script = TRAIN.format(first_import="", loads_grpc=False) + "assert dist.get_rank(), 'gave up'"
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "rules.yaml").write_text(NO_LANES)
    done = python(*TORCHRUN, *RUN, "--report", "groups.json", "--rules", "rules.yaml", "train.py")
    assert done.returncode == 1
    assert "[rank0]: AssertionError: gave up" in done.stderr
    assert (
        "meshkeeper: process groups of rank 0: 4 requested, 1 distinct, 4 built\n"
        "  the group of rank 0 (gloo): 3 requested, 3 built, rule merge\n"
        "    train.py:10 (3 times)\n"
        "  the group of ranks 0-1 (gloo): 1 requested, 1 built, duplicates the default group, "
        "rule merge\n"
        "    train.py:11\n"
    ) in done.stderr
    duplicate = json.loads((tmp_path / "groups.json").read_text())["duplicates"][0]
    assert (duplicate["ranks"], duplicate["sites"]) == ([0], ["train.py:10"])


@pytest.mark.slow
def test_sharing_under_torchrun(python, server, tmp_path):
    # The client is then halfway through its own import when torch arrives.
    script = TRAIN.format(first_import="from meshkeeper import MeshClient", loads_grpc=True)
    (tmp_path / "train.py").write_text(script)
    variables = {"MESHKEEPER_ADDRESS": server.address, "MESHKEEPER_JOB": "job"}
    done = python(*TORCHRUN, *RUN, "--share", "-m", "train", **variables)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.count("meshkeeper: process groups") == 1
    assert "4 requested, 2 distinct, 2 built" in done.stderr
    assert len(server.get("groups", "job")) == 4  # Each rank's, the side channel, the default.


def test_rules_are_written_by_an_audit_only(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )
    refused = python(*RUN, "--share", "--write-rules", "rules.yaml", "train.py")
    assert refused.returncode == 2
    assert "not allowed with argument --share" in refused.stderr
    done = python(*RUN, "--write-rules", "rules.yaml", "train.py")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "rules.yaml").exists()


def test_an_absent_coordinator_is_one_clear_error(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )
    address = f"unix:{tmp_path}/absent"
    variables = {
        "MESHKEEPER_ADDRESS": address,
        "MESHKEEPER_JOB": "job",
        "MESHKEEPER_TIMEOUT": "0.5",
    }
    done = python(*RUN, "--share", "train.py", **variables)
    assert done.returncode == 1
    assert "CoordinatorUnavailableError" in done.stderr
    assert address in done.stderr
    assert "Traceback" not in done.stderr


SPAWNS = """\
import sys, torch.distributed as dist, torch.multiprocessing as mp

def main(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
    assert dist.new_subgroups(1)[0].group_name == dist.new_subgroups(1)[0].group_name
    dist.barrier()

if __name__ == "__main__":
    mp.start_processes(main, nprocs=2, start_method=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_the_script_starts_are_shared(python, server, tmp_path, method):
    (tmp_path / "train.py").write_text(SPAWNS)
    variables = {"MESHKEEPER_ADDRESS": server.address, "MESHKEEPER_JOB": "job"}
    script = ["train.py", str(tmp_path / "store"), method]
    done = python(*RUN, "--share", "--report", "groups.json", *script, **variables)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    report = json.loads((tmp_path / "groups.json").read_text())
    assert (report["requested"], report["built"]) == (2, 1)


def test_ranks_that_are_new_programs_get_a_warning(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])"
    )
    done = python(*RUN, "--share", "train.py", MESHKEEPER_JOB="job")
    assert done.returncode == 0, done.stderr
    assert "nothing was shared, because this process never called" in done.stderr


CHECKPOINTS = """\
import meshkeeper
meshkeeper.share("job", report="groups.json")
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    dist.init_process_group("gloo")
    dcp.async_save(
        {"weight": torch.ones(2)},
        checkpoint_id="saved",
        process_group=dist.new_group(),
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
    ).result()
"""


@pytest.mark.slow
def test_a_checkpoint_helper_does_not_claim_its_parents_rank(python, server, tmp_path):
    (tmp_path / "train.py").write_text(CHECKPOINTS)
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MESHKEEPER_TIMEOUT": "20"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    done = python("train.py", MESHKEEPER_ADDRESS=server.address, **variables)
    assert done.returncode == 0, done.stderr
    assert "not shared, because a rank of the job started this process" in done.stderr
    assert (tmp_path / "saved" / ".metadata").exists()
    assert json.loads((tmp_path / "groups.json").read_text())["requested"] == 1
