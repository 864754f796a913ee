"""Survivors that get no error: behind a dead rank on NCCL, or a frozen one on any backend."""

import atexit
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

from meshkeeper._health.recovery import failure_monitor, freeing
from meshkeeper._torch import severing
from meshkeeper._torch.patches import traffic
from tests.client.kit import backend_name, join, on_both_backends, recover_together, tensor, total
from tests.client.recovery.kit import (
    JOB,
    Job,
    await_deaths,
    barrier,
    check_group,
    finish,
    replacement,
    survivor,
    tell,
    trusted,
)
from tests.client.relay import Relay
from tests.nccl import log
from tests.nccl.devices import on_standin
from tests.support.waiting import wait_until

TORCHRUN = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
BLOCKING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": "1"}
SOCKETS = {"STANDIN_SOCKETS": "1"}
# Far below the groups' timeout, and the coordinator's recovery grace.
SOON = 20


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("dead", "env"), [(0, TORCHRUN), (3, BLOCKING | SOCKETS)], ids=["0", "3-blocking-sockets"]
)
def test_survivors_are_freed_when_the_replacement_arrives(server, ranks, dead, env):
    # Where NCCL notices the death, its error may come first.
    never_notices = on_standin() and "STANDIN_SOCKETS" not in env
    why = "job-42 is recovering" + ("" if never_notices else "|an operation failed")

    def mishap(job):
        plain, unused = dist.new_group(), dist.new_group()
        assert total(1, plain) == 4
        job.me.sync()
        if job.rank == dead:
            job.me.die()
        value = tensor([1])
        with pytest.raises(RuntimeError):
            total(1, plain)
        with pytest.raises(RuntimeError, match=f"can't be trusted: ({why})"):
            job.client.check()
        wait_until(lambda: len(log.ended()) == len(log.made()))
        with pytest.raises(RuntimeError):
            dist.all_reduce(value, group=unused)  # It must not begin to connect.
        # A batch that raises stays open in NCCL, and would hold back what follows the recovery.
        dist.batch_isend_irecv([dist.P2POp(dist.isend, value, dead)])

    outcomes = tell(ranks, mishap, [dead], after=lambda job: job.client.check(True), env=env)
    assert all(outcome.error and outcome.seconds < SOON for outcome in outcomes.values())


