"""How long a waiting request takes when its leader goes, with default settings.

Two real ranks, three coordinators and a three-member etcd run on loopback. Rank 0 asks for a new
group. While it waits, the leader gets a signal and rank 1 asks too. The time runs from the signal
until both ranks hold the built group. Rounds without a signal give the baseline.
"""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import rounds
from tests.support.etcd import EtcdCluster
from tests.support.ranks import Ranks
from tests.support.replicas import Replicas
from tests.support.servers import Server
from tests.support.waiting import wait_until

FAULTS = {
    "none": lambda leader: None,
    "SIGTERM": lambda leader: leader.process.terminate(),
    "SIGKILL": Server.kill,
    "SIGSTOP": Server.freeze,
}


def ask(count, me):
    from meshkeeper import MeshClient

    done = []
    with MeshClient(job="failover") as client:
        me.signal(f"joined-{me.rank}")
        for number in range(count):
            me.wait_for(f"ask-{number}-{me.rank}")
            client.new_group([0, 1], lane=f"lane-{number}")
            done.append(time.monotonic())
            me.signal(f"done-{number}-{me.rank}")
    return done


def measure(folder, script):
    """The seconds that each round took."""
    with (
        EtcdCluster(folder, size=3) as etcd,
        Replicas(folder, etcd.url()) as replicas,
        Ranks(folder / "ranks", {"MESHKEEPER_ADDRESS": replicas.addresses}) as ranks,
    ):
        launch = ranks.start(partial(ask, len(script)), 2)
        ranks.wait_for("joined-1")
        struck = []
        for number, fault in enumerate(script):
            leader = replicas.leader()
            ranks.signal(f"ask-{number}-0")
            wait_until(partial(leader.metric, "meshkeeper_requests_waiting"))
            # Anywhere between two renewals of the lease, on a connection that has settled.
            time.sleep(random.uniform(2, 2.5) if fault != "none" else 0)
            struck.append(time.monotonic())
            FAULTS[fault](leader)
            ranks.signal(f"ask-{number}-1")
            for rank in range(2):
                ranks.wait_for(f"done-{number}-{rank}")
            if fault != "none":
                leader.kill()
                replicas.start()
        return [max(ends) - start for start, *ends in zip(struck, *launch.results(), strict=True)]


def main():
    script = rounds.script(__doc__, FAULTS, 10)
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(Path(folder), script)
    rounds.print_table("signal", FAULTS, seconds)


if __name__ == "__main__":
    main()
