"""`meshkeeper launch` under seeded faults of every kind, for SOAK_SECONDS: `make soak`."""

import collections
import itertools
import os
import random
import signal
import time

import psutil
import pytest
import torch

from tests.client.agent.kit import are_gone
from tests.support.waiting import wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 120))
HANG_TIMEOUT = 8
FLAGS = ("--nnodes", 2, "--hang-timeout", HANG_TIMEOUT, "--max-restarts", 1000)
HANGS = ("hang", "freeze", "hold the GIL")
OF_A_NODE = ("node killed", "agent killed", "host vanishes", "drain", "SIGTERM", "partition")
HARMLESS = ("coordinator restarts", "cut from the coordinator", "packet loss")


class Soak:
    def __init__(self, site, seed):
        self.site, self.cluster, self.random = site, site.cluster, random.Random(seed)
        self.cluster.script = "with_memory.py"
        self.names = (f"node{number}" for number in itertools.count())
        self.processes, self.faults = set(), collections.Counter()
        self.veteran = self.add_node()
        """Its workers fail, but the node never does, so a leak in its agent would show."""

    def add_node(self):
        return self.site.launch(next(self.names), *FLAGS)

    def running(self):
        return [node for node in self.cluster.nodes if node.is_running]

    def train(self, steps):
        """Until the job is so far beyond all that it has done, and has a spare."""
        while len(self.running()) < 3:
            self.add_node()
        goal = max((step for step, *_ in self.history()), default=0) + steps
        wait_until(lambda: self.cluster.step() >= goal, 180, "training to go on")
        wait_until(lambda: "spare" in self.site.node_states().values(), what="a spare")
        self.processes.update(p for node in self.running() for p in node.processes())

    def history(self):
        path = self.cluster.folder / "history"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(step), float(at), float(sum_)) for step, at, sum_ in map(str.split, lines)]

    def inject(self, fault):
        print(f"{time.strftime('%X')} {fault}", flush=True)
        self.faults[fault] += 1
        starts = self.cluster.starts(2)
        seated = [self.cluster.node_of(start) for start in starts[-2:]]
        node = self.random.choice([node for node in seated if node is not self.veteran])
        if fault in HARMLESS:
            self.disturb(fault, self.site.host(node.name))
            return
        if fault in OF_A_NODE:
            self.lose(fault, node)
        else:
            self.cluster.plant(self.random.randrange(2), fault)
        wait_until(lambda: len(self.cluster.starts(2)) >= len(starts) + 2, 180, "a restart")
        self.site.network.heal()
        if fault == "partition":
            wait_until(lambda: self.site.node_states().get(node.name) == "spare", 180, "its return")

    def lose(self, fault, node):
        if fault == "partition":
            self.site.network.isolate(self.site.host(node.name))
            return
        if fault == "node killed":
            node.kill()
        elif fault == "host vanishes":
            self.site.vanish(node)
        elif fault == "drain":
            self.site.run("drain", "job", node.name)
        else:
            node.signal(signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
        node.status()

    def disturb(self, fault, host):
        site = self.site
        if fault == "coordinator restarts":
            site.coordinator.kill()
            self.cluster.trains_on()
            site.start_coordinator()
        elif fault == "packet loss":
            host.drop("numgen random mod 100 < 20")
            self.cluster.trains_on()
        else:
            site.network.cut([host], [site.head])
            wait_until(lambda: site.node_states().get(host.name) == "disconnected")
        site.network.heal()


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
def test_a_launch_outlives_faults_of_every_kind(make_site):
    soak = Soak(make_site(names="loopback"), int(os.environ.get("SOAK_SEED", 1)))
    site, cluster, kinds = soak.site, soak.cluster, ["kill", "raise", *HANGS, *OF_A_NODE, *HARMLESS]
    soak.train(10)
    agent, usage, deadline = psutil.Process(soak.veteran.process.pid), [], time.time() + SECONDS
    faults = itertools.chain.from_iterable(
        soak.random.sample(kinds, len(kinds)) for _ in itertools.count()
    )
    while time.time() < deadline:
        soak.inject(next(faults))
        soak.train(soak.random.randrange(20, 60))
        coordinator = psutil.Process(site.coordinator.pid)
        sizes = (process.memory_info().rss >> 20 for process in (agent, coordinator))
        usage.append((*sizes, agent.num_fds(), agent.num_threads()))
    left = soak.running()
    cluster.finish()
    assert [node.status() for node in left] == [0] * len(left)
    assert are_gone(soak.processes)
    assert cluster.has_the_weights_of_an_unbroken_run(2)

    # A wrong step fades from the final weights, so each one is checked.
    history, weight, sums = soak.history(), torch.zeros(4), {}
    for step in range(history[-1][0]):
        seeds = (100 * step + rank for rank in range(2))
        parts = [torch.rand(4, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        weight = 0.9 * weight + sum(parts)
        sums[step + 1] = weight.sum().item()
    assert all(total == sums[step] for step, _, total in history)

    third = len(usage) // 3
    early, late = (
        [min(c) for c in zip(*part, strict=True)] for part in (usage[third:-third], usage[-third:])
    )
    goodput, lost = site.ask("goodput", "job"), collections.Counter()
    for loss in goodput["lost"]:
        lost[loss["cause"]] += loss["seconds"]
    # A step counts if it was not done again later, and came without a pause before it.
    final = {step: at for step, at, _ in history}
    gaps = [
        at - before
        for (_, before, _), (step, at, _) in itertools.pairwise(history)
        if final[step] == at
    ]
    useful, hangs = sum(gap for gap in gaps if gap < 2), sum(soak.faults[hang] for hang in HANGS)
    print(f"{dict(soak.faults)}\nMiB of an agent and the coordinator, descriptors and threads:")
    print(f"{early}, then {late}\n{useful:.0f} s were useful, and goodput says: {goodput}")
    assert all(after <= 1.1 * before + 4 for before, after in zip(early, late, strict=True))
    assert goodput["useful_seconds"] + sum(lost.values()) == pytest.approx(
        goodput["seconds"], abs=1
    )
    assert goodput["useful_seconds"] == pytest.approx(
        useful, abs=0.05 * goodput["seconds"] + lost["unknown"]
    )
    assert lost["stalled"] >= 0.9 * HANG_TIMEOUT * hangs
