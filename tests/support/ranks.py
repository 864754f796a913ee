"""Real ranks, forked from a process that has torch imported, so that they start quickly.

A rank runs `function(me)`, where `me` is a `Rank`. The function may be a closure. `me.sync()` and
`me.signal()` work through files, so they need no process group.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import cloudpickle

from tests.support import network
from tests.support.ports import free_port
from tests.support.waiting import wait_until

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"

_context = multiprocessing.get_context("forkserver")
_TORCH = ["torch", "torch.distributed.tensor", "torch.distributed.fsdp", "torch._dynamo"]
# Importing gRPC starts nothing, so it is safe to fork afterwards.
_context.set_forkserver_preload(["pytest", *_TORCH, "meshkeeper.client"])


def start_forkserver(env):
    """Begin to import torch now, with `env` set. Otherwise the first launch does."""
    with mock.patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()


@dataclass
class Rank:
    rank: int
    world_size: int
    folder: Path
    """Shared by all of a test's ranks."""
    launch: int
    syncs: int = field(default=0)

    def signal(self, name):
        (self.folder / f"signal-{name}").touch()

    def wait_for(self, name):
        wait_until((self.folder / f"signal-{name}").exists, 120, f"the signal {name}")

    def sync(self, ranks=None):
        """Wait for all ranks that were started together, or for the given ones."""
        self.syncs += 1
        self.signal(f"sync-{self.launch}-{self.syncs}-{self.rank}")
        for rank in range(self.world_size) if ranks is None else ranks:
            self.wait_for(f"sync-{self.launch}-{self.syncs}-{rank}")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


def _main(payload, env, stem):
    os.environ.clear()
    os.environ.update(env)
    if network.HOST_VARIABLE in env:
        network.enter(env[network.HOST_VARIABLE])
    if "NCCL_NET" in env:
        os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"  # See tests/nccl/one_gpu.
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGUSR1)
    import torch

    torch.set_num_threads(1)
    function, me = cloudpickle.loads(payload)
    try:
        result = function(me)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    Path(f"{stem}.result").write_bytes(pickle.dumps(result))
    # multiprocessing runs no exit handlers, and a script would.
    if process := sys.modules.get("meshkeeper._runtime.process"):
        process.at_exit()
    # Over a network, NCCL's own thread sends an operation's last bytes after the GPU has finished
    # it, and nothing shows when. A script takes far longer than this to exit, but a fork doesn't.
    if "NCCL_NET" in env:
        time.sleep(0.3)


class Launch:
    """Ranks that were started together."""

    def __init__(self, processes, stems):
        self.processes = processes
        self._stems = stems

    def pid(self, rank):
        return self.processes[rank].pid

    def send(self, rank, number):
        os.kill(self.pid(rank), number)

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].join()

    def output(self, rank):
        log = Path(f"{self._stems[rank]}.log")
        return log.read_text(errors="replace") if log.exists() else ""

    def results(self, dead=(), timeout=120):
        """Each rank's return value, in order. Those in `dead` must be killed, and give None."""
        expected = {rank: -signal.SIGKILL if rank in dead else 0 for rank in self.processes}

        def over():
            codes = {rank: process.exitcode for rank, process in self.processes.items()}
            return None not in codes.values() or any(
                code not in (None, expected[rank]) for rank, code in codes.items()
            )

        with contextlib.suppress(TimeoutError):
            wait_until(over, timeout)
        codes = {rank: process.exitcode for rank, process in self.processes.items()}
        if codes != expected:
            for rank, process in self.processes.items():
                if process.is_alive():
                    self.send(rank, signal.SIGUSR1)
                    with contextlib.suppress(TimeoutError):
                        wait_until(
                            lambda rank=rank: "most recent call first" in self.output(rank), 1
                        )
            logs = "".join(f"\n--- rank {rank}\n{self.output(rank)}" for rank in self.processes)
            raise AssertionError(f"the ranks' exit codes are {codes}{logs}")
        return [
            None if rank in dead else pickle.loads(Path(f"{stem}.result").read_bytes())
            for rank, stem in self._stems.items()
        ]


class Ranks:
    def __init__(self, folder, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.env = dict(env or {})
        """Added to every rank's environment."""
        self._launches = []
        self._outside = Rank(-1, 0, folder, -1)
        self.signal = self._outside.signal
        self.wait_for = self._outside.wait_for

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for launch in self._launches:
            for rank in launch.processes:
                launch.kill(rank)

    def start(self, function, world_size=4, only=None, env=None):
        """Start the ranks of a world, or `only` some. `env` is a dict or a function of rank."""
        number, port = len(self._launches), free_port()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
        processes, stems = {}, {}
        for rank in range(world_size) if only is None else only:
            variables = {
                **inherited,
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": world_size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "MESHKEEPER_HOST": "127.0.0.1",
                "MESHKEEPER_TIMEOUT": 60,
                "GLOO_SOCKET_IFNAME": LOOPBACK,
                **self.env,
                **((env(rank) if callable(env) else env) or {}),
            }
            variables = {name: str(value) for name, value in variables.items() if value is not None}
            payload = cloudpickle.dumps((function, Rank(rank, world_size, self.folder, number)))
            stems[rank] = self.folder / f"launch-{number}-rank-{rank}"
            processes[rank] = _context.Process(target=_main, args=(payload, variables, stems[rank]))
            processes[rank].start()
        self._launches.append(Launch(processes, stems))
        return self._launches[-1]

    def run(self, function, world_size=4, env=None, dead=()):
        return self.start(function, world_size, env=env).results(dead)
