"""A job on a 2-D mesh, and the story that most tests of recovery tell about it."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from meshkeeper._health.recovery import freeing
from tests.client.kit import backend_name, device, tensor
from tests.support.waiting import wait_until

JOB = "job-42"


class Job:
    """One rank's view. With 4 ranks, tp is [0, 1] and [2, 3], and dp is [0, 2] and [1, 3]."""

    def __init__(self, me, **arguments):
        from meshkeeper import MeshClient

        self.me, self.rank = me, me.rank
        self.client = MeshClient(job=JOB, device=device(), **arguments)
        self.groups = {}
        self.set_up()

    def set_up(self):
        """Returns the dims whose group is the very object that it was."""
        self.mesh = self.client.get_mesh(JOB, (2, -1), ("dp", "tp"))
        before, self.groups = self.groups, {dim: self.mesh.get_group(dim) for dim in ("dp", "tp")}
        self.dp, self.tp = self.groups.values()
        assert all(self.groups[dim].group_name == old.group_name for dim, old in before.items())
        return {dim for dim, old in before.items() if self.groups[dim] is old}

    def recover(self):
        self.client.recover()
        return self.set_up()

    def check(self, salt=0):
        """Collectives, transfers and DTensor, on every group, with the right results."""
        for group in (self.tp, self.dp, dist.group.WORLD):
            check_group(group, salt)
        if backend_name() == "nccl":  # The stand-in can't multiply.
            return
        whole = torch.arange(144.0).view(12, 12) + salt
        left = distribute_tensor(whole, self.mesh, [Shard(0), Shard(1)])
        right = distribute_tensor(whole.T, self.mesh, [Replicate(), Shard(0)])
        product = left @ right
        assert product.placements == (Shard(0), Partial())
        assert torch.equal(product.full_tensor(), whole @ whole.T)

    def step(self):
        for group in (self.tp, self.dp, dist.group.WORLD):
            dist.all_reduce(summed := tensor([1.0]), group=group)
            trusted(summed)


def trusted(result):
    """A result as a list. On NCCL, only the client's check tells whether it is rubbish."""
    if result.is_cuda:
        freeing.check()
    return result.tolist()


def barrier():
    dist.all_reduce(summed := tensor([1.0]))
    trusted(summed)


def check_group(group, salt=0):
    members, rank = dist.get_process_group_ranks(group), dist.get_rank()
    total = tensor([2**rank + salt] * 3)
    dist.all_reduce(total, group=group)
    assert trusted(total) == [sum(2**member + salt for member in members)] * 3
    at = members.index(rank)
    received = tensor([0])
    ring = [
        dist.P2POp(dist.isend, tensor([rank + salt]), members[(at + 1) % len(members)], group),
        dist.P2POp(dist.irecv, received, members[at - 1], group),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert trusted(received) == [members[at - 1] + salt]


@dataclass
class Outcome:
    kept: set
    error: str
    """What the mishap raised."""
    seconds: float
    """How long the mishap took."""


def survivor(mishap, after=None, **arguments):
    """A rank that works, goes through `mishap(job)`, recovers, and works again."""

    def run(me):
        job = Job(me, **arguments)
        job.check()
        started, error = time.monotonic(), ""
        try:
            me.sync()  # On NCCL, the mishap of a quicker rank can raise here already.
            mishap(job)
        except RuntimeError as raised:
            error = str(raised)
        seconds = time.monotonic() - started
        kept = job.recover()
        finish(job, after)
        return Outcome(kept, error, seconds)

    return run


def replacement(after=None, **arguments):
    return lambda me: finish(Job(me, **arguments), after)


def finish(job, after=None):
    job.check(salt=100)
    if after:
        after(job)
    barrier()


def await_deaths(launch, dead):
    def over():
        codes = {rank: process.exitcode for rank, process in launch.processes.items()}
        return all(codes[rank] for rank in dead) or any(code == 1 for code in codes.values())

    wait_until(over, what=f"the death of {dead}")


def tell(ranks, mishap, dead=(), world_size=4, after=None, env=None, **arguments):
    """Run the story, with a replacement for each of `dead`. Returns the outcomes by rank."""
    first = ranks.start(survivor(mishap, after, **arguments), world_size, env=env)
    await_deaths(first, dead)
    second = ranks.start(replacement(after, **arguments), world_size, only=dead, env=env)
    outcomes = first.results(dead)
    second.results()
    return {rank: outcome for rank, outcome in enumerate(outcomes) if outcome}


def kept_by(outcomes):
    return {rank: outcome.kept for rank, outcome in outcomes.items()}


def killing(*dead):
    """Between two steps."""

    def mishap(job):
        if job.rank in dead:
            job.me.die()
        barrier()

    return mishap
