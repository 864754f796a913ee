"""How long a mistake takes to become an error, on real ranks with default settings.

All ranks but the last are already waiting for a group. The time runs from the last rank's mistake
until every rank that is left has its error. For the baseline it makes none, and all get the group.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import meshkeeper
from tests.support.ranks import Ranks
from tests.support.servers import Server
from tests.support.waiting import wait_until

WORLD_SIZE = 4
LAST = WORLD_SIZE - 1


def ask(client, job, shape=(WORLD_SIZE,)):
    client.get_mesh(job, shape, lane="a")


# What the last rank does instead, and what that must raise.
MISTAKES = {
    "none": (ask, None),
    "another order": (lambda client, job: client.new_group(lane="b"), "GroupMismatchError"),
    "another shape": (partial(ask, shape=(2, 2)), "MeshConflictError"),
    "killed": (lambda *_: os.kill(os.getpid(), signal.SIGKILL), "RankLostError"),
    # Its connection stays open and silent, like that of a host which has lost power.
    "frozen": (lambda *_: os.kill(os.getpid(), signal.SIGSTOP), "RankLostError"),
}


def work(mistake, job, me):
    client, raised = meshkeeper.MeshClient(job=job, device="cpu"), None
    try:
        if me.rank == LAST:
            me.wait_for(job)
            (me.folder / job).write_text(repr(time.monotonic()))
        (MISTAKES[mistake][0] if me.rank == LAST else ask)(client, job)
    except meshkeeper.MeshkeeperError as error:
        raised = type(error).__name__
    ended = time.monotonic()
    me.sync(range(LAST))
    return ended, raised


def measure(server, ranks, mistake, job):
    launch = ranks.start(partial(work, mistake, job), WORLD_SIZE)
    wait_until(lambda: sum(worker.state == "waiting" for worker in server.get("workers")) == LAST)
    ranks.signal(job)
    dead = [LAST] if mistake in ("killed", "frozen") else []
    if dead:
        wait_until(lambda: not launch.processes[0].is_alive())
        launch.kill(LAST)
    ends, raised = zip(*filter(None, launch.results(dead)), strict=True)
    if set(raised) != {MISTAKES[mistake][1]}:
        raise SystemExit(f"with the mistake {mistake!r}, the ranks raised {raised}")
    return max(ends) - float((ranks.folder / job).read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of each kind (%(default)s)")
    script = [*MISTAKES] * parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        Ranks(Path(folder) / "ranks", {"MESHKEEPER_ADDRESS": server.address}) as ranks,
    ):
        seconds = [measure(server, ranks, mistake, f"job-{i}") for i, mistake in enumerate(script)]
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    print(f"{'mistake':14} {'fastest':>8} {'median':>8} {'slowest':>8} {'median/none':>12}")
    baseline = statistics.median(seconds[:: len(MISTAKES)])
    for index, mistake in enumerate(MISTAKES):
        times = seconds[index :: len(MISTAKES)]
        median = statistics.median(times)
        print(
            f"{mistake:14} {min(times):7.3f}s {median:7.3f}s {max(times):7.3f}s "
            f"{median / baseline:11.1f}x"
        )


if __name__ == "__main__":
    main()
