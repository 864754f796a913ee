"""Whenever a worker is killed, examples/elastic.py ends as a run with no failure does.

`make test-elastic-example` runs many seeds. A seed picks a rank and a point in a step or a save,
and mostly a second worker and a point in the recovery. The kill follows within some milliseconds.
"""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tests.support.ranks
from meshkeeper import MeshClient
from meshkeeper._elastic import handover
from meshkeeper._elastic.attempt import Attempt
from meshkeeper._elastic.replicas import Replicas
from meshkeeper._elastic.votes import Voters
from meshkeeper._elastic.warm_up import warm_up
from tests.client.elastic.kit import SPARE, after_next
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

FIRST, _, LAST = os.environ.get("EXAMPLE_SEEDS", "1-2").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
SEEDS_IN_A_TEST = 5
START = re.compile(r"starting after step (\d+) from ([a-z ]+), with (\d) replicas")
STEPS, FLAGS = 6, ["--steps=6", "--checkpoint-every=4", "--workers=1"]


@functools.cache
def script():
    spec = importlib.util.spec_from_file_location("elastic", ROOT / "examples/elastic.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def in_a_warm_process(ranks, scenario):
    """Forks the ranks from a process that has compiled once, which saves most of their time."""

    def run(me):
        warm_up("cpu")
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        # With names of its own, so that no rank finds this mesh in DTensor's caches.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fake-dp", "fake-shard"))
        (tokens,) = script().make_loader([1], workers=0)
        script().train_step(tokens, **script().build(mesh, "aot_eager"))
        dist.destroy_process_group()
        tests.support.ranks._context = multiprocessing.get_context("fork")
        scenario(functools.partial(Run, me.folder, ranks_env))

    ranks_env = ranks.env
    ranks.start(run, 1).results(timeout=280)


def before(owner, name, action):
    plain = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args)
        return plain(*args, **kwargs)

    setattr(owner, name, wrapper)


class Run(contextlib.ExitStack):
    """One job. `prepare(me)` runs in each worker before the script does."""

    def __init__(self, folder, env, name, *flags, prepare=lambda me: None):
        super().__init__()
        self.ranks = self.enter_context(tests.support.ranks.Ranks(folder / name, env))
        self.saved, self.launches = folder / name / "saved", []
        arguments = ["elastic.py", "--checkpoint", *map(str, [self.saved, *FLAGS, *flags])]

        def worker(me):
            def note_samples(tokens, model, optimizer, scheduler):
                with (me.folder / f"samples-{os.getpid()}").open("a") as file:
                    print(scheduler.last_epoch + 1, dist.get_rank(), tokens.tolist(), file=file)
                return train_step(tokens, model, optimizer, scheduler)

            example = script()
            example.JOB, sys.argv = name, arguments
            train_step, example.train_step = example.train_step, note_samples
            after_next(MeshClient, "attempts", lambda: me.signal(f"known-{os.getpid()}"))
            prepare(me)
            example.main()

        self.worker = worker

    def start(self, world_size=4, spares=0):
        self.launches.append(self.ranks.start(self.worker, world_size))
        self.add_spares(spares)
        self.ranks.signal("go")
        return self

    def add_spares(self, count):
        self.launches.append(spares := self.ranks.start(self.worker, count, env=SPARE))
        for number in range(count):
            self.wait_for(f"known-{spares.pid(number)}")

    def wait_for(self, name):
        """Fails at once, with the workers' output, if one of them has failed."""
        file = self.ranks.folder / f"signal-{name}"
        self._wait_until(file.exists)
        assert file.exists(), self.output()

    def _codes(self):
        return [process.exitcode for it in self.launches for process in it.processes.values()]

    def _wait_until(self, condition):
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: condition() or set(self._codes()) - {None, 0, -signal.SIGKILL})

    def finish(self):
        """Returns how many workers were killed. All others must end well."""
        self._wait_until(lambda: None not in self._codes())
        for launch in self.launches:
            codes = {rank: process.exitcode for rank, process in launch.processes.items()}
            try:
                launch.results([rank for rank in codes if codes[rank] == -signal.SIGKILL], 0)
            except AssertionError as error:
                raise AssertionError(f"{error}\n--- all workers\n{self.output()}") from None
        return self._codes().count(-signal.SIGKILL)

    def output(self):
        return "".join(it.output(rank) for it in self.launches for rank in it.processes)

    def starts(self):
        return sorted(set(START.findall(self.output())))

    def losses(self):
        return set(re.findall(r"final loss (\S+)", self.output()))

    def samples(self):
        files = self.ranks.folder.glob("samples-*")
        return {line for file in files for line in file.read_text().splitlines()}

    def checkpoints(self):
        return {folder.name: read_checkpoint(folder) for folder in self.saved.iterdir()}


