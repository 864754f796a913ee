"""Under attempts(), only the worker that is lost or hung is killed and replaced."""

import itertools
from dataclasses import replace

import pytest

from meshkeeper_proto.protocol import messages as m
from tests.server.core.elastic.test_elastic import Elastic
from tests.server.core.nodes.cluster import terms
from tests.server.core.nodes.test_restarts import statuses
from tests.server.core.watching.programs import Call, Run


class ElasticJob:
    """Gives each of the nodes' processes a client that runs attempts()."""

    def __init__(self, cluster, hosts="ab", pids=None, **flags):
        cluster.pids = pids or cluster.pids
        self.cluster, cluster.has_training, self.clients = cluster, False, {}
        self.agents = cluster.launch(hosts, terms(2, **flags), workers=2)
        self.ranks = [self.connect(p) for agent in self.agents for p in agent.workers]
        cluster.wait(0.1)
        for client in self.ranks:
            client.seat()
        cluster.wait(1)

    def connect(self, process):
        has_rank = process.rank is not None
        client = Elastic(self.cluster, process.rank, 4, m.Terms(has_state=has_rank))
        who = process.claim
        client.claim = replace(client.claim, host=who.host, pid=who.pid, run_id=who.run_id)
        client.claim = replace(client.claim, agent=who.agent)
        client.process, self.clients[process] = process, client
        client.join(store="store") if has_rank else client.offer()
        return client

    def connect_spares(self):
        for process in (p for agent in self.agents for p in agent.workers):
            if process not in self.clients:
                self.connect(process)

    def kill(self, rank):
        self.ranks[rank].process.kill()
        self.ranks[rank].disconnect()

    def recover(self, *lost, **terms):
        """The others recover, and spares take those ranks."""
        for rank, client in enumerate(self.ranks):
            if rank not in lost:
                client.terms = m.Terms(has_state=True, **terms)
                client.recover()
        self.cluster.wait(0.1)
        for client in self.clients.values():
            if any(isinstance(told, m.Joined) for told in self.cluster.inboxes[client.id]):
                self.ranks[client.seat()[0]] = client
        assert all(self.ranks[rank].process.exit_code is None for rank in lost)

    def replace(self, rank, **terms):
        self.kill(rank)
        self.cluster.wait(1)
        self.connect_spares()
        self.recover(rank, **terms)

    def hang(self, culprit, seconds):
        world = tuple(range(4))
        run = Run({rank: [Call(world)] * (1 + (rank != culprit)) for rank in world})
        began = self.cluster.now
        for client in self.ranks:
            client.hello(watched=True)
        while (still := self.cluster.now - began) < seconds and not self.cluster.decisions:
            for rank, client in enumerate(self.ranks):
                probes = [probe.id for probe in client.told(m.Probe)]
                for probe in probes or [0] * (1 < still < 1.2):
                    fields = {"positions": run.positions(rank, still), "still_seconds": still}
                    client.send(m.Progress(client.generation, probe=probe, **fields))
            self.cluster.step()

    @property
    def has_restarted(self):
        return len(self.agents[0].starts) > 1


def test_one_worker_is_replaced_and_named_by_the_rank_that_it_has_by_then(cluster):
    job = ElasticJob(cluster)
    others = [client.process for client in job.ranks[:3]]
    for _ in range(2):
        job.replace(3)
    assert cluster.decisions == ["replaces a worker, because rank 3 on b was killed by SIGKILL"] * 2
    assert all(process.exit_code is None for process in others) and not job.has_restarted


def test_a_death_is_announced_even_if_a_spare_has_its_rank_before_its_node_reports(cluster):
    job = ElasticJob(cluster, "abc")
    job.connect_spares()
    job.agents[1].is_cut_off = True
    job.kill(3)
    job.recover(3)
    cluster.wait(0.5)
    job.agents[1].is_cut_off = False
    cluster.wait(1)
    job.replace(0)
    assert len(cluster.decisions) == cluster.job().record.launch.failures == 2


@pytest.mark.parametrize("committed", [False, True])
def test_failures_without_a_commit_between_are_a_crash_loop(cluster, committed):
    job = ElasticJob(cluster)
    for _ in range(2):
        job.replace(3, committed=committed)
        cluster.wait(1)
    job.kill(3)
    cluster.wait(2)
    assert [agent.status for agent in job.agents] == [None if committed else 1] * 2


