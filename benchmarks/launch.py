"""An unchanged Trainer script on two Gloo ranks, under `meshkeeper launch` and under torchrun.

It times a healthy step, and the way from a kill or a hang to the next step on both ranks.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.recovery import kill_family
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("launch_trainer.py")
BLOCK = 10
"""The steps in one turn of a job. The last of them saves a checkpoint."""
HANG_TIMEOUT = 6


class Job(contextlib.ExitStack):
    def __init__(self, folder, *launcher):
        super().__init__()
        self._folder, self._allowed = folder, 0
        (folder / "run").mkdir(parents=True)
        self._allow(BLOCK)
        env = {name: text for name, text in os.environ.items() if "MESHKEEPER_" not in name}
        # Otherwise torchrun's store outlives a restart, and Gloo may read old addresses from it.
        env |= {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=1000"]
        log = self.enter_context((folder / "log").open("w"))
        command = [*launcher, *flags, SCRIPT, folder, str(BLOCK)]
        self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.enter_context(self._process)
        self.callback(kill_family, self._process)

    def _allow(self, steps):
        self._allowed += steps
        (self._folder / "allowing").write_text(str(self._allowed))
        (self._folder / "allowing").replace(self._folder / "allowed")

    def wait_for_the_end_of_its_turn(self):
        def have_arrived():
            time.sleep(0.05)
            return len(list(self._folder.glob(f"waiting-*-{self._allowed}"))) >= 2

        try:
            wait_until(have_arrived, 120, "a turn's steps")
        except TimeoutError as error:
            sys.exit(f"{error}\n{(self._folder / 'log').read_text()}")

    def _steps(self, rank):
        return list(map(json.loads, (self._folder / f"rank-{rank}").read_text().splitlines()))

    def take_a_turn(self):
        """Returns the median time of a step."""
        self._allow(BLOCK)
        self.wait_for_the_end_of_its_turn()
        return statistics.median(step["ended"] - step["began"] for step in self._steps(0)[-BLOCK:])

    def time_fault(self, is_hang=False):
        """Seconds from rank 1's fault to the end of the next step."""
        if is_hang:
            (self._folder / "hang").touch()
        else:
            os.kill(self._steps(1)[-1]["pid"], signal.SIGKILL)
        began = time.monotonic()
        self.take_a_turn()
        return max(self._steps(rank)[-BLOCK]["ended"] for rank in (0, 1)) - began

    def time_warm_fault(self, is_hang=False):
        self.warm_standbys()
        return self.time_fault(is_hang)

    def helpers(self):
        """All of its processes but the workers."""
        agent, workers = psutil.Process(self._process.pid), [self._steps(r)[-1] for r in (0, 1)]
        family = [agent, *agent.children(recursive=True)]
        return [process for process in family if all(process.pid != w["pid"] for w in workers)]

    def warm_standbys(self):
        """Train until both standbys have done their imports, and return them."""
        while True:
            standbys = [p for p in self.helpers()[1:] if str(SCRIPT) in p.cmdline()]
            before = cpu_seconds(standbys)
            self.take_a_turn()
            if len(standbys) == 2 and cpu_seconds(standbys) - before < 0.02:
                return standbys


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def healthy_turns(jobs, count):
    """For each job: its median step in each turn, and its helpers' share of one core."""
    helpers, began = [job.helpers() for job in jobs], time.monotonic()
    before = list(map(cpu_seconds, helpers))
    steps = zip(*([job.take_a_turn() for job in jobs] for _ in range(count)), strict=True)
    seconds = time.monotonic() - began
    shares = [(cpu_seconds(now) - was) / seconds for now, was in zip(helpers, before, strict=True)]
    return list(steps), shares


def spread(values, unit="s", digits=2):
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle} {unit} ({low} to {high})"


def report(name, ours, theirs, outcome):
    print(f"| {name} | {ours} | {theirs} | {outcome} |", flush=True)


def measure(folder, rounds, turns, dlrover):
    if dlrover:
        with Job(folder / "dlrover", dlrover) as rival:
            rival.wait_for_the_end_of_its_turn()
            seconds = [rival.time_fault() for _ in range(rounds)]
        report("kill to next step, under DLRover", "", "", spread(seconds))
    torchrun = sys.executable, "-m", "torch.distributed.run"
    launch = sys.executable, "-m", "meshkeeper", "launch", f"--hang-timeout={HANG_TIMEOUT}"
    with Job(folder / "torchrun", *torchrun) as stock:
        stock.wait_for_the_end_of_its_turn()
        cold = [stock.time_fault() for _ in range(rounds)]
        with Job(folder / "launch", *launch) as job:
            job.wait_for_the_end_of_its_turn()
            memory = [standby.memory_full_info().uss / 2**20 for standby in job.warm_standbys()]
            report("a standby's own memory", spread(memory, "MiB", 0), "", "")

            steps, shares = healthy_turns([job, stock], turns)
            ratio = statistics.median(ours / theirs for ours, theirs in zip(*steps, strict=True))
            cells = (spread([1000 * step for step in turn], "ms", 1) for turn in steps)
            report("a healthy step", *cells, f"{ratio - 1:+.1%}; the goal is within 1%")
            report("a core's share for all but the workers", *(f"{s:.1%}" for s in shares), "")

            warm = [job.time_warm_fault() for _ in range(rounds)]
            ratio = statistics.median(warm) / statistics.median(cold)
            report(
                "kill to next step", spread(warm), spread(cold), f"{ratio:.2f}; the goal is 0.25"
            )

            hangs = [job.time_warm_fault(is_hang=True) for _ in range(rounds)]
            excess = statistics.median(hangs) - HANG_TIMEOUT
            outcome = f"{excess:.1f} s over `--hang-timeout {HANG_TIMEOUT}`; the goal is 5 s"
            report("hang to next step", spread(hangs), "the group's timeout", outcome)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="faults of each kind")
    parser.add_argument("--turns", type=int, default=60, help=f"of {BLOCK} healthy steps each")
    parser.add_argument("--dlrover", metavar="PROGRAM", help="a `dlrover-run` to time too")
    args = parser.parse_args()
    report("measure", "`meshkeeper launch`", "`torchrun`", "comparison")
    report(*["---"] * 4)
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), args.rounds, args.turns, args.dlrover)
    print(f"\nMedian and range; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