def read_checkpoint(folder):
    """With each tensor as a list, so that `==` compares all of it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(folder, file := folder.parent.with_name("whole.pt"))
    return as_lists(torch.load(file, weights_only=False))


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(part) for key, part in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


@dataclass
class Kill:
    """A worker dies `delay` seconds after it begins the `count`th call of a function."""

    rank: int
    point: str
    count: int = 1
    delay: float = 0.0

    def arm(self, me, in_recovery):
        """Only the worker that first comes to that call dies, as the file that it makes shows."""
        attempts, calls = [], itertools.count(1)

        def at_the_point(*_):
            recovering = bool(attempts) and (me.launch > 0 or attempts[-1].number > 0)
            if not attempts or recovering != in_recovery or dist.get_rank() != self.rank:
                return
            marker = me.folder / f"killed-{in_recovery}"
            if next(calls) == self.count and not marker.exists():
                me.wait_for("go")
                marker.touch()
                threading.Timer(self.delay, me.die).start() if self.delay else me.die()

        before(Attempt, "__enter__", attempts.append)
        before(*(POINTS_IN_RECOVERY if in_recovery else POINTS)[self.point][:2], at_the_point)


# For each point, the function, and how often a rank is sure to call it.
POINTS = {
    "forward": (torch.nn.Embedding, "forward", STEPS),
    "backward": (torch.Tensor, "backward", STEPS),
    "the scheduler": (torch.optim.lr_scheduler.LinearLR, "step", STEPS + 1),
    "commit": (Attempt, "commit", STEPS),
    "the comparison": (Replicas, "find_differing", STEPS - 2),
    "the copy to the keeper": (handover, "_receive", STEPS - 2),
    "a vote": (Voters, "tally", 2 * STEPS - 1),
    "the start of a save": (dcp, "async_save", 2),
    "the writing of a save": (dcp.FileSystemWriter, "write_data", 2),
    "the metadata": (dcp.FileSystemWriter, "finish", 2),
    "the end": (Attempt, "__exit__", 1),
}
POINTS_IN_RECOVERY = {
    "the mesh": (MeshClient, "_build_mesh", 1),
    "the lane": (MeshClient, "new_group", 1),
    "restore": (Attempt, "restore", 1),
    "a gather": (Voters, "gather", 5),
    "the handover": (handover, "transfer", 3),
    "the loader": (torch.utils.data.DataLoader, "__iter__", 1),
}


def kills_for(seed):
    rng = random.Random(seed)

    def draw(points):
        point = list(points)[seed % len(points)]
        rank = 0 if point == "the metadata" else rng.randrange(4)
        delay = 0 if point == "the end" else rng.choice([0, rng.uniform(0, 0.02)])
        return Kill(rank, point, rng.randint(1, points[point][2]), delay)

    return [draw(POINTS), draw(POINTS_IN_RECOVERY)][: rng.choice([1, 2, 2])]


def assert_ends_alike(start, name, kills, expected):
    def prepare(me):
        for kill, in_recovery in zip(kills, (False, True), strict=False):
            kill.arm(me, in_recovery)

    with start(name, prepare=prepare) as run:
        killed = run.start(spares=len(kills)).finish()
        print(f"{name}: {killed} killed of {kills}; starts {run.starts()}", flush=True)
        assert killed
        assert run.losses() == expected.losses()
        assert run.samples() == expected.samples()
        assert run.checkpoints() == expected.checkpoints()
        return run


def undisturbed(start, name, *flags, world_size=4):
    with start(name, *flags) as run:
        assert run.start(world_size).finish() == 0
        return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds",
    [SEEDS[at : at + SEEDS_IN_A_TEST] for at in range(0, len(SEEDS), SEEDS_IN_A_TEST)],
    ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}",
)
def test_a_kill_at_any_point_changes_no_weight_sample_or_checkpoint(server, ranks, seeds):
    def scenario(start):
        expected = undisturbed(start, "undisturbed")
        assert len(expected.samples()) == 4 * STEPS
        for seed in seeds:
            assert_ends_alike(start, f"seed-{seed}", kills_for(seed), expected)

    in_a_warm_process(ranks, scenario)


@pytest.mark.slow
def test_a_death_as_the_last_save_begins_leaves_the_checkpoints_of_plain_torch(server, ranks):
    def plain(me):
        example = script()
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "shard"))
        parts = example.build(mesh, "aot_eager")
        torch.manual_seed(me.rank)
        for step, tokens in enumerate(example.make_loader(range(1, STEPS + 1), 0), 1):
            state = {**parts, "step": step, "loss": example.train_step(tokens, **parts)}
            if step in (4, STEPS):
                state[f"generator-{me.rank}-of-4"] = torch.get_rng_state()
                dcp.save(state, checkpoint_id=me.folder / "saved" / f"step-{step:09}")

    def prepare(me):
        Kill(1, "the start of a save", 2).arm(me, in_recovery=False)

    def scenario(start):
        with start("plain") as expected, start("spared", prepare=prepare) as run:
            expected.worker = plain
            assert expected.start().finish() == 0
            assert run.start(spares=1).finish() == 1
            assert run.starts() == [("0", "nothing", "2"), ("5", "memory", "2")]
            assert run.checkpoints() == expected.checkpoints()

    in_a_warm_process(ranks, scenario)


@pytest.mark.slow
def test_after_shrinking_and_growing_it_matches_a_run_of_the_same_sizes(server, ranks):
    def grow_after_step_5(me):
        def wait(attempt, state):
            if state["step"] == 5 and dist.get_world_size() == 2:
                me.signal("shrunk")
                wait_until(lambda: attempt._membership.may_grow)

        before(Attempt, "commit", wait)

    def scenario(start):
        flags = ["--kill-rank=1", "--kill-step=3", "--shrink-after=0"]
        with start("resized", *flags, prepare=grow_after_step_5) as run:
            run.start().wait_for("shrunk")
            run.add_spares(1)
            assert run.finish() == 1
        assert run.starts() == [("0", "nothing", "2"), ("2", "memory", "1"), ("5", "memory", "2")]
        saved = run.saved.with_name("reference")
        for steps, size in [(2, 4), (5, 2), (STEPS, 4)]:
            flags = [f"--steps={steps}", "--checkpoint", saved]
            expected = undisturbed(start, f"reference-{steps}", *flags, world_size=size)
        assert run.losses() == expected.losses()
        last = f"step-{STEPS:09}"
        assert run.checkpoints()[last] == read_checkpoint(saved / last)

    in_a_warm_process(ranks, scenario)
