"""Kills at seeded random moments. `make test-kills` and `make test-kills-nccl` run many more."""

import itertools
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.client.kit import backend_name, device, on_both_backends, tensor
from tests.client.recovery.kit import JOB, Job
from tests.support.waiting import wait_until

SEEDS = int(os.environ.get("KILL_SEEDS", "1"))
KILLS = 4
STEPS_TO_SEE = 2
# Far below the groups' timeout, so a rank that only the timeout frees counts as a hang.
HANG_SECONDS = 60


def step(job, salt):
    """Every result is checked, and differs from step to step, so no stale message passes."""
    job.check(salt)
    size = 200_000
    for group in (job.tp, job.dp):
        members = dist.get_process_group_ranks(group)
        at = members.index(job.rank)
        total = torch.full((size,), job.rank + salt)
        summing = dist.all_reduce(total, group=group, async_op=True)
        received = torch.zeros(size, dtype=torch.long)
        mine = torch.full((size,), job.rank - salt)
        sending = dist.isend(mine, members[(at + 1) % len(members)], group, tag=1)
        dist.recv(received, members[at - 1], group, tag=1)
        sending.wait()
        summing.wait()
        assert torch.all(received == members[at - 1] - salt)
        assert torch.all(total == sum(members) + salt * len(members))


def step_on_nccl(job, salt):
    """An aborted operation raises nothing, so a result counts only after the client's check."""
    results = []
    for group in (job.tp, job.dp, dist.group.WORLD):
        members = dist.get_process_group_ranks(group)
        at = members.index(job.rank)
        total, received = tensor([job.rank + salt] * 3), tensor([-1])
        dist.all_reduce(total, group=group)
        ring = [
            dist.P2POp(dist.isend, tensor([job.rank]), members[(at + 1) % len(members)], group),
            dist.P2POp(dist.irecv, received, members[at - 1], group),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        results += [(total, [sum(members) + salt * len(members)] * 3)]
        results += [(received, [members[at - 1]])]
    job.client.check(all_ranks=True)
    for result, expected in results:
        assert result.tolist() == expected


def worker(me):
    from meshkeeper import MeshClient, MeshkeeperError

    client, job = MeshClient(job=JOB, device=device()), None
    take_step = step_on_nccl if backend_name() == "nccl" else step
    while True:
        try:
            job = job or Job(me)
            job.set_up()
            salt = tensor([random.SystemRandom().randrange(1000)])
            dist.broadcast(salt, 0)
            pids = tensor([os.getpid() * (rank == me.rank) for rank in range(me.world_size)])
            dist.all_reduce(pids)
            pids = pids.tolist()
            for done in itertools.count(1):
                take_step(job, int(salt) + done % 100)
                if done == STEPS_TO_SEE:
                    me.signal(f"{me.rank}-works-with-{'-'.join(map(str, pids))}")
        except (RuntimeError, MeshkeeperError) as error:
            print(repr(error), flush=True)
        client.recover()


@pytest.mark.slow
@on_both_backends
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_kills_end_in_neither_a_hang_nor_a_wrong_sum(server, ranks, seed):
    chance = random.Random(seed)
    size = chance.choice([4, 6])
    ranks.env["MESHKEEPER_ABORT_GRACE"] = 10
    launches = dict.fromkeys(range(size), ranks.start(worker, size))

    def replace(victims):
        for rank in victims:
            launches[rank].kill(rank)
        launches.update(dict.fromkeys(victims, ranks.start(worker, size, only=victims)))

    def await_steps():
        def all_step():
            pids = "-".join(str(launches[rank].pid(rank)) for rank in range(size))
            return all((ranks.folder / f"signal-{r}-works-with-{pids}").exists() for r in launches)

        def alive():
            # One that was stuck in NCCL's set-up ends itself, and torchrun would replace it.
            for rank, launch in list(launches.items()):
                if launch.processes[rank].exitcode and "ending this process" in launch.output(rank):
                    print(f"seed {seed}: rank {rank} ended itself")
                    replace([rank])
            return all(launch.processes[rank].is_alive() for rank, launch in launches.items())

        started = time.monotonic()
        try:
            wait_until(lambda: not alive() or all_step(), HANG_SECONDS)
            assert alive()
        except (TimeoutError, AssertionError):
            for rank, launch in launches.items():
                if launch.processes[rank].is_alive():
                    launch.send(rank, signal.SIGUSR1)
                    wait_until(lambda r=rank: "most recent call first" in launches[r].output(r), 5)
                print(f"--- rank {rank}\n{launch.output(rank)}")
            raise
        return time.monotonic() - started

    await_steps()
    for _ in range(KILLS):
        time.sleep(chance.uniform(0, 0.2))  # The moment of the kill is this test's input.
        victims = [chance.sample(range(size), chance.choice([1, 1, 1, 2]))]
        replace(victims[0])
        if chance.random() < 0.3:
            time.sleep(chance.uniform(0, 1))
            victims.append([chance.randrange(size)])
            replace(victims[1])
        print(f"seed {seed}: killed {victims} of {size}; steps again after {await_steps():.1f} s")
