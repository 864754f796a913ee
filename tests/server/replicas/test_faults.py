"""Random faults under concurrent writes. `make faults` runs many rounds; CI runs a few."""

import collections
import os
import random
import time

import pytest

from meshkeeper_server.store.etcd.election import LEASE_SECONDS
from tests.server.replicas.test_failover import total
from tests.server.replicas.writers import Writers
from tests.support.calls import Operator

ROUNDS = int(os.environ.get("FAULT_ROUNDS", 4))
SEED = int(os.environ.get("FAULT_SEED", 0))

pytestmark = pytest.mark.timeout(300 + 30 * ROUNDS)


@pytest.mark.slow
def test_kills_lose_nothing_on_sqlite(server):
    rng = random.Random(SEED)
    with Writers(server.address) as writers:
        for _ in range(ROUNDS):
            writers.await_progress()
            time.sleep(rng.uniform(0, 0.2))  # Not to wait, but to strike at a random moment.
            server.kill()
            server.start()
    server.kill()
    server.start()
    writers.check()
    report(f"{ROUNDS} kills", writers)


def train(me):
    """Builds and uses one new group after another. Returns their tags."""
    import torch
    import torch.distributed as dist

    from meshkeeper import MeshClient

    tags = []
    with MeshClient(job="training") as client:
        stop = torch.zeros(1)
        while not stop.item():
            group = client.new_group([0, 1], lane=f"lane-{len(tags)}")
            assert total(group) == 2
            tags.append(group.group_name)
            client.release(group)
            me.signal("training")
            time.sleep(0.1)
            stop += (me.folder / "signal-stop").exists()
            dist.all_reduce(stop)
    return tags


class Faults:
    """Each one strikes, lasts a random time, and is undone."""

    def __init__(self, etcd, replicas, rng):
        self._etcd = etcd
        self._replicas = replicas
        self._rng = rng

    def kill_leader(self):
        self._replicas.leader().kill()
        self._replicas.start()

    def stop_leader(self):
        assert self._replicas.leader().stop() == 0
        self._replicas.start()

    def freeze_leader(self):
        self._freeze([self._replicas.leader()])

    def kill_every_coordinator(self):
        for server in self._replicas.servers:
            server.kill()
        self._replicas.start()

    def kill_etcd_member(self):
        self._kill([self._rng.choice(self._etcd.members)])

    def freeze_etcd_leader(self):
        self._freeze([self._etcd.leader()])

    def kill_etcd_quorum(self):
        self._kill(self._rng.sample(self._etcd.members, self._rng.choice([2, 3])))

    def freeze_etcd_quorum(self):
        self._freeze(self._rng.sample(self._etcd.members, 2))

    def _freeze(self, processes):
        for process in processes:
            process.freeze()
        self._last()
        for process in processes:
            process.thaw()

    def _kill(self, members):
        for member in members:
            member.kill()
        self._last()
        for member in members:
            member.start()
        self._etcd.await_ready()

    def _last(self):
        """Sometimes within the lease, sometimes past it."""
        time.sleep(self._rng.uniform(0, 1.75 * LEASE_SECONDS))


@pytest.mark.slow
def test_kills_and_freezes_lose_nothing_on_etcd(ranks, etcd, replicas):
    rng = random.Random(SEED)
    faults = Faults(etcd, replicas, rng)
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    script = [kind for _ in range(ROUNDS) for kind in rng.sample(kinds, len(kinds))][:ROUNDS]
    launch = ranks.start(train, 2, env={"MESHKEEPER_ADDRESS": replicas.addresses})
    ranks.wait_for("training")
    with Writers(replicas.addresses) as writers:
        for kind in script:
            writers.await_progress()
            time.sleep(rng.uniform(0, 0.2))
            print(time.strftime("%X"), kind)
            getattr(faults, kind)()
    ranks.signal("stop")
    tags, peers_tags = launch.results()
    assert tags == peers_tags

    # What counts is what is on etcd's disks.
    for process in [*replicas.servers, *etcd.members]:
        process.kill()
    for member in etcd.members:
        member.start()
    replicas.start()
    writers.tags |= {("training", tag) for tag in tags}
    writers.check()
    assert [job.generation for job in Operator(replicas.addresses).get("jobs", "training")] == [1]
    report(f"{dict(collections.Counter(script))}, {len(tags)} groups of real ranks", writers)


def report(faults, writers):
    print(
        f"seed {SEED}: {faults}. Acknowledged and kept: {len(writers.meshes)} definitions, "
        f"{writers.batches} large batches, {len(writers.tags)} tags."
    )
