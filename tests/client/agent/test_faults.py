"""An unchanged script under `meshkeeper launch` outlives its workers and its nodes."""

import signal

import pytest

from tests.client.agent.kit import TORCHRUN, are_gone

pytestmark = pytest.mark.slow

SCRIPTS = [
    "train.py",
    *(
        pytest.param(f"with_{name}.py", marks=pytest.mark.long)
        for name in ("trainer", "lightning", "fsdp")
    ),
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_node_needs_nothing_else_and_outlives_each_fault_of_a_worker(cluster, script):
    cluster.script = script
    node = cluster.start("a", "--nproc-per-node", 2, "--hang-timeout", 6, "--max-restarts", 5)
    cluster.starts(2)
    cluster.trains_on()
    standbys = node.standbys(2)
    cluster.plant(1, "kill")
    assert {start["pid"] for start in cluster.starts(4)[2:]} == set(standbys)
    node.says("job restarts its workers, because rank 1 on a was killed by SIGKILL")
    for count, (rank, fault) in enumerate([(0, "hang"), (1, "freeze"), (0, "hold the GIL")], 3):
        cluster.trains_on()
        if fault == "freeze":
            cluster.plant(0, "kill", when="fault-at-start")
        cluster.plant(rank, fault)
        starts = cluster.starts(2 * count)
    processes = node.processes()
    cluster.finish()
    assert node.status() == 0
    assert [start["TORCHELASTIC_RESTART_COUNT"] for start in starts] == list("0011224455")
    assert "job restarts its workers, because it has been stalled" in node.output
    assert "in misbehave" in node.output
    assert cluster.has_the_weights_of_an_unbroken_run(2)
    assert are_gone(processes)


@pytest.mark.parametrize("script", SCRIPTS)
def test_spares_take_over_after_each_fault_of_a_node(cluster, server, script):
    cluster.script = script
    for name in "ab":
        cluster.start(name, "--nnodes", 2)

    def holder_of(rank, starts):
        cluster.trains_on()
        return cluster.node_of(next(s for s in reversed(starts) if s["RANK"] == str(rank)))

    first = holder_of(0, cluster.starts(2))
    spares = [cluster.start(name, "--nnodes", 2) for name in "cd"]
    standbys = [spare.standbys(1)[0] for spare in spares if script != "with_lightning.py"]
    first.kill()
    starts = cluster.starts(4)
    assert not standbys or {start["pid"] for start in starts} & set(standbys)

    second = holder_of(1, starts)
    processes = second.processes()
    server.kill()
    second.signal(signal.SIGKILL)
    assert are_gone(processes)
    server.start()

    third = holder_of(0, cluster.starts(6))
    cluster.start("e", "--nnodes", 2)
    assert cluster.meshkeeper("drain", "job", third.name).returncode == 0
    assert third.status() == 0

    holder_of(0, cluster.starts(8))
    left = [node for node in cluster.nodes if node.is_running]
    cluster.finish()
    assert [node.status() for node in left] == [0, 0]
    assert [entry.text for entry in cluster.timeline() if entry.kind == "restarted"] == [
        f"restarts its workers, because the node {first.name} was lost",
        f"restarts its workers, because the node {second.name} was lost",
        f"restarts its workers, because the node {third.name} was drained",
    ]
    assert cluster.has_the_weights_of_an_unbroken_run(2)


def test_under_plain_torchrun_a_spare_takes_the_rank_of_the_first_node(cluster, server):
    launcher = (*TORCHRUN, "--rdzv-id", "job", "--max-restarts", 3, "--nnodes", 2)
    nodes = {cluster.start(name, launcher=launcher) for name in "ab"}
    first = cluster.node_of(min(cluster.starts(2), key=lambda start: start["RANK"]))
    (second,), spare = nodes - {first}, cluster.start("c", launcher=launcher)
    spare.says("keeps c as a spare")
    first.kill()
    starts = cluster.starts(4)
    cluster.finish()
    assert (second.status(), spare.status()) == (0, 0)
    assert {(cluster.node_of(s), s["RANK"]) for s in starts[2:]} == {(spare, "0"), (second, "1")}
    assert cluster.has_the_weights_of_an_unbroken_run(2)
    assert cluster.timeline()[-1].kind == "finished"


def test_the_same_exception_twice_ends_the_job_with_that_as_its_last_words(cluster, server):
    cluster.plant(1, "always raise")
    node = cluster.start("a", "--nproc-per-node", 2, "--share")
    assert node.status() == 1
    assert len(cluster.starts(4)) == 4
    last_words = node.output.splitlines()[-1]
    assert "the same exception came from the same line twice" in last_words
    assert last_words.endswith("in misbehave: ValueError: a bad batch")


def test_under_attempts_only_the_worker_at_fault_is_replaced(cluster, server):
    cluster.script = "with_attempts.py"
    flags = ("--nnodes", 2, "--hang-timeout", 6, "--max-restarts", 5)
    for name in "ab":
        cluster.start(name, *flags)
    other, survivor = sorted(cluster.starts(2), key=lambda start: start["RANK"])
    for count, fault in enumerate(("kill", "hang"), 2):
        cluster.trains_on()
        processes = cluster.node_of(other).processes()
        cluster.plant(0, fault)
        culprit, other = other, min(cluster.starts(2 * count)[-2:], key=lambda s: s["RANK"])
        assert are_gone([process for process in processes if process.pid == culprit["pid"]])
    spare = cluster.start("c", *flags)
    spare.says("keeps c as a spare")
    cluster.trains_on()
    cluster.node_of(other).kill()
    starts = cluster.starts(8)
    cluster.trains_on()
    cluster.finish()
    assert (cluster.node_of(survivor).status(), spare.status()) == (0, 0)
    assert [start["pid"] for start in starts if start["RANK"] == "1"] == [survivor["pid"]] * 4
    assert "restarts its workers" not in cluster.node_of(survivor).output
    assert cluster.has_the_weights_of_an_unbroken_run(2)
