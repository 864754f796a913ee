"""`meshkeeper launch` takes torchrun's flags, and gives a script what torchrun would."""

import os
import signal
import sys

import pytest

from meshkeeper.cli.main import main
from tests.client.agent.kit import SCRIPTS, STOCK, are_gone
from tests.support.ports import free_port

PROBE = SCRIPTS / "probe.py"
OF_A_ROUND = {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
OF_A_LAUNCH = {"MASTER_ADDR", "TORCHELASTIC_RUN_ID"}
OF_WATCHING = {"GRPC_ENABLE_FORK_SUPPORT", "GRPC_VERBOSITY"}


def differences(one, other):
    """The names of the facts and of the variables that differ, apart from Meshkeeper's own."""
    one, other = ({**start, **start["variables"]} for start in (one, other))
    names = {name for name in one | other if one.get(name) != other.get(name)}
    return {name for name in names if not name.startswith("MESHKEEPER_")} - {"pid", "variables"}


def of_rank_1(starts):
    return [start for start in starts if start["variables"]["RANK"] == "1"]


@pytest.mark.slow
@pytest.mark.parametrize("program", [[PROBE], ["-m", "scripts.probe"]], ids=["script", "module"])
def test_a_script_sees_the_same_under_torchrun_at_a_cold_start_and_at_a_warm_one(
    idle_cluster, program
):
    cluster = idle_cluster
    (cluster.folder / "scripts").symlink_to(SCRIPTS)
    if program == [PROBE]:  # The working folder is not on a script's path.
        (cluster.folder / "grpc.py").write_text("raise SystemExit('not the real one')")
    cluster.env |= {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "3", "PET_ROLE": "trainer"}
    words = (*program, cluster.folder, "--check", "--h", "", "two words", "${local_rank}")
    stock = cluster.start("a", "--standalone", launcher=STOCK, program=words)
    cluster.starts(2)
    node = cluster.start("b", "--standalone", program=words)
    cluster.starts(4)
    standbys = node.standbys(2)
    os.kill(cluster.starts(4)[-1]["pid"], signal.SIGKILL)
    under_torchrun, cold, warm = of_rank_1(cluster.starts(6))
    cluster.finish()
    assert (stock.status(), node.status()) == (0, 0)
    assert warm["pid"] in standbys
    assert differences(cold, warm) == OF_A_ROUND
    assert differences(under_torchrun, cold) <= OF_A_ROUND | OF_A_LAUNCH | OF_WATCHING


@pytest.mark.slow
def test_logs_go_where_torchruns_flags_send_them_in_each_round(idle_cluster):
    cluster, port = idle_cluster, free_port()
    flags = ["--nproc_per_node=2", "--log-dir=logs", "--tee=1", "--redirects=2"]
    flags += ["--local-ranks-filter=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    node = cluster.start("a", *flags, program=(PROBE, cluster.folder), is_forked=False)
    node.standbys(2)
    os.kill(cluster.starts(2)[0]["pid"], signal.SIGKILL)
    variables = [start["variables"] for start in cluster.starts(4)]
    cluster.finish()
    assert node.status() == 0
    assert {(v["MASTER_ADDR"], v["MASTER_PORT"]) for v in variables} == {("127.0.0.1", str(port))}
    shown = [line for line in node.output.splitlines() if "to std" in line]
    assert shown == ["[default1]:to stdout 0", "[default1]:to stdout 1"]
    logs = {path.parts[-3:]: path.read_text() for path in cluster.folder.glob("logs/*/*/*/std*")}
    assert logs == {
        (f"attempt_{attempt}", rank, f"{stream}.log"): f"to {stream} {attempt}\n"
        for attempt in "01"
        for rank in "01"
        for stream in ("stdout", "stderr")
    }


def test_another_program_gets_torchruns_variables_and_signals_and_is_restarted(idle_cluster):
    line = "echo rank $RANK$GRPC_VERBOSITY, $(grep SigIgn /proc/self/status); exit 3"
    stock = idle_cluster.start("a", "--no-python", launcher=STOCK, program=("sh", "-c", line))
    node = idle_cluster.start("b", "--no-python", program=("sh", "-c", line))
    assert (stock.status(), node.status()) == (1, 1)
    signals = next(text for text in stock.output.splitlines() if "SigIgn" in text).split(",")[1]
    assert node.output.count(f"rank 0,{signals}\n") == 3
    assert node.output.endswith("rank 0 on b exited with status 3\n")


def test_a_second_ctrl_c_ends_workers_that_ignore_the_first(idle_cluster):
    line = "trap 'echo saving' INT; echo training; while true; do sleep 1; done"
    node = idle_cluster.start("a", "--no-python", "--tee=3", program=("sh", "-c", line))
    node.says("training")
    processes = node.processes()
    node.signal(signal.SIGINT)
    node.says("saving")
    node.signal(signal.SIGINT)
    assert node.status() == 128 + signal.SIGINT
    assert are_gone(processes)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--run-path", PROBE], "--run-path"),
        (["--rdzv-backend=etcd", PROBE], "--rdzv-backend"),
        (["--rdzv-conf=protocol=https", PROBE], "--rdzv-conf"),
        (["--nnodes=3:2", PROBE], "--nnodes"),
        (["--nnodes=2", "--standalone", PROBE], "--standalone"),
        (["--nproc-per-node=0", PROBE], "--nproc-per-node"),
        (["--master-port=70000", PROBE], "--master-port"),
        (["--rules=rules.yaml", PROBE], "--rules"),
        (["--share", "--no-python", sys.executable, PROBE], "--share"),
        (["--no-python", "no-such-program"], "no-such-program"),
        (["no-such-script.py"], "no-such-script.py"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(words, named, capsys):
    assert main(["launch", *map(str, words)]) == 2
    assert named in capsys.readouterr().err
