"""Runs a framework on 8 Gloo ranks, stock and under `meshkeeper run --share`, and compares.

Usage, in the framework's environment: meshkeeper local -- python compare.py NAME ROUNDS
"""

import importlib
import json
import multiprocessing
import os
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# Loaded before the fork, as the framework is. Optimizers import dynamo at their first use.
import torch._dynamo  # noqa: F401

import meshkeeper.client  # noqa: F401
from meshkeeper.run._command.main import main as meshkeeper_run

WORLD_SIZE = 8
STOCK, AUDIT, SHARE = None, [], ["--share"]


def launch(start, name, mode, report=True):
    """Each rank's findings. `mode` is one of STOCK, AUDIT and SHARE."""
    os.environ["MESHKEEPER_JOB"] = name
    with tempfile.TemporaryDirectory() as folder:
        report = report and mode is not STOCK
        flags = [*(mode or []), *["--report", f"{folder}/report-{{rank}}.json"] * report]
        start(flags, [str(Path(__file__).with_name(f"with_{name}.py")), folder])
        kinds = ["probe", "report"] if report else ["probe"]
        return [
            {kind: json.loads(Path(folder, f"{kind}-{rank}.json").read_text()) for kind in kinds}
            for rank in range(WORLD_SIZE)
        ]


def with_torchrun(flags, command):
    """The manual's recipe. Every rank imports the framework, which takes most of the time."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={WORLD_SIZE}"]
    wrapper = ["-m", "meshkeeper", "run", *flags]
    done = subprocess.run(
        [sys.executable, *torchrun, *wrapper, *command], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}torchrun failed with status {done.returncode}")
    assert "UnsafeSharing" not in done.stderr, f"a false alarm: {done.stderr}"


def by_forking(flags, command):
    """From this process, which has the framework loaded."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])

    def run_rank(rank):
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(WORLD_SIZE))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        if flags:
            meshkeeper_run([*flags, *command])
        else:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=[str(r)], daemon=True) for r in range(WORLD_SIZE)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        if rank.exitcode:
            sys.exit(f"a rank failed with status {rank.exitcode}")


def check(stock_runs, shared_runs):
    for run in shared_runs:
        for stock, first, shared in zip(stock_runs[0], shared_runs[0], run, strict=True):
            probe = shared["probe"]
            assert probe["results"], "the framework made no groups"
            assert probe["results"] == stock["probe"]["results"], "collectives differ"
            assert probe["losses"] == stock["probe"]["losses"], "losses differ"
            assert probe["names"] == first["probe"]["names"], "tags changed with a restart"
            report = shared.get("report", first["report"])
            assert report["requested"] == stock["probe"]["built"], "a request went unseen"
            assert report["distinct"] == report["built"] == probe["built"], "a group is built twice"


def check_audit(stock_run, audited_run):
    for stock, audited in zip(stock_run, audited_run, strict=True):
        assert audited["probe"]["losses"] == stock["probe"]["losses"], "an audit changed the losses"
        for kind in ("unsafe", "leaks"):
            assert not audited["report"][kind], f"a false alarm: {audited['report'][kind]}"


def show(name, stock_runs, shared_runs, first):
    roles, losses = len(first["probe"]["results"]), len(first["probe"]["losses"])
    print(f"{name}: identical on all ranks: collectives on {roles} groups, {losses} losses")
    print("  rules:", sorted({group["rule"] for group in first["report"]["groups"]} - {None}))
    for figure in ("built", "built_fake", "threads", "init_ms", "groups_ms"):
        cells = []
        for runs in (stock_runs, shared_runs):
            values = [run[0]["probe"][figure] for run in runs]
            cells.append(f"{statistics.median(values):.0f} ({min(values):.0f}-{max(values):.0f})")
        print(f"  {figure:<10} stock {cells[0]:<20} shared {cells[1]}")


def measure(name, rounds):
    importlib.import_module(f"with_{name}")
    # A report is written again after each request, which a real run has no need of.
    runs = [launch(by_forking, name, mode, report=False) for mode in [STOCK, SHARE] * rounds]
    return runs[::2], runs[1::2]


def main(name, rounds):
    stock_runs, shared_runs = measure(name, int(rounds))
    reported = launch(with_torchrun, name, SHARE)
    check(stock_runs, [reported, *shared_runs])
    check_audit(stock_runs[0], launch(by_forking, name, AUDIT))
    show(name, stock_runs, shared_runs, reported[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
