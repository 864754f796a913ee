"""Runs a framework on 8 Gloo ranks, stock and under `meshkeeper run --share`, and compares.

Usage: python tests/frameworks/compare.py NAME [ROUNDS], in the framework's environment.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORLD_SIZE = 8


def launch(name, *, share):
    """Each rank's findings."""
    script = Path(__file__).with_name(f"with_{name}.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, f"--nproc-per-node={WORLD_SIZE}"]
    with tempfile.TemporaryDirectory() as folder:
        if share:
            # A fresh coordinator each time: equal tags then owe nothing to its store.
            local = [sys.executable, "-m", "meshkeeper", "local", "--"]
            report = ["--report", f"{folder}/report-{{rank}}.json"]
            command = [*local, *command, "-m", "meshkeeper", "run", "--share", *report]
        done = subprocess.run(
            [*command, script, folder],
            env={**os.environ, "MESHKEEPER_JOB": name, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}{name} failed with status {done.returncode}")
        kinds = ["probe", "report"] if share else ["probe"]
        return [
            {kind: json.loads(Path(folder, f"{kind}-{rank}.json").read_text()) for kind in kinds}
            for rank in range(WORLD_SIZE)
        ]


def check(stock_runs, shared_runs):
    for run in shared_runs:
        for stock, first, shared in zip(stock_runs[0], shared_runs[0], run, strict=True):
            probe, report = shared["probe"], shared["report"]
            assert probe["results"], "the framework made no groups"
            assert probe["results"] == stock["probe"]["results"], "collectives differ"
            assert probe["losses"] == stock["probe"]["losses"], "losses differ"
            assert probe["names"] == first["probe"]["names"], "tags changed with a restart"
            assert report["requested"] == stock["probe"]["built"], "a request went unseen"
            assert report["distinct"] == report["built"] == probe["built"], "a group is built twice"


def show(name, stock_runs, shared_runs):
    first = shared_runs[0][0]
    roles, losses = len(first["probe"]["results"]), len(first["probe"]["losses"])
    print(f"{name}: identical on all ranks: collectives on {roles} groups, {losses} losses")
    print("  rules:", sorted({group["rule"] for group in first["report"]["groups"]} - {None}))
    for figure in ("built", "built_fake", "threads", "init_ms", "groups_ms"):
        cells = []
        for runs in (stock_runs, shared_runs):
            values = [run[0]["probe"][figure] for run in runs]
            cells.append(f"{statistics.median(values):.0f} ({min(values):.0f}-{max(values):.0f})")
        print(f"  {figure:<10} stock {cells[0]:<20} shared {cells[1]}")


def main(name, rounds="3"):
    if int(rounds) < 2:
        sys.exit("comparing tags across a restart takes at least 2 rounds")
    pairs = [(launch(name, share=False), launch(name, share=True)) for _ in range(int(rounds))]
    stock_runs, shared_runs = zip(*pairs, strict=True)
    check(stock_runs, shared_runs)
    show(name, stock_runs, shared_runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
