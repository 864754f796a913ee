"""The files of examples/slurm, as the guide uses them."""

import re
import shlex
import string
import subprocess

import pytest

from meshkeeper import AccessDeniedError
from tests.support.calls import Operator
from tests.support.certificates import Authority
from tests.support.programs import ROOT
from tests.support.resuming import STEPS, assert_resumed, await_a_spare
from tests.support.servers import Server
from tests.support.slurm import Slurm

EXAMPLES = ROOT / "examples"


@pytest.fixture
def slurm(env):
    with Slurm("node-0", "node-1", "node-2") as running:
        env |= running.variables
        yield running


@pytest.fixture
def sbatch(slurm, env, tmp_path):
    def submit(*arguments, **variables):
        flags = ["--output=output", "--open-mode=append", EXAMPLES / "slurm/train.sbatch"]
        command = ["sbatch", *flags, *arguments]
        subprocess.run(command, cwd=tmp_path, env=env | variables, check=True)

    return submit


@pytest.mark.slow
def test_a_job_with_a_coordinator_of_its_own_outlives_a_node(start, slurm, sbatch, tmp_path):
    variables = {"COORDINATOR_HOST": "127.0.0.1", "MESH_FILE": str(EXAMPLES / "mesh.yaml")}
    variables["MESHKEEPER_HOST"] = "127.0.0.1"
    # The shell that submits it has credentials for another coordinator.
    variables |= {"MESHKEEPER_TLS_CA": "other.crt", "MESHKEEPER_TOKEN_FILE": "other"}
    sbatch(EXAMPLES / "resume.py", "checkpoint.pt", f"--steps={STEPS}", **variables)

    output = (tmp_path / "output").read_text
    # The batch script runs on node-0, and Slurm can't do without that one.
    lost = min({"node-1", "node-2"} - {await_a_spare(output)})
    assert start("scontrol", "update", f"nodename={lost}", "state=down", "reason=test").wait() == 0

    ask = "source meshkeeper-1/env; {} meshkeeper describe example"
    allowed, refused = (start("bash", "-c", ask.format(x)) for x in ("", "MESHKEEPER_TOKEN="))
    assert (allowed.wait(), refused.wait()) == (0, 1)
    assert "AccessDeniedError" in output()

    assert slurm.await_jobs() == ["COMPLETED"]
    assert_resumed(output(), lost)
    assert not list(tmp_path.glob("meshkeeper-*"))


@pytest.mark.slow
def test_a_job_completes_only_if_as_many_nodes_succeed_as_it_needs(slurm, sbatch, env, tmp_path):
    """In place of the launcher, a program succeeds on the nodes that its last argument names."""
    launcher = tmp_path / "meshkeeper"
    launcher.write_text(
        '#!/bin/bash\necho "$MESHKEEPER_ADDRESS $*"\n[[ $4 = *$SLURMD_NODENAME* ]]\n'
    )
    launcher.chmod(0o755)
    env |= {"PATH": f"{tmp_path}:{env['PATH']}", "MESHKEEPER_ADDRESS": "unix:lasting"}
    sbatch("node-1,node-2")
    sbatch("node-1")
    sbatch("node-1", SPARES="3")
    assert slurm.await_jobs() == ["COMPLETED", "FAILED", "FAILED"]
    output = (tmp_path / "output").read_text()
    assert output.count("unix:lasting launch --nnodes=2 --drain-status=75 node-1") == 6
    assert "SPARES is 3; set it to a number below the job's 3 nodes" in output


def test_the_unit_s_command_serves_with_the_files_that_systemd_gives_it(tmp_path):
    unit = (EXAMPLES / "slurm/meshkeeper.service").read_text().replace("\\\n", "")
    authority = Authority(tmp_path)
    pair = authority.issue()
    files = {"tokens": "secret", "server.crt": pair.cert.read_text()}
    files["server.key"] = pair.key.read_text()
    for name, source in re.findall("^LoadCredential=(.*):/etc/meshkeeper/(.*)", unit, re.MULTILINE):
        (tmp_path / name).write_text(files[source])
    line = string.Template(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1])
    words = shlex.split(line.substitute(STATE_DIRECTORY=tmp_path, CREDENTIALS_DIRECTORY=tmp_path))
    assert words[1:4] == ["serve", "--listen", ":7470"]
    with Server(tmp_path / "server", *words[4:]) as server:
        assert Operator(server.address, token="secret", ca=authority.ca).jobs() == []
        with pytest.raises(AccessDeniedError):
            Operator(server.address, ca=authority.ca).jobs()
    assert (tmp_path / "meshkeeper.db").exists()