@on_both_backends
@pytest.mark.parametrize("blocked_in", ["all_reduce", pytest.param("recv", marks=pytest.mark.slow)])
def test_a_frozen_rank_is_given_up_once_its_replacement_waits(server, ranks, blocked_in):
    def mishap(job):
        failure_monitor.STANDSTILL_SECONDS = 1
        # NCCL connects a pair of ranks at its first transfer, and can't be freed from that.
        for peer in range(3):
            if job.rank in (peer, 3):
                (dist.send if job.rank == 3 else dist.recv)(tensor([0]), peer + 3 - job.rank)
        barrier()
        if job.rank == 3:
            # In place of the coordinator's keepalive, which takes long to notice.
            job.client._membership.driver.connection.close(died=True)
            job.me.signal("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)
        if blocked_in == "recv":
            dist.recv(received := tensor([0]), 3)
            trusted(received)
        job.step()

    first = ranks.start(survivor(mishap))
    ranks.wait_for("freezing")
    ranks.start(replacement(), only=[3]).results()
    wait_until(lambda: all(first.processes[rank].exitcode is not None for rank in range(3)))
    first.kill(3)
    assert all(outcome.error and outcome.seconds < SOON for outcome in first.results([3])[:3])


@pytest.mark.slow
def test_a_rank_that_only_the_coordinator_has_lost_is_not_given_up(server, ranks):
    def run(me):
        failure_monitor.STANDSTILL_SECONDS = 0
        looks, look = [], failure_monitor.FailureMonitor._look
        failure_monitor.FailureMonitor._look = lambda self, s: (look(self, s), looks.append(s.lost))
        job = Job(me)
        me.signal(f"running-{me.rank}")
        if me.rank == 0:
            threading.Thread(
                target=lambda: (wait_until(lambda: sum(looks) > 2), me.signal("asked"))
            ).start()
        else:
            me.wait_for("asked")
        barrier()
        job.client.check()

    with Relay(server.address) as relay:
        launch = ranks.start(
            run, 2, env=lambda rank: rank and {"MESHKEEPER_ADDRESS": relay.address}
        )
        ranks.wait_for("running-0")
        ranks.wait_for("running-1")
    ranks.start(replacement(), 2, only=[1])
    launch.results()


@pytest.mark.nccl
def test_a_timeout_with_no_death_is_recovered_from(server, ranks):
    def run(me):
        job = Job(me, group_timeout=3)
        job.check()
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                total(1)
            with pytest.raises(RuntimeError, match="timed out"):
                job.client.check()
        else:  # It is in no operation, so it may take its time.
            wait_until(lambda: severing.is_severed(dist.group.WORLD))
            time.sleep(2 * float(os.environ["MESHKEEPER_ABORT_GRACE"]))
        job.recover()
        finish(job)
        job.client.close()
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"

    ranks.run(run, 2, env=lambda rank: {**TORCHRUN, "MESHKEEPER_ABORT_GRACE": 0.5 if rank else 30})


@pytest.mark.nccl
def test_a_process_that_goes_on_after_an_aborted_operation_ends(server, ranks):
    def run(me):
        client = join(group_timeout=3)
        assert total(1) == 3
        client.check()
        if me.rank < 2:
            with pytest.raises(RuntimeError):
                total(1)
        if me.rank == 1:
            client.close()
            atexit._run_exitfuncs()
        me.wait_for("never")

    launch = ranks.start(run, 3, env=lambda rank: {"MESHKEEPER_ABORT_GRACE": 60 if rank else 1})
    await_deaths(launch, [0, 1])
    wait_until(lambda: [launch.processes[rank].exitcode for rank in (0, 1)] == [1, 1])
    assert "recover() was not called within 1 s" in launch.output(0)
    assert "the script ended without a call of recover()" in launch.output(1)


@pytest.mark.nccl
def test_a_script_that_never_checks_gets_an_error_and_no_rubbish(server, ranks):
    def run(me):
        client = join()
        if me.launch == 0:
            assert total(1) == 2
            me.sync()
            if me.rank == 1:
                me.die()
            with pytest.raises(RuntimeError, match="can't be trusted: an operation failed"):
                total(1)
            me.signal("raised")
            client.recover()
        assert total(1) == 2

    # torch aborts by itself after four times this long, and a busy machine may be slow to be first.
    env = {**SOCKETS, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 400}
    first = ranks.start(run, 2, env=env)
    wait_until(lambda: (ranks.folder / "signal-raised").exists() or first.processes[0].exitcode)
    second = ranks.start(run, 2, only=[1])
    first.results(dead=[1])
    second.results()


@pytest.mark.nccl
def test_a_send_that_nccl_refused_holds_nothing_back_after_the_recovery(server, ranks):
    def run(me):
        client, value = join(), tensor([0])
        client.check()
        if me.launch == 0:
            for source in (0, 1):  # NCCL connects each direction at its first use.
                (dist.send if me.rank == source else dist.recv)(value, 1 - me.rank)
            client.check()
            me.sync()
            if me.rank == 1:
                me.die()
            works = [dist.irecv(value, 1)]
            with pytest.raises(RuntimeError):
                wait_until(lambda: works.append(dist.isend(value, 1)))
            me.signal("refused")
            client.recover()
        check_group(dist.group.WORLD)

    first = ranks.start(run, 2, env=SOCKETS)
    wait_until(lambda: (ranks.folder / "signal-refused").exists() or first.processes[0].exitcode)
    second = ranks.start(run, 2, only=[1])
    first.results(dead=[1])
    second.results()


@pytest.mark.nccl
def test_quiet_groups_are_kept_on_request(server, ranks):
    def run(me):
        client = join()
        sums, sends = client.new_group(lane="sums"), client.new_group(lane="sends")
        assert total(1, sums) == 2
        check_group(sends)
        recover_together(me, client)
        assert client.new_group(lane="sums") is sums and total(1, sums) == 2
        assert client.new_group(lane="sends") is not sends
        check_group(client.new_group(lane="sends"))
        client.check(all_ranks=True)

    ranks.run(run, 2, env={"MESHKEEPER_KEEP_NCCL": "1"})


@pytest.mark.nccl
def test_a_survivor_that_is_stuck_connecting_does_not_hang(server, ranks):
    def run(me):
        client = join()
        group = client.new_group(lane="unused")
        me.sync()
        if me.rank == 1:
            me.die()
        with pytest.raises(RuntimeError):
            total(1, group)
            client.check()

    first = ranks.start(run, 2, env={"MESHKEEPER_ABORT_GRACE": 2})
    await_deaths(first, [1])
    ranks.start(lambda me: join(), 2, only=[1])
    wait_until(lambda: first.processes[0].exitcode is not None, SOON)
    # A backend that connects as it is built is simply freed.
    assert first.processes[0].exitcode == 0 or "was not called within 2 s" in first.output(0)


@pytest.mark.nccl
def test_groups_are_aborted_side_by_side(server, ranks):
    if not on_standin():
        pytest.skip("it makes the stand-in's aborts wait for each other")

    def run(me):
        client = join()
        groups = [dist.group.WORLD, client.new_group(lane="a"), dist.new_group()]
        assert [total(1, group) for group in groups] == [2, 2, 2]
        client.check()
        kind = type(groups[0]._get_backend(tensor([0]).device))
        together, abort = threading.Barrier(3, timeout=SOON), kind.abort
        kind.abort = lambda backend: (together.wait(), abort(backend))
        freeing.taint.mark = lambda reason: None  # It would interrupt this thread, which trains.
        me.sync()
        freeing.free("a test")
        assert not together.broken and log.ended() == [2, 2, 2]

    ranks.run(run, 2)


@on_both_backends
def test_one_group_is_broken_from_another_thread_and_the_job_goes_on(server, ranks):
    def run(me):
        client = join(job=JOB)
        apart = client.new_group(lane="apart")
        severing.independent.add(apart)
        assert total(1, apart) == 2 and severing.failure(apart) is None
        if me.rank == 0:
            threading.Timer(0.2, severing.sever, [[apart], "a test"]).start()
            with pytest.raises(RuntimeError):
                total(1, apart)
                assert backend_name() == "nccl" and severing.failure(apart)
                total(1, apart)
            assert severing.failure(apart) == "a test"
        client.check(all_ranks=True)
        assert traffic.has_closed(1 - me.rank) is (False if backend_name() == "gloo" else None)
        me.sync()
        if me.rank == 1:
            me.die()
        if backend_name() == "gloo":
            wait_until(lambda: traffic.has_closed(1))
            client.check()
            with pytest.raises(RuntimeError):
                dist.all_reduce(tensor([1]), async_op=True).wait()
            with pytest.raises(RuntimeError, match="a collective failed"):
                client.check()

    ranks.run(run, 2, dead=[1])