def test_a_hung_rank_is_evicted_and_killed_once_and_only_with_a_hang_timeout(cluster):
    job = ElasticJob(cluster, hang_timeout=8)
    hung = job.ranks[2].process
    job.hang(2, seconds=12)
    for client in (*job.ranks[:2], job.ranks[3]):
        client.recover()
    cluster.wait(40)  # Its replacement is slow to start.
    assert hung.exit_code == -9 and job.agents[1].workers[0].rank is None
    (decision,) = cluster.decisions
    assert decision.startswith("replaces a worker, because it has been stalled for 8 s")
    job.connect_spares()
    cluster.wait(1)
    assert cluster.job().generation_number == 2 and not job.has_restarted


def test_a_hang_without_the_flag_costs_no_worker(cluster):
    job = ElasticJob(cluster)
    job.hang(2, seconds=12)
    cluster.wait(40)
    assert len(cluster.decisions) == 1 and job.ranks[2].process.exit_code is None


@pytest.mark.parametrize("how", ["evicted", "frozen"])
def test_a_worker_that_has_lost_its_rank_is_killed_and_that_is_no_failure(cluster, how):
    job = ElasticJob(cluster, "abc")
    job.connect_spares()
    victim = job.ranks[1]
    cluster.core.evict("job-42", 1, 0, cluster.now) if how == "evicted" else victim.disconnect()
    job.recover(1)
    cluster.wait(3)
    assert victim.process.exit_code == -9 and victim.process not in job.agents[0].workers
    assert not cluster.decisions and job.ranks[1].claim.host == "c"


@pytest.mark.parametrize("has_new_leader", [False, True])
def test_an_eviction_kills_its_worker_and_none_with_that_pid_in_another_container(
    cluster, has_new_leader
):
    job = ElasticJob(cluster, "aa", pids=itertools.cycle((7, 8)))
    if has_new_leader:
        cluster.crash(), cluster.restart()
        for rank in (0, 2, 3):
            job.ranks[rank].reconnect()
        cluster.wait(1)
    cluster.core.evict("job-42", 1, 0, cluster.now)
    cluster.wait(3)
    assert job.ranks[3].claim.pid == job.ranks[1].claim.pid
    assert [job.ranks[rank].process.exit_code for rank in (1, 3)] == [-9, None]


def test_a_spare_nodes_workers_take_over_from_a_lost_node_and_all_finish(cluster):
    job = ElasticJob(cluster, "abcd", hang_timeout=8)
    a, b, c, d = job.agents
    assert [process.rank for process in c.workers] == [None, None]
    d.workers[0].kill()
    job.kill(2), job.kill(3), b.kill()
    cluster.wait(2)
    job.connect_spares()
    job.recover(2, 3)
    assert cluster.decisions == ["goes on without a node, because the node b was lost"]
    for process in (*a.workers, *c.workers, *d.workers):
        process.end(0)
    assert statuses(cluster) == [0, -9, 0, 0] and not job.has_restarted


def test_a_spare_that_comes_after_the_last_attempt_does_not_keep_the_job_from_finishing(cluster):
    job = ElasticJob(cluster, "abc")
    for client in job.ranks:
        client.terms = m.Terms(has_state=True, finished=True)
        client.hello()
    cluster.wait(1)
    job.connect_spares()
    for client in job.ranks:
        client.leave()
        client.process.end(0)
    assert statuses(cluster) == [0, 0, 0] and cluster.decisions == ["has finished"]


def test_when_no_worker_is_left_all_restart_after_the_spare_nodes_have_stopped_too(cluster):
    job = ElasticJob(cluster, "abc")
    a, b, c = job.agents
    c.stop_seconds = 3
    for rank in range(4):
        job.kill(rank)
    b.kill()
    cluster.until(lambda: job.has_restarted)
    cluster.wait(1)
    assert (a.node_rank, c.node_rank) == (0, 1) and [p.rank for p in c.workers] == [2, 3]
    assert not any(text.startswith("waits") for text in cluster.decisions), cluster.decisions
