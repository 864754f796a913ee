"""Real agents, as the nodes of one job on loopback."""

import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from meshkeeper_proto import set_grpc_defaults, unset_grpc_defaults
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support import network
from tests.support.waiting import wait_until

SCRIPTS = Path(__file__).with_name("scripts")
TRAIN = SCRIPTS / "train.py"
LAUNCH = (sys.executable, "-m", "meshkeeper", "launch", "--job", "job")
STOCK = (sys.executable, "-m", "torch.distributed.run")
TORCHRUN = (*STOCK, "--rdzv-backend", "meshkeeper")


def _run_module(command, folder, env, log):
    """`python -m`, in a process that has imported torch already."""
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if network.HOST_VARIABLE in env:
        network.enter(env[network.HOST_VARIABLE])
    os.chdir(folder)
    unset_grpc_defaults()
    os.environ.clear()
    os.environ.update(env)
    set_grpc_defaults()
    sys.argv = command[2:]
    runpy.run_module(command[2], run_name="__main__", alter_sys=True)


class Node:
    def __init__(self, name, command, folder, env, is_forked):
        self.name, self.log = name, folder / f"{name}.log"
        command, env = list(map(str, command)), {**env, "MESHKEEPER_NODE_NAME": name}
        self._is_forked = is_forked
        with self.log.open("w") as log:
            if is_forked:
                context = multiprocessing.get_context("forkserver")
                self.process = context.Process(
                    None, _run_module, args=(command, folder, env, self.log)
                )
                self.process.start()
            else:
                self.process = subprocess.Popen(
                    command, stdout=log, stderr=log, env=env, cwd=folder
                )

    @property
    def is_running(self):
        return self._exit_code() is None

    def _exit_code(self):
        return self.process.exitcode if self._is_forked else self.process.poll()

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        wait_until(lambda: text in self.output, what=f"{self.name} to say {text!r}")

    def status(self, timeout=60):
        wait_until(lambda: not self.is_running, timeout, f"{self.name} to exit")
        return self._exit_code()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def standbys(self, count):
        """The pids of the interpreters that wait at their gates, once there are so many."""

        def is_standby(process):
            with suppress(psutil.Error, IndexError):
                folder = Path(process.cmdline()[3])
                return (folder / "imports").is_symlink() and not (folder / "start.json").exists()

        def find():
            pids = [process.pid for process in filter(is_standby, self.processes())]
            return len(pids) >= count and pids

        return wait_until(find, what=f"{count} standbys on {self.name}")

    def processes(self):
        with suppress(psutil.Error):
            agent = psutil.Process(self.process.pid)
            return [agent, *agent.children(recursive=True)]
        return []

    def kill(self):
        """As when the whole host dies."""
        processes = self.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        self.status()

    def signal_all(self, number):
        """As when the whole host freezes or thaws."""
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)


class Cluster:
    def __init__(self, folder, server=None, script="train.py"):
        self.folder, self.server, self.script, self.nodes = folder, server, script, []
        ours = ("MESHKEEPER_", "GRPC_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        if server:
            self.env["MESHKEEPER_ADDRESS"] = server.address

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            if node.is_running:
                node.kill()
            print(f"---- {node.name}\n{node.output}")

    def start(self, name, *flags, launcher=LAUNCH, program=None, is_forked=True, **env):
        command = (*launcher, *flags, *(program or (SCRIPTS / self.script, self.folder)))
        self.nodes.append(Node(name, command, self.folder, self.env | env, is_forked))
        return self.nodes[-1]

    def meshkeeper(self, *words):
        command = [sys.executable, "-m", "meshkeeper", *words]
        return subprocess.run(command, env=self.env, text=True, capture_output=True, timeout=60)

    def node_of(self, start):
        return next(node for node in self.nodes if node.name == start["MESHKEEPER_NODE_NAME"])

    def starts(self, count):
        """The environment, pid and first step of each worker so far, once there are so many."""

        def read():
            path, may_start = self.folder / "starts", any(node.is_running for node in self.nodes)
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            assert may_start or len(lines) >= count, "all nodes have exited"
            return len(lines) >= count and list(map(json.loads, lines))

        return wait_until(read, what=f"{count} workers to start")

    def step(self):
        path = self.folder / "step"
        return int(path.read_text()) if path.exists() else 0

    def trains_on(self):
        before = self.step()
        wait_until(lambda: self.step() > before + 1, what="another step")

    def plant(self, rank, fault, when="fault"):
        self._write(f"{when}-{rank}", fault)

    def finish(self):
        self._write("steps", str(self.step() + 3))

    def _write(self, name, text):
        (self.folder / "writing").write_text(text)
        (self.folder / "writing").replace(self.folder / name)

    def has_the_weights_of_an_unbroken_run(self, world_size=None):
        """With no `world_size`, each step has that of the last start before it."""
        steps, weight = torch.load(self.folder / "result.pt")
        if isinstance(weight, dict):
            expected = self._run_under_torchrun(steps, world_size)
            return weight.keys() == expected.keys() and all(
                torch.equal(weight[name], expected[name]) for name in expected
            )
        expected, starts = torch.zeros(4), self.starts(1)
        for step in range(steps):
            size = world_size or int([s for s in starts if s["step"] <= step][-1]["WORLD_SIZE"])
            seeds = (100 * step + rank for rank in range(size))
            parts = [torch.rand(4, generator=torch.Generator().manual_seed(s)) for s in seeds]
            expected = 0.9 * expected + sum(parts)
        # The order of a sum shows in its last bits once it has more than two terms.
        is_right = torch.equal if world_size else partial(torch.allclose, rtol=1e-6)
        return steps > 0 and is_right(weight, expected)

    def _run_under_torchrun(self, steps, world_size):
        (folder := self.folder / "unbroken").mkdir()
        (folder / "steps").write_text(str(steps))
        flags, program = (
            ("--standalone", "--nproc-per-node", world_size),
            (SCRIPTS / self.script, folder),
        )
        assert self.start("unbroken", *flags, launcher=STOCK, program=program).status() == 0
        return torch.load(folder / "result.pt")[1]

    def timeline(self):
        return list(self.server.call("GetTimeline", pb.NameRequest(name="job")).entries)


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_until(lambda: all(map(is_gone, processes)), what="all processes to end")
