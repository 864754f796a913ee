"""How much training is left while workers are killed: `launch`, `attempts()` and their rivals.

Two Gloo ranks train a transformer with DDP on loopback. They are killed in turn, at the start of
each period. A useful step is one that no rank had done before; one that torchft makes with a single
replica counts as half. Spares and torchft's standbys are all started beforehand, as they would be
on hosts of their own. Shares are of the steps of a plain job, which runs before and after each way.
"""

import argparse
import contextlib
import json
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.servers import Server
from tests.support.waiting import wait_until

RANKS = 2
WARM_UP_STEPS = 4
TITLES = {
    "torchrun": "`torchrun` restart from a checkpoint",
    "torchft": "torchft with a standby",
    "launch": "`meshkeeper launch`, with that checkpoint in memory",
    "attempts": "`attempts()` with a spare",
}


class Job(contextlib.ExitStack):
    def __init__(self, folder, args):
        super().__init__()
        (folder / "run").mkdir(parents=True)
        self.folder, self.args = folder, args
        self.replace = lambda rank: None
        """Called after each kill, for a way that doesn't replace a rank by itself."""
        self._processes, self._killed, self._random = [], set(), random.Random(0)
        self._log = self.enter_context((folder / "log").open("w"))

    def start(self, way, *flags, python=sys.executable, launcher=(), **variables):
        env = {name: text for name, text in os.environ.items() if "MESHKEEPER_" not in name}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"}
        env |= {name: str(value) for name, value in variables.items()}
        command = [python, *launcher, "-m", "benchmarks.elastic.worker", way, self.folder]
        command += [f"--batch={self.args.batch}", *flags]
        output = {"stdout": self._log, "stderr": self._log}
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, bufsize=0, **output)
        self._processes.append(self.enter_context(process))
        self.callback(_kill_family, process)
        return process

    def wait(self, condition, what):
        try:
            wait_until(lambda: self._stop_if_a_worker_failed() or condition(), 300, what)
        except TimeoutError as error:
            self._stop(error)

    def _stop_if_a_worker_failed(self):
        if any((process.poll() or 0) > 0 for process in self._processes):
            self._stop("A worker failed by itself.")

    def _stop(self, reason):
        sys.exit(f"{(self.folder / 'log').read_text()}\n{reason}")

    def await_ready(self, processes):
        paths = [self.folder / f"ready-{process.pid}" for process in processes]
        self.wait(lambda: all(path.exists() for path in paths), "the workers to start")

    def records(self):
        lines = [
            line for p in self.folder.glob("steps-*") for line in p.read_text().split("\n")[:-1]
        ]
        return sorted(map(json.loads, lines), key=lambda record: record["ended"])

    def await_steps(self):
        """Until the job runs at its full speed, with no rank that has been killed."""

        def warm():
            full = [r for r in self.records() if r["replicas"] == RANKS]
            # torchrun ends the survivors too, so only each rank's latest process counts.
            running = set({r["rank"]: r["pid"] for r in full}.values()) - self._killed
            pids = [r["pid"] for r in full]
            return sum(pids.count(pid) >= WARM_UP_STEPS for pid in running) == RANKS

        self.wait(warm, "steps on every rank")

    def measure(self, seconds, period=None):
        self.await_steps()
        start, kills = time.monotonic(), []
        for number in range(int(seconds // period) if period else 0):
            moment = start + number * period + self._random.uniform(0, 0.5)  # Anywhere in a step.
            time.sleep(max(0, moment - time.monotonic()))
            rank = (len(self._killed) + 1) % RANKS
            pid = [r["pid"] for r in self.records() if r["rank"] == rank][-1]
            if pid in self._killed:
                self._stop(f"Rank {rank} was not back in time: pass longer --periods")
            kills.append(time.monotonic())
            os.kill(pid, signal.SIGKILL)
            self._killed.add(pid)
            self.replace(rank)
        time.sleep(max(0, start + seconds - time.monotonic()))
        self._stop_if_a_worker_failed()
        return Outcome(self.records(), start, seconds, kills)


def _kill_family(process):
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def start_torchrun(job, kills):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += [f"--nproc-per-node={RANKS}", f"--max-restarts={kills}"]
    job.start("torchrun", *(_saving(job, "") if kills else []), launcher=launcher)


def start_launch(job, kills):
    launcher = ["-m", "meshkeeper", "launch", f"--nproc-per-node={RANKS}"]
    launcher += [f"--max-restarts={kills}"]
    job.start("torchrun", *_saving(job, "meshkeeper://"), launcher=launcher)
    # The first standbys' imports belong to the job's start, and not to its steady state.
    job.await_steps()
    steps = len(job.records())
    job.wait(lambda: len(job.records()) > steps + 100, "the standbys")


def _saving(job, scheme):
    every = job.args.checkpoint_every
    return f"--checkpoint={scheme}{job.folder}/run/latest.pt", f"--checkpoint-every={every}"


def start_attempts(job, kills):
    server = job.enter_context(Server(job.folder / "server"))
    common = {"MESHKEEPER_ADDRESS": server.address, "MESHKEEPER_HOST": "127.0.0.1"}
    job.await_ready([job.start("attempts", MESHKEEPER_SPARE=1, **common) for _ in range(kills)])
    for rank in range(RANKS):
        job.start("attempts", RANK=rank, WORLD_SIZE=RANKS, **common)


def start_torchft(job, kills):
    python = job.args.torchft_python
    job.await_ready([job.start("lighthouse", python=python)])
    address = f"http://127.0.0.1:{(job.folder / 'port').read_text()}"
    waiting = [
        job.start("torchft", python=python, TORCHFT_LIGHTHOUSE=address, no_proxy="127.0.0.1")
        for _ in range(RANKS + kills)
    ]
    job.await_ready(waiting)
    job.replace = lambda rank: waiting.pop().stdin.write(b"%d\n" % rank)
    for rank in range(RANKS):
        job.replace(rank)


class Outcome:
    def __init__(self, records, start, seconds, kills):
        self.records, self.kills = records, kills
        firsts = {record["step"]: record for record in reversed(records)}
        useful = [r for r in firsts.values() if start < r["ended"] <= start + seconds]
        # Whole steps only, or a short run would be off by up to one.
        began = max(r["ended"] for r in firsts.values() if r["ended"] <= start)
        ended = max((r["ended"] for r in useful), default=0)
        span = ended - began if ended > max(kills, default=start) else seconds
        self.rate = sum(record["replicas"] / RANKS for record in useful) / span
        """Useful steps in a second."""

    def recoveries(self):
        """For each kill: seconds to the next step, to one on every rank, and the steps lost."""
        for killed in self.kills:
            before = [r for r in self.records if r["started"] < killed]
            old = {record["pid"] for record in before}
            # A standby of torchft may train alone from step 0 before it meets the survivor.
            useful = [r for r in self.records if r["pid"] in old or r["replicas"] == RANKS]
            after = [r for r in useful if r["started"] >= killed]
            if back := next((r for r in after if r["pid"] not in old), None):
                done = max(r["step"] for r in before if r["ended"] < killed)
                lost = done + 2 - after[0]["step"]  # With the one that was under way.
                yield after[0]["ended"] - killed, back["ended"] - killed, lost

    def commit_seconds(self):
        """The median, on the rank that came last: the other also waits for that rank."""
        by_step = {}
        for record in self.records:
            by_step.setdefault(record["step"], []).append(record["commit"])
        return statistics.median(map(min, by_step.values()))


def spread(values, digits=2):
    if not values:
        return "not within the run"
    figures = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return "{} s ({} to {})".format(*figures)


def main():
    starters = {"torchrun": start_torchrun, "torchft": start_torchft}
    starters |= {"launch": start_launch, "attempts": start_attempts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=starters, default=list(starters))
    parser.add_argument("--periods", nargs="+", type=float, default=[15, 60], metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=45, help="at each period, rounded up")
    parser.add_argument("--healthy-seconds", type=float, default=10, help="with no kill")
    parser.add_argument("--batch", type=int, default=12, help="of each rank; sets a step's time")
    parser.add_argument("--checkpoint-every", type=int, default=8, metavar="STEPS")
    parser.add_argument("--torchft-python", default=".venv-torchft/bin/python")
    args = parser.parse_args()
    if "torchft" in args.ways and not shutil.which(args.torchft_python):
        parser.error(f"there is no {args.torchft_python}. `make bench-elastic` installs it.")
    kills = {period: math.ceil(args.seconds / period) for period in args.periods}

    def run(way, kills):
        """One outcome with no kill, and one for each period."""
        with tempfile.TemporaryDirectory() as name, Job(Path(name) / "job", args) as job:
            starters[way](job, sum(kills.values()))
            healthy = job.measure(args.healthy_seconds)
            return [healthy, *(job.measure(n * period, period) for period, n in kills.items())]

    titles = ["way", "kill to next step", "to a step on every rank", "most steps lost", "no kill"]
    titles += [f"a kill every {period:g} s" for period in kills]
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}", flush=True)
    plain_rates, notes = [run("torchrun", {})[0].rate], []
    for way in args.ways:
        outcomes = run(way, kills)
        plain_rates.append(run("torchrun", {})[0].rate)
        plain = statistics.mean(plain_rates[-2:])  # A machine's speed drifts.
        recoveries = [recovery for outcome in outcomes for recovery in outcome.recoveries()]
        cells = [TITLES[way], *(spread([recovery[i] for recovery in recoveries]) for i in (0, 1))]
        cells.append(str(max((lost for *_, lost in recoveries), default="")))
        cells += [f"{outcome.rate / plain:.0%}" for outcome in outcomes]
        print(f"| {' | '.join(cells)} |", flush=True)
        if way == "attempts":
            cost = outcomes[0].commit_seconds()
            notes.append(f"`commit` takes {cost * 1000:.1f} ms, {cost * plain:.1%} of that.")
    print(f"\nA plain step takes {spread([1 / rate for rate in plain_rates], 3)}.", *notes)
    print(f"{os.cpu_count()} cores. Load {os.getloadavg()[1]:.1f}, of which {RANKS} is the job's.")


if __name__ == "__main__":
    main()
