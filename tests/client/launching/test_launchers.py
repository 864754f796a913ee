"""Real ranks under a real Slurm and a real Open MPI, with no RANK and no MASTER_ADDR."""

import json
import shutil
from pathlib import Path

import pytest

from tests.client.kit import waiting
from tests.support.programs import require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

MPIRUN = "mpirun --oversubscribe --bind-to none"


@pytest.fixture(autouse=True)
def script(tmp_path, env, server):
    shutil.copy(Path(__file__).with_name("add_up.py"), tmp_path)
    env["MESHKEEPER_ADDRESS"] = server.address


@pytest.mark.parametrize("launcher", ["srun --exact", MPIRUN], ids=["srun", "mpirun"])
def test_two_launches_in_one_allocation_never_mix(slurm, start, server, tmp_path, launcher):
    """Both have one job name, and rank 0 of the one waits beside rank 1 of the other."""
    require(launcher.split()[0])
    (tmp_path / "job.sh").write_text(
        "#!/bin/bash -e\n"
        f"{launcher} -n 2 python add_up.py 1 --late-rank 1 & first=$!\n"
        # Two that start together race to make Open MPI's folder, and one may fail.
        "until [ -e first-waits ]; do sleep 0.1; done\n"
        f"{launcher} -n 2 python add_up.py 100 --late-rank 0 & second=$!\n"
        "wait $first; wait $second\n"
    )
    job = start("salloc", "--ntasks=4", "bash", "-e", "job.sh")
    wait_until(lambda: waiting(server), 120, "a rank of the first launch")
    (tmp_path / "first-waits").touch()
    wait_until(lambda: sorted(waiting(server)) == [0, 1], 120, "one rank of each launch")
    assert not any(job.generation for job in server.get("jobs"))
    (tmp_path / "crossed").touch()
    assert job.wait() == 0
    assert results(tmp_path) == [
        {"rank": rank, "local_rank": rank, "world_size": 2, "sum": total}
        for total in (2, 200)
        for rank in (0, 1)
    ]
    assert "world of one" not in (tmp_path / "output").read_text()


def test_a_batch_script_that_forgets_srun_is_warned(slurm, start, tmp_path):
    """It is submitted from a step of one task, as from an interactive shell, and inherits that."""
    submit = ["sbatch", "--ntasks=4", "--output=output", "--open-mode=append"]
    assert start("srun", "--ntasks=1", *submit, "--wrap=python add_up.py 1").wait() == 0
    slurm.await_jobs()
    assert results(tmp_path) == [{"rank": 0, "local_rank": None, "world_size": 1, "sum": 1}]
    assert (tmp_path / "output").read_text().count("a world of one. Slurm starts") == 1


def test_an_unchanged_script_is_shared_under_mpirun_alone(start, server, tmp_path):
    require("mpirun")
    (tmp_path / "stock.py").write_text(
        "import os, torch.distributed as dist\n"
        "place = {'rank': int(os.environ['OMPI_COMM_WORLD_RANK']), 'world_size': 2}\n"
        "dist.init_process_group('gloo', f'file://{os.getcwd()}/store', **place)\n"
        "first, second = dist.new_group([0]), dist.new_group([0])\n"
        "assert dist.get_rank() or first.group_name == second.group_name\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    run = ["meshkeeper", "run", "--share", "stock.py"]
    assert start(*MPIRUN.split(), "-n", "2", *run, MESHKEEPER_JOB="job").wait() == 0
    assert [(job.name, job.world_size) for job in server.get("jobs")] == [("job", 2)]


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result-*"))]
