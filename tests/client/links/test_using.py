"""A link is a real process group, and costs its jobs nothing."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from meshkeeper import (
    GroupMismatchError,
    InvalidMeshError,
    MeshClient,
    MeshkeeperError,
    MissingRanksError,
)
from tests.client.kit import (
    members,
    on_both_backends,
    refusal,
    site,
    subgroups,
    tensor,
    total,
    usage,
)
from tests.client.links.kit import PAIR, as_job, await_state, share, states
from tests.support.waiting import wait_until


def cli(server, *arguments):
    command = [sys.executable, "-m", "meshkeeper", *arguments, "--address", server.address]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@on_both_backends
def test_three_jobs_use_torchs_own_operations_in_the_order_of_the_mapping(server, ranks):
    mapping = {"engine": [1, 0], "trainer": [1], "scorer": None}
    places = {("engine", 1): 0, ("engine", 0): 1, ("trainer", 1): 2, ("scorer", 0): 3}

    def work(job, world):
        def run(me):
            client = as_job(job, world)
            group = client.link("weights", mapping)
            if (job, me.rank) not in places:
                assert group == dist.GroupMember.NON_GROUP_MEMBER
                client.release(group)
                assert members() == [0, 1]
                return None
            place = places[job, me.rank]
            assert type(group) is dist.ProcessGroup
            assert (dist.get_rank(group), dist.get_world_size(group)) == (place, 4)
            share(group, 7, source=2)
            assert total(2**place, group) == 15
            received = tensor([-1])
            transfers = [
                dist.P2POp(dist.isend, tensor([place]), group=group, group_peer=(place + 1) % 4),
                dist.P2POp(dist.irecv, received, group=group, group_peer=(place - 1) % 4),
            ]
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
            assert received.item() == (place - 1) % 4
            if place == 2:
                dist.send(tensor([42]), group=group, group_dst=3)
            elif place == 3:
                dist.recv(received, group=group, group_src=2)
                assert received.item() == 42
            dist.all_reduce(received := tensor([1]), group=group, async_op=True).wait()
            assert received.item() == 4
            assert members() == list(range(me.world_size))
            me.signal(f"used-{place}")
            me.wait_for("no-coordinator")
            assert client.link("weights", dict(mapping)) is group
            assert total(8, group) == 32  # No member releases it before all have asked.
            seen = group.group_name, dist.get_process_group_ranks(group)
            client.release(group)
            assert subgroups() == 0
            return seen

        return run

    # MASTER_ADDR is not the host of the link's rank 0, so a store there would be out of reach.
    elsewhere = {"MESHKEEPER_HOST": "127.0.0.2"}
    launches = [
        ranks.start(work("engine", "user-made"), 2, env=elsewhere),
        ranks.start(work("trainer", "client-made"), 2),
        ranks.start(work("scorer", "eager"), 1),
    ]
    for place in range(4):
        ranks.wait_for(f"used-{place}")
    await_state(server, "live")
    (listed,) = json.loads(cli(server, "get", "links", "-o", "json"))
    assert (listed["members"], listed["size"], listed["instances"]) == (mapping, 4, 1)
    assert list(listed["members"]) == list(mapping)
    assert server.metric("meshkeeper_links", training_job="trainer", state="live") == 1
    assert server.metric("meshkeeper_links_built_total", training_job="scorer") == 1
    assert server.describe("scorer").links[0].tag == (tag := listed["tag"])
    server.kill()
    ranks.signal("no-coordinator")
    assert [launch.results() for launch in launches] == [
        [(tag, [1, 0, 2, 3])] * 2,
        [None, (tag, [2, 3, 1, 4])],
        [(tag, [1, 2, 3, 0])],
    ]


@pytest.mark.parametrize(
    "cycles",
    [
        10,
        pytest.param(100, marks=pytest.mark.long),
        pytest.param(10, marks=pytest.mark.nccl, id="nccl"),
    ],
)
def test_cycles_of_link_and_release_leave_nothing_behind(server, ranks, cycles):
    def work(job):
        def run(me):
            def cycle(value):
                group = client.link("weights", PAIR)
                share(group, value, source=value % 3)
                client.release(group)
                return group.group_name

            client = as_job(job)
            tags = {cycle(0), cycle(1)}
            gc.collect()
            before = usage()
            tags |= {cycle(value) for value in range(cycles)}
            wait_until(lambda: all(usage()[what] <= before[what] for what in before), 30, usage)
            assert subgroups() == 0
            return tags

        return run

    launches = ranks.start(work("trainer"), 1), ranks.start(work("engine"), 2)
    (tags,), others = (launch.results() for launch in launches)
    assert len(tags) == 1 and others == [tags, tags]
    assert server.get("links")[0].instances == cycles + 2


def test_mistakes_get_clear_errors_and_the_link_works_afterwards(server, ranks):
    def work(job):
        def run(me):
            client = as_job(job)
            swapped = dict(reversed(PAIR.items()))
            asked_at = site(2)
            with pytest.raises(GroupMismatchError) as caught:
                client.link("weights", PAIR if job == "trainer" else swapped)
            text = str(caught.value)
            assert "{trainer: 0, engine: all}" in text and "{engine: all, trainer: 0}" in text
            assert text.count(asked_at) == 2
            text = refusal(InvalidMeshError, client.link, "far", {"trainer": [0], "engine": [0, 5]})
            assert "rank 5 of engine" in text and "a world of 1" in text
            text = refusal(InvalidMeshError, client.link, "weights", {"a": None, "b": None})
            assert f"belongs to {job}" in text
            for bad, cause in [
                ({job: None}, "2 to 64 jobs"),
                ([job, "other"], "takes a mapping"),
                ({job: [0, 0], "other": None}, "more than once"),
                ({job: [], "other": None}, "empty"),
                ({job: None, "other": range(5000)}, "the limit is 4096"),
                ({job: None, "no job": None}, "no job name"),
            ]:
                assert cause in refusal(InvalidMeshError, client.link, "weights", bad)
            assert "no link name" in refusal(InvalidMeshError, client.link, "a/b", PAIR)
            never = {job: None, "ghost": None}
            text = refusal(MissingRanksError, client.link, "weights", never, timeout=0.3)
            assert "ghost is not running" in text
            me.wait_for("third-waits")
            group = client.link("weights", PAIR)
            assert "release it first" in refusal(
                GroupMismatchError, client.link, "weights", swapped
            )
            share(group, 3)
            me.signal(f"{job}-done")

        return run

    def third(me):
        client = as_job("third")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.link, "weights", {**PAIR, "third": None})
            me.wait_for("trainer-done")
            me.wait_for("engine-done")
            client.close()
            assert "closed" in refusal(MeshkeeperError, waiting.result)

    launches = [ranks.start(run, 1) for run in (work("trainer"), work("engine"), third)]
    wait_until(lambda: any(len(link.definition.sides) == 3 for link in server.get("links")))
    ranks.signal("third-waits")
    for launch in launches:
        launch.results()


def test_a_wait_for_one_link_holds_up_no_other_link_and_no_group(server, ranks):
    def trainer(me):
        client = as_job("trainer")
        late = {"trainer": [0], "late": None}
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(client.link, "late", late) for _ in range(2)]
            me.wait_for("waiting")
            own = client.new_group([0], lane="other")
            share(link := client.link("weights", PAIR), 1)
            client.release(link)
            client.release(own)
            me.signal("went-on")
            first, second = (wait.result() for wait in waits)
        assert first is second
        with MeshClient() as other:
            assert other.link("late", late) is first
        share(first, 2)
        client.close()
        assert not [t for t in threading.enumerate() if t.name == "meshkeeper-link"]

    def engine(me):
        share(as_job("engine").link("weights", PAIR), 1)

    def late(me):
        me.wait_for("went-on")
        share(as_job("late").link("late", {"trainer": [0], "late": None}), 2)

    launches = [ranks.start(run, 1) for run in (trainer, engine, late)]
    await_state(server, "waiting", "late")
    (wait,) = server.describe("trainer").waits
    assert "link late waits for late" in wait
    ranks.signal("waiting")
    for launch in launches:
        launch.results()
    wait_until(lambda: states(server) == {"weights": "idle", "late": "idle"})
