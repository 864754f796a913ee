"""Real agents, as the nodes of one job on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.waiting import wait_until

TRAIN = Path(__file__).with_name("train.py")
LAUNCH = (sys.executable, "-m", "meshkeeper", "launch", "--job", "job")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "meshkeeper")


class Node:
    def __init__(self, name, command, folder, env):
        self.name, self.log = name, folder / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**env, "MESHKEEPER_NODE_NAME": name},
                cwd=folder,
            )

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        wait_until(lambda: text in self.output, what=f"{self.name} to say {text!r}")

    def status(self):
        return self.process.wait(60)

    def processes(self):
        with suppress(psutil.Error):
            agent = psutil.Process(self.process.pid)
            return [agent, *agent.children(recursive=True)]
        return []

    def signal_all(self, number):
        """As when the whole host dies, freezes or thaws."""
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)


class Cluster:
    def __init__(self, folder, server=None):
        self.folder, self.server, self.nodes = folder, server, []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
        if server:
            self.env["MESHKEEPER_ADDRESS"] = server.address

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            if node.process.poll() is None:
                node.signal_all(signal.SIGKILL)
            node.process.wait()
            print(f"---- {node.name}\n{node.output}")

    def start(self, name, *flags, launcher=LAUNCH, program=None, **env):
        program = program or (TRAIN, self.folder)
        self.nodes.append(Node(name, (*launcher, *flags, *program), self.folder, self.env | env))
        return self.nodes[-1]

    def starts(self, count):
        """The environment, pid and first step of each worker so far, once there are so many."""

        def read():
            path = self.folder / "starts"
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            return len(lines) >= count and list(map(json.loads, lines))

        return wait_until(read, what=f"{count} workers to start")

    def step(self):
        path = self.folder / "checkpoint.pt"
        return torch.load(path)[0] if path.exists() else 0

    def trains_on(self):
        before = self.step()
        wait_until(lambda: self.step() > before + 1, what="another step")

    def plant(self, rank, fault):
        self._write(f"fault-{rank}", fault)

    def finish(self):
        self._write("steps", str(self.step() + 3))

    def _write(self, name, text):
        (self.folder / "writing").write_text(text)
        (self.folder / "writing").replace(self.folder / name)

    def has_the_weights_of_an_unbroken_run(self, world_size):
        steps, weight = torch.load(self.folder / "checkpoint.pt")
        expected = torch.zeros(4)
        for step in range(steps):
            seeds = (100 * step + rank for rank in range(world_size))
            parts = [torch.rand(4, generator=torch.Generator().manual_seed(s)) for s in seeds]
            expected = 0.9 * expected + sum(parts)
        return steps > 0 and torch.equal(weight, expected)

    def timeline(self):
        return list(self.server.call("GetTimeline", pb.NameRequest(name="job")).entries)


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_until(lambda: all(map(is_gone, processes)), what="all processes to end")
