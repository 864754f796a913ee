"""torch's own parts after a recovery, and what a process keeps of its earlier generations."""

import gc
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tests.client.recovery.kit import JOB, Job, check_group, tell
from tests.support.waiting import wait_until


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(rank):
    return torch.arange(8.0).view(2, 4) / (rank + 5)


def expected_gradient(members):
    plain = model()
    for member in members:
        (plain(batch(member)).sum() / len(members)).backward()
    return plain[0].weight.grad


def train_wrapped(job):
    replicated = DistributedDataParallel(model(), process_group=job.dp)
    replicated(batch(job.rank)).sum().backward()
    expected = expected_gradient(dist.get_process_group_ranks(job.dp))
    torch.testing.assert_close(replicated.module[0].weight.grad, expected)
    sharded = fully_shard(model(), mesh=job.mesh)
    sharded(batch(job.rank)).sum().backward()
    torch.testing.assert_close(sharded[0].weight.grad.full_tensor(), expected_gradient(range(4)))
    return replicated, sharded


def test_ddp_and_fsdp_are_wrapped_again_and_old_dtensors_go_on(server, ranks):
    whole = torch.arange(16.0).view(4, 4)

    def mishap(job):
        job.old = distribute_tensor(whole, job.mesh, [Shard(0), Shard(1)])
        job.wrapped = replicated, sharded = train_wrapped(job)
        dist.barrier()
        job.me.sync()
        loss = replicated(batch(job.rank)).sum() + sharded(batch(job.rank)).sum()
        if job.rank == 0:
            job.me.die()
        loss.backward()
        dist.barrier()

    def after(job):
        train_wrapped(job)
        new = distribute_tensor(whole, job.mesh, [Shard(0), Shard(1)], src_data_rank=None)
        assert torch.equal((getattr(job, "old", new) + new).full_tensor(), 2 * whole)

    assert all(outcome.error for outcome in tell(ranks, mishap, [0], after=after).values())


@pytest.mark.slow
def test_many_recoveries_leave_no_threads_descriptors_or_hooks_behind(server, ranks):
    def run(me):
        job, process = Job(me), psutil.Process()

        def recover():
            if me.rank == 0:
                job.unmatched = dist.isend(torch.ones(1), 1, job.tp)
            assert job.recover() == ({"dp"} if me.rank < 2 else {"dp", "tp"})
            job.check()
            me.sync()

        def use():
            gc.collect()
            return process.num_threads(), process.num_fds(), threading.active_count()

        recover()
        recover()
        before, hook = use(), sys.excepthook
        for _ in range(12):
            recover()
        # gRPC's own pool of threads comes and goes.
        wait_until(lambda: all(a <= b + 4 for a, b in zip(use(), before, strict=True)), 10)
        assert sys.excepthook is hook
        me.sync()

    ranks.run(run)


@pytest.mark.slow
def test_waits_behave_as_in_plain_torch(server, ranks):
    def run(me):
        from meshkeeper import MeshClient

        class Own(dist.Work):
            def wait(self, timeout=None):
                return 2

        group = MeshClient(job=JOB).new_group(lane="a")
        future = torch.futures.Future()
        future.set_result([])
        assert torch._C._distributed_c10d._create_work_from_future(future).wait()
        assert Own().wait() == 2

        # A peer that is later than the samples in which a lost wait is looked for.
        for operation in (check_group, exchange):
            if me.rank == 0:
                time.sleep(2.5)
            operation(group)

        compiled = torch.compile(lambda t: exchange(group) + t, backend="eager")
        assert compiled(torch.ones(1)).item() == 2 - me.rank

        short = MeshClient().new_group(lane="b")
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="imed out"):
                dist.barrier(short, async_op=True).wait(dist.default_pg_timeout / 1e6)
        me.sync()
        MeshClient().recover()
        assert MeshClient().new_group(lane="a") is group
        dist.barrier()

    def exchange(group):
        rank, received = dist.get_rank(), torch.zeros(1)
        sending = dist.isend(torch.tensor([float(rank)]), 1 - rank, group)
        dist.recv(received, 1 - rank, group)
        sending.wait()
        return received

    ranks.run(run, 2)
