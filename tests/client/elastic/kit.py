"""A job whose every sum can be checked, and the means to start its ranks and spares."""

import os
import signal
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.client.kit import device, join, tensor, total
from tests.support.servers import Server
from tests.support.waiting import wait_until

SPARE = {"MESHKEEPER_SPARE": 1, "RANK": None, "WORLD_SIZE": None}
CLOSED = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer"


@pytest.fixture
def impatient_server(tmp_path):
    """It waits 5 s for ranks that are absent, and not 15 s."""
    with Server(tmp_path / "server", "--reconnect-grace", "1s") as running:
        yield running


@dataclass
class Trainer:
    """Trains on (dp, tp). Each column of the mesh has a state of its own.

    The state lists the steps that went into it, so a step that was applied twice or skipped shows,
    and so does a shard that came from the wrong column or the wrong commit.
    """

    me: object
    steps: int = 6
    tp: int = 2
    length: int = 3
    arguments: dict = field(default_factory=dict)
    """The client's."""
    starts: list = field(default_factory=list)
    """For each attempt: the rank, the world's size, and the restored step or None."""
    history: list | None = None
    """For each step, the number of replicas. None if this worker did not end the job."""
    tp_groups: set = field(default_factory=set)
    returned: int = 0
    """The last step whose commit returned here."""

    def run(self, **terms):
        with join(**self.arguments) as self.client:
            self.me.signal(f"known-{os.getpid()}")
            return self.loop(**terms)

    def loop(self, **terms):
        for attempt in self.client.attempts(**terms):
            self.attempt, self.history = attempt, None
            with attempt:
                self.train()
        return Result(self.starts, self.history, len(self.tp_groups))

    def at(self, point, step):
        """Where a test steps in. The points are "start", "step", "commit" and "end"."""

    def is_over(self, state):
        return state["step"] >= self.steps

    def train(self):
        self.rank, size = dist.get_rank(), dist.get_world_size()
        self.mesh = mesh = self.client.get_mesh("job", (-1, self.tp), ("dp", "tp"))
        self.tp_groups.add(mesh.get_group("tp"))
        row, column = mesh.get_coordinate()
        self.at("start", self.returned)
        state = self.attempt.restore(mesh, replicated="dp")
        self.starts.append((self.rank, size, state and state["step"]))
        if state:
            assert state["step"] >= self.returned
            assert state["weights"].device == device()
            self.check(state, column)
        else:
            state = {"step": 0, "history": [], "weights": tensor([0] * self.length)}
        while not self.is_over(state):
            step = state["step"] + 1
            self.at("step", step)
            across = total(step + column, mesh.get_group("tp"))
            gradient = total(across * (row + 1) + column, mesh.get_group("dp"))
            state["weights"].copy_(state["weights"].cpu() + gradient)
            state["history"].append((step, mesh.size(0)))
            state["step"] = step
            self.at("commit", step)
            self.attempt.commit(state)
            self.returned = step
            self.check(state, column)
        self.at("end", state["step"])
        self.history = [replicas for _, replicas in state["history"]]

    def check(self, state, column):
        assert [step for step, _ in state["history"]] == list(range(1, state["step"] + 1))
        expected = sum(
            (self.tp * step + sum(range(self.tp))) * (row + 1) + column
            for step, replicas in state["history"]
            for row in range(replicas)
        )
        assert torch.equal(state["weights"].cpu(), torch.full((self.length,), expected))

    @property
    def is_original(self):
        """Whether this is one of the first launch's workers, in its first attempt."""
        return self.me.launch == 0 and self.attempt.number == 0


@dataclass
class Result:
    starts: list
    history: list | None
    tp_groups: int
    """How many it has had. One that is kept counts once."""


def trainer(at=None, terms=None, **settings):
    """A rank's function. `at(trainer, point, step)` is called as `Trainer.at` is."""

    def run(me):
        job = Trainer(me, **settings)
        if at:
            job.at = lambda point, step: at(job, point, step)
        return job.run(**(terms or {}))

    return run


def dying(victims, when="step", at_step=3):
    """These ranks of the first launch die at once, when the test gives the signal "go"."""

    def at(job, point, step):
        if job.is_original and (point, step) == (when, at_step):
            job.me.sync()
            job.me.wait_for("go")
            if job.rank in victims:
                job.me.die()

    return at


def start_spares(ranks, function, count=1, env=None):
    """Returns once the coordinator knows them."""
    launch = ranks.start(function, count, env={**SPARE, **(env or {})})
    for number in range(count):
        ranks.wait_for(f"known-{launch.pid(number)}")
    return launch


def await_death(launch, rank):
    wait_until(lambda: launch.processes[rank].exitcode is not None, what=f"the end of rank {rank}")
    assert launch.processes[rank].exitcode == -signal.SIGKILL, launch.output(rank)


def after_next(owner, name, action):
    """Run `action` once, when the next call of `owner.name` has returned."""
    plain = getattr(owner, name)

    def wrapper(*args, **kwargs):
        patch.stop()
        result = plain(*args, **kwargs)
        action()
        return result

    patch = mock.patch.object(owner, name, wrapper)
    patch.start()


def lose_contact():
    raise RuntimeError(CLOSED)
