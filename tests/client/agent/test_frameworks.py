"""A framework resumes in a standby, and a wait that ends by itself is no reason to restart."""

import pytest

pytestmark = pytest.mark.long


@pytest.mark.parametrize("framework", ["trainer", "lightning", "fsdp"])
def test_a_warm_restart_ends_with_the_weights_of_an_unbroken_run(cluster, framework):
    cluster.script = f"with_{framework}.py"
    node = cluster.start("a", "--nproc-per-node", 2)
    cluster.starts(2)
    cluster.trains_on()
    cluster.plant(0, "pause")
    node.says("with --hang-timeout S, it would restart")
    (cluster.folder / "fault-0").unlink()
    cluster.trains_on()
    standbys = node.standbys(2)
    cluster.plant(1, "kill")
    starts = cluster.starts(4)[2:]
    cluster.trains_on()
    cluster.finish()
    assert node.status() == 0
    assert {start["pid"] for start in starts} == set(standbys)
    assert all(start["step"] > 0 for start in starts)
    assert node.output.count("restarts its workers") == 1
    assert cluster.has_the_weights_of_an_unbroken_run(2)
