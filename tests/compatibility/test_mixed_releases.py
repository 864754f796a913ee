"""Real processes of the last release beside today's, as during an upgrade."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.compatibility.releases import TODAY
from tests.support.ranks import LOOPBACK
from tests.support.waiting import wait_until
from tests.support.watched import ScriptedJob

JOB = "job-42"
MESH = f"name: {JOB}\ndims: [{{name: dp, size: -1}}, {{name: tp, size: 1}}]\n"
TRAINED = [
    {"sums": [3.0, rank + 1.0, 3.0, 3.0], "reused": True, "tag": "mk-02b96ebb1ba87e1ad125371d"}
    for rank in range(2)
]


class Trainer:
    """A running `trainer.py`."""

    def __init__(self, process):
        self._process = process

    def start(self, service, folder, program="meshes", ranks=(0, 1), timeout=60, pauses=False):
        self._files = [folder / f"{rank}.json" for rank in ranks]
        order = {"address": service.address, "job": JOB, "program": program, "ranks": ranks}
        order |= {"folder": str(folder), "timeout": timeout, "pauses": pauses}
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return self

    def results(self):
        """Of each rank: what it returned, or its exit code if that is not 0."""
        codes = json.loads(self._process.stdout.readline())
        pairs = zip(codes, self._files, strict=True)
        return [code or json.loads(file.read_text()) for code, file in pairs]


@contextmanager
def trainer(release):
    command = [sys.executable, Path(__file__).with_name("trainer.py")]
    env = release.environment(MESHKEEPER_HOST="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield Trainer(process)


@pytest.fixture(scope="module")
def old_ranks(released):
    with trainer(released) as running:
        yield running


@pytest.fixture(scope="module")
def new_ranks():
    with trainer(TODAY) as running:
        yield running


@pytest.fixture
def mesh_file(tmp_path):
    (tmp_path / "mesh.yaml").write_text(MESH)
    return tmp_path / "mesh.yaml"


def contents(release, coordinator):
    """What is stored, as that release's command lists it."""
    found = {
        kind: json.loads(release.cli(coordinator, "get", kind, "-o", "json"))
        for kind in ("meshes", "groups", "jobs")
    }
    for job in found["jobs"]:
        del job["active_at"]  # An import counts as activity.
    return found


def test_the_old_client_runs_on_todays_coordinator_and_sidecar(
    released, old_ranks, mesh_file, tmp_path, cores
):
    with TODAY.coordinator(tmp_path / "store.db") as coordinator:
        released.cli(coordinator, "apply", "-f", mesh_file)
        assert old_ranks.start(coordinator, tmp_path).results() == TRAINED
        with TODAY.sidecar(coordinator) as sidecar:
            assert old_ranks.start(sidecar, tmp_path).results() == TRAINED


def test_the_old_client_gets_templates_and_links(released, old_ranks, mesh_file, tmp_path, cores):
    mesh_file.write_text("{template: line, dims: [{name: dp, size: -1}]}")
    with TODAY.coordinator(tmp_path / "store.db") as coordinator:
        released.cli(coordinator, "apply", "-f", mesh_file)
        results = old_ranks.start(coordinator, tmp_path, "template_and_link").results()
    assert results == [[["dp"], 3.0]] * 2


@contextmanager
def upgrade(released, folder):
    """Yields the old coordinator, an old sidecar, and a function that replaces the coordinator.

    That function waits for the ranks to pause, and lets them go on afterwards.
    """
    with ExitStack() as old, ExitStack() as rest:
        rest.callback((folder / "go").touch)
        coordinator = old.enter_context(released.coordinator(folder / "store.db"))

        def replace_the_coordinator():
            wait_until(lambda: len(list(folder.glob("paused-*"))) == 2)
            old.close()
            rest.enter_context(TODAY.coordinator(folder / "store.db", coordinator.address))
            (folder / "go").touch()

        with released.sidecar(coordinator) as sidecar:
            yield coordinator, sidecar, replace_the_coordinator


def test_an_old_job_carries_on_under_a_new_coordinator(
    released, old_ranks, mesh_file, tmp_path, cores
):
    with upgrade(released, tmp_path) as (coordinator, sidecar, replace_the_coordinator):
        released.cli(coordinator, "apply", "-f", mesh_file)
        old_ranks.start(sidecar, tmp_path, pauses=True)
        replace_the_coordinator()
        assert old_ranks.results() == TRAINED


def test_an_old_elastic_job_recovers_with_its_spare_under_a_new_coordinator(
    released, old_ranks, tmp_path, cores
):
    with upgrade(released, tmp_path) as (_, sidecar, replace_the_coordinator):
        old_ranks.start(sidecar, tmp_path, "elastic", ranks=(0, 1, "spare"), pauses=True)
        replace_the_coordinator()
        first, second = ({"step": 6, "sum": 18.0, "rank": rank} for rank in range(2))
        assert old_ranks.results() == [first, -signal.SIGKILL, second]


@pytest.mark.slow
def test_a_hang_is_named_through_the_old_sidecar(released, tmp_path):
    with (
        TODAY.coordinator(tmp_path / "store.db") as coordinator,
        released.sidecar(coordinator) as sidecar,
        ScriptedJob(sidecar.address) as job,
    ):
        job.stall(3)
        wait_until(lambda: len(job.blames) == 3)
        found = json.loads(TODAY.cli(coordinator, "diagnose", JOB, "-o", "json"))
    assert [(c["rank"], c["reason"]) for c in found["culprits"]] == [(3, "is in no operation")]


@pytest.mark.slow
def test_an_old_store_and_archive_open_whole(
    released, old_ranks, new_ranks, mesh_file, tmp_path, cores
):
    store, archive = tmp_path / "store.db", tmp_path / "archive"
    with released.coordinator(store) as coordinator:
        released.cli(coordinator, "apply", "-f", mesh_file)
        assert old_ranks.start(coordinator, tmp_path).results() == TRAINED
        released.cli(coordinator, "export", archive)
        written = contents(released, coordinator)
    assert [len(written[kind]) for kind in ("meshes", "groups", "jobs")] == [2, 4, 1]
    with TODAY.coordinator(tmp_path / "empty.db") as coordinator:
        TODAY.cli(coordinator, "import", archive)
        assert contents(released, coordinator) == written
    with TODAY.coordinator(store) as coordinator:
        assert contents(released, coordinator) == written
        assert new_ranks.start(coordinator, tmp_path).results() == TRAINED


def test_a_job_of_both_releases_is_told_so(old_ranks, new_ranks, tmp_path, cores):
    release = TODAY.python("-m", "meshkeeper", "--version").split()[-1]
    with TODAY.coordinator(tmp_path / "store.db") as coordinator:
        old_ranks.start(coordinator, tmp_path, ranks=[0], timeout=3)
        new_ranks.start(coordinator, tmp_path, ranks=[1], timeout=3)
        results = old_ranks.results() + new_ranks.results()
    for result in results:
        assert "0.2.0" in result["message"]
        assert release in result["message"]
