"""Seeded kills and freezes of nodes and workers, while a job saves, copies, writes and deletes.

`python -m tests.client.checkpoint.kills SEED...` runs one job for each seed. Nodes and workers are
processes without torch. Each change at storage is slowed a little, so that faults hit all of them.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import psutil

from meshkeeper._agent.memory.primary_state import AgentContext
from meshkeeper.checkpoint import MeshkeeperFileSystem
from tests.client.checkpoint.kit import load, new_memory, save
from tests.support.waiting import wait_until

FAULTS = ("worker", "node", "first node", "two nodes", "freeze", "freeze all", "all nodes")
_FORK = multiprocessing.get_context("fork")
_FAULTS_PER_JOB = 2
_NODES = 3
_latest_round = _FORK.Value("i", 1, lock=False)
"""What the coordinator would tell a node."""


def _be_a_node(host, folder, seed, pipe):
    rng = random.Random(seed)

    def slowed(plain):
        return lambda *arguments: time.sleep(rng.uniform(0, 0.004)) or plain(*arguments)

    if seed is not None:
        os.rename, os.replace, os.link = map(slowed, (os.rename, os.replace, os.link))
    context = AgentContext(
        "job", lambda text: print(f"  {host} {text}"), lambda number: number == _latest_round.value
    )
    memory = new_memory(host, folder, context)
    pipe.send(memory.own)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(memory, method)(*arguments))


class NodeProcess:
    def __init__(self, host, folder, seed=None):
        """With a seed, its changes at storage are slowed."""
        self._pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_be_a_node, args=(host, folder, seed, theirs))
        self.process.start()
        self.own = self.answer()

    def tell(self, method, *arguments):
        self._pipe.send((method, arguments))
        return self

    def answer(self):
        assert self._pipe.poll(60), "a node hangs"
        return self._pipe.recv()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()


def _train(agents, run, overwrites, first, round_number, progress):
    files = [MeshkeeperFileSystem(agent) for agent in agents]
    for step in itertools.count(first):
        save(files, run / ("last" if overwrites else f"step-{step}"), f"{step}@{round_number}")
        for old in [] if overwrites else files[0].ls(str(run), detail=False):
            if not old.endswith(f"-{step}"):
                files[0].rm(old, recursive=True)
        progress.value += 1


def _newest(files, run):
    """Checks every checkpoint that is listed."""
    labels = [load(files, path) for path in files.ls(str(run), False) if "/." not in path]
    return max((int(label.partition("@")[0]) for label in labels if label), default=0)


class Job:
    def __init__(self, seed, folder):
        self.rng, self.folder, self.run = random.Random(seed), folder, folder / "run"
        self.run.mkdir()
        self.overwrites, self.seed = seed % 2, seed
        self.everyone, self.seated, self.frozen = [], [None] * _NODES, []
        self.round = self.stored = 0
        self.worker = None

    def start_round(self):
        self.round = _latest_round.value = self.round + 1
        for seat, node in enumerate(self.seated):
            if node is None:
                host = f"host-{len(self.everyone)}"
                self.everyone.append(NodeProcess(host, self.folder, self.rng.random()))
                self.seated[seat] = self.everyone[-1]
        self.agents = [node.tell("begin_round", "key", self.round).answer() for node in self.seated]
        self.seated[0].tell("lead", self.round, [node.own for node in self.seated]).answer()
        (step,) = {_newest(MeshkeeperFileSystem(agent), self.run) for agent in self.agents[::2]}
        assert step >= self.stored, f"resumes from {step}, though {self.stored} was at storage"
        return step

    def train(self, first):
        progress = _FORK.Value("i", 0, lock=False)
        arguments = self.agents, self.run, self.overwrites, first, self.round, progress
        self.worker = _FORK.Process(target=_train, args=arguments)
        self.worker.start()
        for steps in (1, self.rng.randint(2, 6)):
            wait_until(lambda: progress.value >= steps or self.worker.exitcode)  # noqa: B023
            assert self.worker.is_alive()
            while self.frozen:
                self.frozen.pop().thaw()
        time.sleep(self.rng.uniform(0, 0.05))

    def strike(self, fault):
        seats = {
            "worker": [],
            "node": [self.rng.randrange(_NODES)],
            "first node": [0],
            "two nodes": self.rng.sample(range(_NODES), 2),
            "freeze": [0],
        }.get(fault, range(_NODES))
        running = [node for node in self.everyone if node.process.is_alive()]
        os.kill(self.worker.pid, signal.SIGSTOP)
        for node in running:
            node.freeze()
        self.worker.kill()
        self.worker.join()
        stored = _newest(fsspec.filesystem("file"), self.run)
        # A path that is overwritten has no `.metadata` while its files are being exchanged.
        assert stored >= self.stored or (self.overwrites and not stored)
        self.stored = max(self.stored, stored)
        for seat in seats:
            node, self.seated[seat] = self.seated[seat], None
            running.remove(node)
            if "freeze" in fault:
                self.frozen.append(node)
            else:
                node.kill()
        for node in running:
            node.thaw()

    def finish(self, step):
        """The nodes that were given up wake only now, or have been awake for a while."""
        files = [MeshkeeperFileSystem(agent) for agent in self.agents]
        path = self.run / ("last" if self.overwrites else f"step-{step}")
        save(files, path, f"{step}@end")
        for old in set(files[0].ls(str(self.run), detail=False)) - {str(path)}:
            files[0].rm(old, recursive=True)
        given_up = [n for n in self.everyone if n.process.is_alive() and n not in self.seated]
        for nodes, has_succeeded in ((self.seated, True), (given_up, False)):
            for node in nodes:
                node.thaw()
                node.tell("finish", has_succeeded)
            complaints = [node.answer() for node in nodes]
            assert not (has_succeeded and any(complaints)), complaints
            for node in nodes:
                node.kill()
        assert os.listdir(self.run) == [path.name], os.listdir(self.run)
        assert load(fsspec.filesystem("file"), path) == f"{step}@end"


def run_job(seed):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(seed, Path(folder))
        try:
            for fault in (FAULTS[seed % len(FAULTS)], *job.rng.sample(FAULTS, _FAULTS_PER_JOB - 1)):
                job.train(job.start_round() + 1)
                print(f"seed {seed}: {fault}", flush=True)
                job.strike(fault)
            job.finish(job.start_round() + 1)
        finally:
            for process in filter(None, (job.worker, *(node.process for node in job.everyone))):
                process.kill()
                process.join()


if __name__ == "__main__":
    for each in sys.argv[1:]:
        run_job(int(each))
