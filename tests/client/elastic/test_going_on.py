"""A bad spare, a bad rank or a lost store doesn't end a job that could go on."""

import os
import socket
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from meshkeeper import RankLostError
from meshkeeper._health.recovery.failure_monitor import FailureMonitor
from meshkeeper._protocol.session import Session
from meshkeeper._runtime import tcp_store
from tests.client.elastic.kit import (
    SPARE,
    Trainer,
    after_next,
    dying,
    impatient_server,
    start_spares,
    trainer,
)
from tests.client.kit import refusal
from tests.support.waiting import wait_until

server = impatient_server


def test_a_shrunk_job_backs_off_from_a_spare_that_raises_in_its_set_up(server, ranks):
    class Job(Trainer):
        def at(self, point, step):
            dying([1])(self, point, step)
            if point == "commit" and dist.get_world_size() == 1:
                self.me.signal(f"alone-{self.attempt.number}")

        def is_over(self, state):
            """Some steps after the test's signal, in each of which the job could have grown."""
            if not (self.me.folder / "signal-restarted").exists():
                self.steps = state["step"] + 200
            return super().is_over(state)

    def broken(job, point, step):
        raise FileNotFoundError("no data on this host")

    ranks.signal("go")
    # Only the death counts as a failure.
    first = ranks.start(lambda me: Job(me, tp=1).run(shrink_after=0.2, max_failures=1), 2)
    ranks.wait_for("alone-1")
    bad = trainer(broken, tp=1)
    start_spares(ranks, lambda me: refusal(FileNotFoundError, bad, me)).results()
    restarted = start_spares(ranks, bad)
    ranks.signal("restarted")
    starts = first.results([1])[0].starts
    assert [size for _, size, _ in starts] == [2, 1, 1]
    assert starts[2][2] > starts[1][2]
    assert restarted.results()[0].starts == []


@pytest.mark.slow
@pytest.mark.parametrize("way_out", ["another spare", "shrinking"])
def test_a_spare_that_cannot_reach_its_peers_is_passed_over(server, ranks, way_out):
    function = trainer(dying([1]), {"shrink_after": 0.2} if way_out == "shrinking" else {}, tp=1)

    def cut_off(me):
        after_next(Session, "join", lambda: me.signal("offered"))
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            address, plain = f"127.0.0.1:{closed.getsockname()[1]}", tcp_store.connect
            with mock.patch.object(tcp_store, "connect", lambda _, limit: plain(address, limit)):
                return function(me)

    first, bad = ranks.start(function, 2), start_spares(ranks, cut_off)
    ranks.wait_for("offered")
    good = start_spares(ranks, function) if way_out == "another spare" else None
    ranks.signal("go")
    assert first.results([1])[0].history == [2, 2, *[2 if good else 1] * 4]
    assert "joining job again" in bad.output(0)
    assert bad.results()[0].starts == []
    assert good is None or good.results()[0].starts == [(1, 2, 2)]


@pytest.mark.slow
def test_a_rank_that_hangs_is_replaced_after_the_groups_timeout(server, ranks):
    def at(job, point, step):
        if job.is_original and (point, step, job.rank) == ("step", 3, 1):
            job.me.wait_for("finished")

    function = trainer(at, tp=1, arguments={"group_timeout": 3})
    first = ranks.start(
        lambda me: refusal(RankLostError, function, me) if me.rank else function(me), 2
    )
    assert start_spares(ranks, function).results()[0].starts == [(1, 2, 2)]
    ranks.signal("finished")
    survivor, told = first.results()
    assert survivor.history == [2] * 6
    assert "should exit" in told


def test_a_rank_that_keeps_failing_first_gives_way_to_a_spare(server, ranks):
    def at(job, point, step):
        if job.me.launch == 0 and (point, step, job.me.rank) == ("step", 3, 1):
            job.me.wait_for("go")
            raise dist.DistBackendError("NCCL error: unhandled cuda error, ncclUnhandledCudaError")

    function = trainer(at, tp=1)
    first, spare = ranks.start(function, 2), start_spares(ranks, function)
    ranks.signal("go")
    healthy, failing = first.results()
    assert failing.starts == [(1, 2, None), (1, 2, 2), (1, 2, 2)]
    assert healthy.history == [2] * 6
    assert spare.results()[0].starts == [(1, 2, 2)]


