"""How long a mistake takes to become an error, on real ranks with default settings.

All ranks but the last are already waiting for a group. The time runs from the last rank's mistake
until every rank that is left has its error. For the baseline it makes none, and all get the group.
"""

import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import meshkeeper
from benchmarks import rounds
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
    script = rounds.script(__doc__, MISTAKES, 5)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        Ranks(Path(folder) / "ranks", {"MESHKEEPER_ADDRESS": server.address}) as ranks,
    ):
        seconds = [measure(server, ranks, mistake, f"job-{i}") for i, mistake in enumerate(script)]
    rounds.print_table("mistake", MISTAKES, seconds)


if __name__ == "__main__":
    main()
