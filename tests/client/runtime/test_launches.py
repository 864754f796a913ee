"""Two launches of one job name never exchange ranks."""

import json
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist

from meshkeeper import DuplicateRankError, MissingRanksError
from meshkeeper._arguments import settings
from meshkeeper_proto.release import RELEASE
from tests.client.kit import HOST, join, members, script_environment, waiting
from tests.client.launchers import Agent, total
from tests.support.ranks import free_port
from tests.support.waiting import wait_until


@pytest.mark.parametrize("known_by", ["agent", "default group", "slurm"])
def test_a_second_launch_waits_for_the_first_and_each_sums_its_own(server, ranks, known_by):
    def start_up(me):
        if known_by == "default group":
            dist.init_process_group("gloo")

    def sums(client, value):
        found = total(value), total(value, client.new_group(lane="other"))
        client.close()
        return found

    def first(me):
        start_up(me)
        if me.rank == 1:
            me.wait_for("crossed")
        client = join()
        me.signal("running")
        me.wait_for("refused")
        return sums(client, 1)

    def second(me):
        start_up(me)
        if me.rank == 0:
            me.wait_for("running")
            with pytest.raises(DuplicateRankError, match=f"another launch.* on {HOST}") as caught:
                join(timeout=0.5)
            assert caught.value.ranks == (0,)
            me.signal("refused")
        return sums(join(), 100)

    agents = [Agent(), Agent()]
    envs = {
        "agent": [agent.env for agent in agents],
        "default group": [{}, {}],
        "slurm": [{"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step} for step in (0, 1)],
    }[known_by]
    launches = ranks.start(first, 2, env=envs[0]), ranks.start(second, 2, env=envs[1])
    wait_until(lambda: sorted(waiting(server)) == [0, 1], what="one rank of each launch")
    ranks.signal("crossed")
    assert [each.results() for each in launches] == [[(2, 2)] * 2, [(200, 200)] * 2]


SWEEP = """
import json, os, pathlib, sys, time
import torch, torch.distributed as dist
from meshkeeper import MeshClient

value, late, rank = int(sys.argv[1]), sys.argv[2], os.environ["RANK"]
while rank == late and not os.path.exists("crossed"):
    time.sleep(0.01)
with MeshClient(job="job", device="cpu", timeout=120):
    summed = torch.tensor([value])
    dist.all_reduce(summed)
    pathlib.Path(f"sum-{value}-{rank}").write_text(json.dumps(summed.item()))
"""


@pytest.mark.slow
def test_each_kind_of_torchrun_keeps_its_ranks(server, cores, tmp_path):
    """Were two of them to have no id, or the same, a rank 0 and a rank 1 would pair up."""
    (tmp_path / "sweep.py").write_text(SWEEP)
    local = ["--local-addr", "127.0.0.1"]
    kinds = {
        1: ["--standalone", *local],
        10: ["--master-addr", "127.0.0.1", "--master-port", str(free_port())],
        100: ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", *local],
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    env = script_environment(MESHKEEPER_ADDRESS=server.address)
    with ExitStack() as stack:
        started = []
        for value, flags in kinds.items():
            command = [*torchrun, *flags, "sweep.py", str(value), "0" if value == 10 else "1"]
            started.append(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env)))
            stack.callback(started[-1].terminate)
        wait_until(lambda: sorted(waiting(server)) == [0, 0, 1], 120, "one rank of each launch")
        (tmp_path / "crossed").touch()
        assert [process.wait(120) for process in started] == [0, 0, 0]
    sums = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("sum-*")}
    assert sums == {f"sum-{value}-{rank}": 2 * value for value in kinds for rank in (0, 1)}


def test_the_ranks_of_one_node_come_from_one_torchrun(server, ranks):
    def work(me):
        join()
        return members()

    def intruder(me):
        with pytest.raises(DuplicateRankError, match="two torchruns") as caught:
            join(timeout=0.5)
        return caught.value.ranks

    node_0, node_1, other_node_0 = Agent(), Agent(), Agent()
    started = [
        ranks.start(work, only=[0], env=node_0.node_env(0)),
        ranks.start(work, only=[2, 3], env=node_1.node_env(1)),
    ]
    wait_until(lambda: len(waiting(server)) == 3)
    assert ranks.start(intruder, only=[1], env=other_node_0.node_env(0)).results() == [(0, 1)]
    started.append(ranks.start(work, only=[1], env=node_0.node_env(0)))
    assert [found for each in started for found in each.results()] == [[0, 1, 2, 3]] * 4


def test_a_join_of_mixed_releases_names_both(server, ranks):
    releases = ("9.9.9", "0.2.0")

    def work(me):
        if me.rank == 0:
            join()
            return members()
        me.wait_for("waiting")
        for release in releases:
            with (
                mock.patch.object(settings, "RELEASE", release),
                pytest.raises(MissingRanksError) as caught,
            ):
                join(timeout=0.5)
            assert RELEASE in str(caught.value) and release in str(caught.value)
            assert caught.value.ranks == (0,)
        join()
        return members()

    started = ranks.start(work, 2)
    wait_until(lambda: waiting(server) == [0])
    ranks.signal("waiting")
    assert started.results() == [[0, 1]] * 2
