"""Whose variables give a process its place. tests/client/launching has the real launchers."""

import os
import socket

import pytest

from meshkeeper import InvalidConfigError
from meshkeeper._arguments import launchers, settings
from meshkeeper._arguments.settings import Place
from meshkeeper._runtime import addresses
from meshkeeper.run import _child_processes, _watch

TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 0}
MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
BATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_LOCALID": 0}
STEP = {**BATCH, "SLURM_STEP_ID": 0, "SLURM_PROCID": 6, "SLURM_LOCALID": 2}
PREFIXES = ("MESHKEEPER_", "SLURM_", "OMPI_", "PMI", "LOCAL_", "MASTER_", "RANK", "WORLD_SIZE")


@pytest.fixture
def use(monkeypatch):
    def replace(variables):
        for name in [name for name in os.environ if name.startswith(PREFIXES)]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    settings._warn_of_being_alone.cache_clear()
    return replace


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({**STEP, **MPI, **TORCHRUN}, (1, 2, 0)),
        ({**STEP, **MPI}, (3, 4, 1)),
        ({**BATCH, **MPI, "RANK": "", "WORLD_SIZE": " ", "LOCAL_RANK": -1}, (3, 4, 1)),
        ({**STEP, "PMI_SIZE": 8}, (6, 8, 2)),
        ({**STEP, "SLURM_STEP_NUM_TASKS": 7}, (6, 7, 2)),  # srun --preserve-env
        ({**STEP, "RANK": 6, "WORLD_SIZE": 7}, (6, 7, 2)),  # The last task is a spare.
        ({**STEP, "RANK": 13, "WORLD_SIZE": 16}, (13, 16, None)),  # Each task spawns two ranks.
    ],
)
def test_the_innermost_launcher_gives_the_place(use, caplog, variables, expected):
    use(variables)
    place = settings.place(None, None, None)
    assert (place.rank, place.world_size, launchers.local_rank(place.rank)) == expected
    assert not caplog.messages


def test_a_spare_has_a_local_rank_without_a_rank(use):
    use(STEP)
    assert launchers.local_rank(None) == 2


def test_only_a_node_s_first_task_warns_that_nothing_is_watched(use, caplog, monkeypatch):
    monkeypatch.setattr(_watch, "_has_warned", False)
    for variables in (STEP, {**BATCH, **MPI}, {**STEP, "SLURM_LOCALID": 0}):
        assert not caplog.messages
        use(variables)
        _watch.watch()
    assert "nothing is watched" in caplog.text


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({}, "start it with torchrun, srun or mpirun"),
        (BATCH, "only with srun"),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0}, "only with srun"),  # sbatch without --ntasks
        ({"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8}, "only with srun"),  # salloc
        ({**BATCH, "SLURM_STEP_ID": 0xFFFFFFFA}, "only with srun"),  # salloc's interactive step
        ({**BATCH, "SLURM_STEP_ID": -6}, "only with srun"),
        ({**BATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}, "only with srun"),
    ],
)
def test_without_a_launcher_it_is_a_world_of_one_and_says_so_once(use, caplog, variables, advice):
    use(variables)
    assert settings.place(0, 1, None) == settings.place(None, None, Place(0, 1))
    assert not caplog.messages
    assert settings.place(None, None, None) == settings.place(None, None, None) == Place(0, 1)
    (warning,) = caplog.messages
    assert "a world of one" in warning
    assert advice in warning


@pytest.mark.parametrize(
    ("variables", "arguments", "problem"),
    [
        ({"RANK": 0}, (None, None), "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": 1}, (None, None), "RANK is not set"),
        ({}, (0, None), "WORLD_SIZE is not set"),
        (BATCH, (None, 8), "RANK is not set"),
        ({**STEP, **MPI, "RANK": 3}, (None, None), "WORLD_SIZE is not set"),
        ({**STEP, "WORLD_SIZE": 8}, (None, None), "RANK is not set"),
        ({**STEP, "OMPI_COMM_WORLD_RANK": 6}, (None, None), "OMPI_COMM_WORLD_SIZE is not set"),
        ({"OMPI_COMM_WORLD_SIZE": 4}, (None, None), "OMPI_COMM_WORLD_RANK is not set"),
        ({**STEP, "SLURM_NTASKS": ""}, (None, None), "SLURM_NTASKS is not set"),
        ({**STEP, "SLURM_PROCID": ""}, (None, None), "SLURM_PROCID is not set"),
        ({**STEP, "SLURM_PROCID": "x"}, (None, None), "SLURM_PROCID is 'x'"),
        ({"PMI_SIZE": 4}, (None, None), "RANK is not set, and PMI_SIZE"),
        ({**STEP, "PMI_SIZE": 32}, (None, None), "RANK is not set, and PMI_SIZE"),
    ],
)
def test_half_a_place_is_an_error_that_names_the_rest(use, variables, arguments, problem):
    use(variables)
    with pytest.raises(InvalidConfigError, match=f"^{problem}"):
        settings.place(*arguments, None)
    assert settings.place(1, 2, None) == Place(1, 2)


def test_a_launch_has_one_id_on_all_its_nodes_and_no_other_has_it(use):
    def id_of(*parts):
        use({name: value for part in parts for name, value in part.items()})
        return settings.scheduler_id()

    key = "OMPI_MCA_orte_precondition_transports"
    mpi = {**MPI, "PMIX_NAMESPACE": 741933057, key: "6dd8-2e7d"}
    assert id_of(mpi, BATCH) == id_of(mpi, STEP)
    others = [{key: "e611-6726"}, {"PMIX_NAMESPACE": "prterun-node-16549@1", key: ""}, {}]
    ids = [id_of(mpi, other) for other in others]
    others = [{"SLURM_STEP_ID": 1}, {"SLURM_JOB_ID": 8}, {"SLURM_RESTART_COUNT": 1}, {}]
    ids += [id_of(STEP, other) for other in others]
    assert len(set(ids) - {""}) == 7


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({**STEP, "SLURM_STEP_NUM_NODES": 1}, "127.0.0.1"),
        ({**STEP, "SLURM_STEP_NUM_NODES": 2}, "node-1"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}, "127.0.0.1"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}, "node-1"),
    ],
)
def test_other_hosts_are_never_sent_to_loopback(use, monkeypatch, variables, expected):
    use(variables)
    monkeypatch.setattr(socket, "gethostname", lambda: "node-1")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(2, 2, 0, "", ("127.0.1.1", 9))])
    assert addresses.of_worker(("127.0.0.1:7000",)) == expected


def test_a_task_s_smaller_world_does_not_claim_the_job(use):
    use(STEP)
    reason = _child_processes.why_not_the_jobs("job", 2, _child_processes.launch_size())
    assert reason == "it has only 2 of the launch's 8 processes (SLURM_NTASKS)"
    assert not _child_processes.why_not_the_jobs("job", 8, _child_processes.launch_size())