@pytest.mark.slow
def test_a_spare_and_shrinking_are_used_after_the_store_was_wiped(server, ranks, tmp_path):
    def at(job, point, step):
        if job.is_original and (point, step) == ("step", 3):
            job.me.signal("running")
        dying([1, 2])(job, point, step)

    function = trainer(at, {"shrink_after": 0.5}, tp=1)
    first, spare = ranks.start(function, 3), start_spares(ranks, function)
    ranks.wait_for("running")
    server.kill()
    server.store = f"sqlite:{tmp_path / 'empty.db'}"
    server.start()
    pids = {spare.pid(0), *map(first.pid, range(3))}
    wait_until(lambda: pids <= {worker.pid for worker in server.get("workers")})
    ranks.signal("go")
    assert first.results([1, 2])[0].history == [3, 3, 2, 2, 2, 2]
    assert spare.results()[0].starts == [(1, 2, 2)]


@pytest.mark.slow
def test_a_spare_takes_a_rank_that_never_starts(server, ranks):
    function = trainer(tp=1)
    first, spare = ranks.start(function, 2, only=[1]), ranks.start(function, 1, env=SPARE)
    results = spare.results() + first.results()
    assert [result.starts for result in results] == [[(0, 2, None)], [(1, 2, None)]]


@pytest.mark.slow
def test_a_job_starts_with_whole_slices_if_a_rank_never_does(server, ranks):
    function = trainer(terms={"shrink_after": 0.2}, arguments={"join": False})
    results = ranks.start(function, 4, only=[0, 1, 3]).results()
    assert [result.starts for result in results] == [[(0, 2, None)], [(1, 2, None)], []]


def test_a_dead_ranks_loader_worker_does_not_keep_its_connection_open(server, ranks):
    port = int(server.address.rpartition(":")[2])

    def is_connected():
        return any(c.raddr and c.raddr.port == port for c in psutil.Process().net_connections())

    def at(job, point, step):
        def stuck(batch):
            job.me.signal(f"connected-{is_connected()}")
            job.me.signal("loading")
            job.me.wait_for("finished")
            os._exit(0)

        if job.is_original and (point, step, job.rank) == ("step", 3, 1):
            loader = DataLoader(
                [0], num_workers=1, collate_fn=stuck, multiprocessing_context="fork"
            )
            job.batches = iter(loader)
            job.me.wait_for("loading")
            assert is_connected()
        dying([1])(job, point, step)

    function = trainer(at, tp=1)
    first, spare = ranks.start(function, 2), start_spares(ranks, function)
    ranks.signal("go")
    try:
        assert spare.results()[0].starts == [(1, 2, 2)]
    finally:
        ranks.signal("finished")
    assert first.results([1])[0].history == [2] * 6
    assert (ranks.folder / "signal-connected-False").exists()


def test_a_rank_that_closes_its_client_and_lingers_is_replaced_without_a_witness(server, ranks):
    """A witness would first have to stand still for 5 s."""

    def at(job, point, step):
        if job.is_original and (point, step) == ("step", 3):
            FailureMonitor.examine = lambda *_: None
            job.me.wait_for("go")
            if job.rank == 1:
                raise KeyboardInterrupt

    function = trainer(at, tp=1)

    def lingering(me):
        try:
            return function(me)
        except KeyboardInterrupt:  # Its traceback keeps the groups' connections open.
            return me.wait_for("finished")

    first, spare = ranks.start(lingering, 2), start_spares(ranks, function)
    ranks.signal("go")
    assert spare.results()[0].starts == [(1, 2, 2)]
    ranks.signal("finished")
    assert first.results()[0].history == [2] * 6
