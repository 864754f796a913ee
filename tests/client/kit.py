"""What the client's tests do inside a rank."""

import os
import re
import socket
import subprocess
import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from meshkeeper import MeshClient
from meshkeeper._health.watching import fatal_signals
from meshkeeper._torch import groups
from tests.support.ranks import LOOPBACK, free_port

GRID = {"mesh_shape": (2, 2), "mesh_dim_names": ("dp", "tp")}
HOST = socket.gethostname()

in_both_worlds = pytest.mark.parametrize("world", ["user-made", "client-made"])
on_both_backends = pytest.mark.usefixtures("backend")


def backend_name():
    return os.environ.get("TEST_BACKEND", "gloo")


def device():
    """This rank's device. Where there is only one GPU, all ranks share it."""
    if backend_name() == "gloo":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def tensor(values, dtype=None):
    """Filled on the CPU and copied to this rank's device: the stand-in's kernels do nothing."""
    return torch.tensor(values, dtype=dtype).to(device())


def init_world(eager=False, **arguments):
    """Make the default group as a script would. On NCCL, an `eager` one connects at once."""
    if backend_name() == "nccl":
        torch.cuda.set_device(device())
        arguments["device_id"] = device() if eager else None
    dist.init_process_group(backend_name(), **{"timeout": timedelta(seconds=120), **arguments})


def join(world="client-made", **arguments):
    """A client of the job "job". `world` is "client-made", "user-made" or "eager"."""
    if world != "client-made":
        init_world(eager=world == "eager")
    return MeshClient(**{"job": "job", "device": str(device()), **arguments})


def recover_together(me, client):
    """On NCCL, the first rank to recover can make the others raise, wherever they are."""
    try:
        me.sync()
        client.recover()
    except dist.DistBackendError:
        client.recover()


def use_own_stream():
    """Operations on one CUDA stream run in order, whichever threads and groups they are from."""
    if backend_name() == "nccl":
        torch.cuda.set_device(device())
        torch.cuda.set_stream(torch.cuda.Stream())


def total(value, group=None):
    summed = tensor([value])
    dist.all_reduce(summed, group=group)
    return summed.item()


def members(group=None):
    """Who really answers in a group, in its order."""
    gathered = [tensor([-1]) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, tensor([dist.get_rank()]), group=group)
    return [int(rank) for rank in gathered]


def check_grid(mesh):
    """Both dims of a 2 x 2 mesh reach the right peers."""
    rank = dist.get_rank()
    assert members(mesh.get_group(0)) == [rank % 2, rank % 2 + 2]
    assert members(mesh.get_group(1)) == [rank - rank % 2, rank - rank % 2 + 1]


def names(mesh):
    return [group.group_name for group in mesh.get_all_groups()]


def subgroups():
    return len(c10d._world.pg_map) - 1


def timeout_of(group):
    return group._get_backend(device()).options._timeout.total_seconds()


def usage():
    process = psutil.Process()
    threads = [f"/proc/self/task/{thread.id}/comm" for thread in process.threads()]
    descriptors = -_descriptors_for_neighbours() + process.num_fds()
    return {"threads": sum(map(_is_ours, threads)), "descriptors": descriptors}


def _descriptors_for_neighbours():
    """A rank opens these in the background, at some moment after it has joined."""
    count = 0
    for signals in list(fatal_signals._open):
        if signals._listener.fileno() >= 0:
            count += 1 + 2 * bool(signals._outgoing)
            count += sum(1 + len(files) for files in list(signals._incoming.values()))
    return count


def _is_ours(comm):
    """gRPC grows and shrinks its pool as it likes."""
    try:
        with open(comm) as name:
            return not name.read().startswith("event_engine")
    except OSError:
        return sys.platform != "linux"


def refusal(kind, call, *args, **kwargs):
    """The text of the error that a call must raise."""
    with pytest.raises(kind) as caught:
        call(*args, **kwargs)
    assert caught.type is kind, repr(caught.value)
    return str(caught.value)


def site(lines_down=0):
    """The caller's `file:line`, as an error ends it."""
    frame = sys._getframe(1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno + lines_down}"


def worker(launch, rank):
    """A rank as errors name it."""
    return f"rank {rank} ({HOST}, pid {launch.pid(rank)})"


def before_builds(action):
    """Run `action` in this process after each grant, just before its group is built."""
    return mock.patch.object(groups, "build", partial(_after, action, groups.build))


def _after(action, build, *args):
    action()
    return build(*args)


def waiting(server):
    """The ranks whose request the coordinator has not answered yet."""
    return [w.rank for w in server.get("workers") if w.state in ("waiting", "joining")]


def described(server):
    command = [sys.executable, "-m", "meshkeeper", "describe", "job"]
    env = {**os.environ, "MESHKEEPER_ADDRESS": server.address}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def script_environment(**variables):
    """For a script that is started as a user would start it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MESHKEEPER_")}
    loopback = {"GLOO_SOCKET_IFNAME": LOOPBACK, "MESHKEEPER_HOST": "127.0.0.1"}
    return {**inherited, **loopback, "OMP_NUM_THREADS": "1", **variables}


def torchrun(ranks, *flags):
    place = ["--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, *place, "--master-port", str(free_port()), *flags]


def noise(output):
    """Some versions of Gloo announce every group."""
    # Those of two ranks can be mixed up, a few words at a time.
    banner = re.compile(r"\[Gloo\] Rank|peer ranks|is connected to|^[0-9\s]*$")
    return [line for line in output.splitlines() if not banner.search(line)]
