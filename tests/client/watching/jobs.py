"""A 3-D training step with a fault in it, and how the tests ask for the verdict."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

import torch.distributed as dist

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.client import kit
from tests.support.waiting import wait_until

SHAPE, DIMS = (2, 2, 2), ("pp", "dp", "tp")
WORLD_SIZE = 8
CULPRIT = 1
"""It shares a group with ranks 0 (tp), 3 (dp) and 5 (pp), and none with the other four."""
QUICK = ("--stall-after", "1s", "--slow-after", "6s")
QUICK_THROUGHOUT = (*QUICK, "--quiet-after", "3s", "--start-exit-after", "2s")


class Trainer:
    """On the culprit, `step(fault)` makes a mistake, which the signal "mend FAULT" makes good."""

    def __init__(self, me, mesh, second_tp=None):
        self.me = me
        self.pp, self.dp, self.tp = (mesh.get_group(dim) for dim in DIMS)
        self.second_tp = second_tp
        self.stage = self.pp.rank()

    def step(self, fault="", work=0.0):
        fault = fault if self.me.rank == CULPRIT else ""
        self.load_batch(fault)
        time.sleep(work)
        layers = [self.tp, self.second_tp] if self.second_tp else [self.tp]
        if fault == "opposite orders":
            self._later(fault, self._reduce, layers.pop(0))
        for group in layers:
            self._reduce(group)
        activations = kit.tensor([1.0] * 4)
        if self.stage == 1:
            dist.recv(activations, group=self.pp, group_src=0)
            self._reduce(self.dp)
            dist.send(activations, group=self.pp, group_dst=0)
        else:
            if fault == "no send":
                self._later(fault, dist.send, activations, group=self.pp, group_dst=1)
            else:
                dist.send(activations, group=self.pp, group_dst=1)
            dist.recv(activations, group=self.pp, group_src=1)
            if fault == "skipped collective":
                self._later(fault, self._reduce, self.dp)
            else:
                self._reduce(self.dp, fault == "wrong size")
        activations.tolist()  # As a script that logs its loss waits for its GPU.

    def load_batch(self, fault):
        secret = "a value that no stack may show"  # noqa: F841
        if fault == "loader":
            self.me.wait_for("mend loader")
        elif fault == "GIL":  # Opening a pipe waits for its other end, and PyDLL keeps the GIL.
            ctypes.PyDLL(None).open(bytes(self.me.folder / "pipe"), os.O_RDONLY)
        elif fault == "SIGSTOP":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "killed":
            self.me.die()

    def _reduce(self, group, wrong_size=False):
        # Gloo ends a process that is sent too much, and only hangs if one tensor is empty.
        wrong = 0 if kit.backend_name() == "gloo" else 6
        dist.all_reduce(kit.tensor([1.0] * (wrong if wrong_size else 4)), group=group)

    def _later(self, fault, operation, *args, **kwargs):
        def mend():
            self.me.wait_for(f"mend {fault}")
            operation(*args, **kwargs)

        threading.Thread(target=mend, daemon=True).start()


def command(server, *words):
    """The JSON that the real command prints."""
    env = kit.script_environment(MESHKEEPER_ADDRESS=server.address)
    arguments = [sys.executable, "-m", "meshkeeper", *words, "-o", "json"]
    return json.loads(subprocess.run(arguments, env=env, capture_output=True, text=True).stdout)


def verdict(server):
    """With its culprits. This is cheaper to poll than the command."""
    if not server.get("jobs"):
        return "no job", []
    diagnosis = server.call("Diagnose", pb.NameRequest(name="job"))
    return diagnosis.verdict, list(codec.read_some_ranks(diagnosis.culprit_ranks))


def await_verdict(server, expected, culprits=(), timeout=60):
    seen = []

    def has_come():
        time.sleep(0.05)
        if [now := verdict(server)] != seen[-1:]:
            seen.append(now)
        return now == (expected, list(culprits))

    wait_until(has_come, timeout, seen)


def diagnose(server, expected, culprits, blocked=None):
    """Wait for a verdict, and return what `meshkeeper diagnose` then says."""
    await_verdict(server, expected, culprits)

    def complete():  # The ranks further down a chain report a moment later.
        found = command(server, "diagnose", "job")
        return found if blocked is None or set(blocked) <= set(found["blocked"]) else None

    found = wait_until(complete, what=f"ranks {blocked} to be blocked")
    assert (found["verdict"], [one["rank"] for one in found["culprits"]]) == (expected, culprits)
    return found


def await_diagnosis(server, is_expected, timeout=60):
    """Poll until `is_expected(diagnosis)`, and return that diagnosis as a message."""
    last = [None]

    def has_come():
        time.sleep(0.05)
        last[0] = server.get("jobs") and server.call("Diagnose", pb.NameRequest(name="job"))
        return last[0] and is_expected(last[0])

    wait_until(has_come, timeout, last)
    return last[0]


def await_culprit(server, rank, line):
    """Wait until the job is stalled on that rank alone, at that line of the user's."""

    def is_named(found):
        named = [(culprit.rank, line in culprit.user_frame) for culprit in found.culprits]
        return (found.verdict, named) == ("stalled", [(rank, True)])

    return await_diagnosis(server, is_named).culprits[0]


def kinds(server):
    """Of the events on the job's timeline."""
    return [event["kind"] for event in command(server, "events", "job")]


def functions(culprit):
    return [frame.rpartition(" in ")[2] for frame in culprit["stack"]]
