"""The time from a kill until every rank has done a step again: `recover()` and a full restart.

Four Gloo ranks on a 2x2 mesh run on loopback. A step is an all-reduce along each dim. There is no
model, so loading a checkpoint, which every way needs, is left out.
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

from tests.support.servers import Server
from tests.support.waiting import wait_until

JOB = "recovery"
WORLD_SIZE = 4
SHAPE, DIMS = (2, 2), ("dp", "tp")
WORKER = ["-m", "benchmarks.recovery", "--worker"]


def work(kind, folder):
    """A rank. It writes a file when it has done its first step beside a new set of processes."""
    import torch
    import torch.distributed as dist

    def train(mesh):
        def step():
            for dim in DIMS:
                total = torch.ones(1024)
                dist.all_reduce(total, group=mesh.get_group(dim))
                assert total[0] == 2

        step()
        record = {"pid": os.getpid(), "ready": ready, "stepped": time.monotonic()}
        with (folder / f"rank-{dist.get_rank()}").open("a") as records:
            records.write(json.dumps(record) + "\n")
        while True:
            time.sleep(0.01)
            step()

    if kind == "stock":
        ready = time.monotonic()
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun's store outlives an attempt, and so would the addresses in it.
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        train(dist.init_device_mesh("cpu", SHAPE, mesh_dim_names=DIMS))

    from meshkeeper import MeshClient, MeshkeeperError

    if kind == "spare":
        print("ready", flush=True)
        sys.stdin.readline()
    ready = time.monotonic()
    client = MeshClient(job=JOB, device="cpu")
    while True:
        with contextlib.suppress(RuntimeError, MeshkeeperError):
            train(client.get_mesh(JOB, SHAPE, DIMS))
        client.recover()


class Run(contextlib.ExitStack):
    """The processes of one job."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir()
        self._folder = folder
        self._log = self.enter_context((folder / "log").open("w"))
        self._rounds = 0
        self._pids = []

    def start(self, launcher, kind, **variables):
        env = {name: text for name, text in os.environ.items() if "MESHKEEPER_" not in name}
        env |= {"OMP_NUM_THREADS": "1", **{name: str(text) for name, text in variables.items()}}
        process = subprocess.Popen(
            [sys.executable, *launcher, *WORKER, kind, self._folder],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if kind == "spare" else self._log,
            stderr=self._log,
        )
        self.enter_context(process)
        self.callback(kill_family, process)
        return process

    def next_steps(self):
        """Every rank's next record."""
        self._rounds += 1
        paths = [self._folder / f"rank-{rank}" for rank in range(WORLD_SIZE)]

        def written():
            return all(p.exists() and p.read_text().count("\n") >= self._rounds for p in paths)

        try:
            wait_until(written, 300, "a step on every rank")
        except TimeoutError as error:
            sys.exit(f"{error}\n{(self._folder / 'log').read_text()}")
        records = [json.loads(path.read_text().splitlines()[self._rounds - 1]) for path in paths]
        self._pids = [record["pid"] for record in records]
        return records

    def time_kill(self, rank, then=lambda: None):
        """Seconds to the next step: from the kill, and from the last process's start-up."""
        killed = time.monotonic()
        os.kill(self._pids[rank], signal.SIGKILL)
        then()
        records = self.next_steps()
        stepped = max(record["stepped"] for record in records)
        return stepped - killed, stepped - max(record["ready"] for record in records)


def kill_family(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def torchrun(ranks, restarts):
    flags = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", "--standalone", *flags]


def full_restarts(folder, rounds):
    with Run(folder / "stock") as run:
        run.start(torchrun(WORLD_SIZE, rounds), "stock")
        run.next_steps()
        return [run.time_kill(3) for _ in range(rounds)]


def recoveries(folder, rounds):
    """With rank 3 restarted by its own torchrun, and with a spare for rank 2. Also the counters."""
    with Server(folder / "server") as server, Run(folder / "meshkeeper") as run:

        def node(number, launcher=(), kind="meshkeeper"):
            return run.start(
                launcher,
                kind,
                MESHKEEPER_ADDRESS=server.address,
                MESHKEEPER_HOST="127.0.0.1",
                MESHKEEPER_NODES=WORLD_SIZE,
                MESHKEEPER_NODE_RANK=number,
                LOCAL_RANK=0,
                LOCAL_WORLD_SIZE=1,
            )

        def counters():
            names = ("kept", "rebuilt", "live")
            suffix = {"kept": "_total", "rebuilt": "_total", "live": ""}
            return [server.metric(f"meshkeeper_groups_{name}{suffix[name]}") for name in names]

        def measure(rank, then=lambda: None):
            before = counters()
            times = run.time_kill(rank, then)
            # The workers report their groups in the background.
            wait_until(lambda: sum(counters()[:2]) == sum(before), what="the groups' reports")
            return *times, *(now - was for now, was in zip(counters()[:2], before, strict=False))

        for number in range(3):
            node(number)
        node(3, torchrun(1, rounds))
        run.next_steps()
        wait_until(lambda: counters()[2] == 1 + sum(SHAPE), what="the groups' reports")
        restarted, spared = [measure(3) for _ in range(rounds)], []
        for _ in range(rounds):
            spare = node(2, kind="spare")
            spare.stdout.readline()
            spared.append(measure(2, spare.stdin.close))
        return restarted, spared


def table(full, restarted, spared):
    def spread(values):
        return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"

    baseline = statistics.median(sample[0] for sample in full)
    lines = [
        "| way | kill to next step | times faster | after the last start-up | kept | rebuilt |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, samples in {
        "full `torchrun` restart": [(*sample, 0, 1 + sum(SHAPE)) for sample in full],
        "`recover()`, with the replacement's start-up": restarted,
        "`recover()`, the replacement already started": spared,
    }.items():
        total, after_start, kept, rebuilt = zip(*samples, strict=True)
        cells = [name, spread(total), f"{baseline / statistics.median(total):.1f}"]
        cells += [spread(after_start), *(f"{statistics.mean(n):.1f}" for n in (kept, rebuilt))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="1-100")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(args.worker[0], Path(args.worker[1]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(table(full_restarts(folder, args.rounds), *recoveries(folder, args.rounds)))
    load = os.getloadavg()[0]
    print(f"\nMedian and range of {args.rounds} kills; {os.cpu_count()} cores, load {load:.1f}.")


if __name__ == "__main__":
    main()
