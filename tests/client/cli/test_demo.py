import contextlib
import os
import re
import signal

import psutil
import pytest

from tests.client.cli.commands import running
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_the_demo_measures_both_sides_on_loopback_and_leaves_nothing(alone, scratch, cores):
    alone.environment |= {"MESHKEEPER_JOB": "mine", "MESHKEEPER_TLS_CA": "absent"}
    seen, hosts = set(), set()

    def watch():
        for child in psutil.Process(process.pid).children(recursive=True):
            seen.add(child)
            with contextlib.suppress(psutil.Error):
                sockets = getattr(child, "net_connections", None) or child.connections
                hosts.update(c.laddr.ip.removeprefix("::ffff:") for c in sockets() if c.laddr)
        return process.poll() is not None

    with alone.start("demo", cwd=scratch) as process:
        wait_until(watch, 280)
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert hosts == {"127.0.0.1"}
    assert running(seen) == []
    assert os.listdir(scratch) == []

    rows = {what: cells for what, *cells in (re.split("  +", row) for row in output.splitlines())}
    assert rows["groups built"] == ["12", "2"]
    assert rows["names that survived the restart"] == ["0 of 12", "12 of 12"]
    assert rows["a saved DTensor then loads with"][1] == "right values"
    first, last = (list(map(float, rows[f"loss at step {step}"])) for step in (1, 10))
    assert last[0] == last[1] < first[0] == first[1]
    for what in ("threads", "descriptors"):
        before = map(int, rows[f"{what} before the first mesh"])
        after = map(int, rows[f"{what} after the last mesh"])
        stock, ours = (b - a for a, b in zip(before, after, strict=True))
        assert 0 < ours < stock


@pytest.mark.slow
def test_a_hang_is_named_and_ends_when_the_user_says_so(alone, scratch, cores):
    with alone.start("demo", "--hang", "--pause", cwd=scratch) as process:
        before = ""
        while "meshkeeper ui" not in before and (line := process.stdout.readline()):
            before += line
        assert "meshkeeper ui --address" in before, process.communicate()[1]
        children = psutil.Process(process.pid).children(recursive=True)
        diagnosis = alone.json("--address", before.split()[-1], "diagnose", "demo")
        after, errors = process.communicate("\n")
    assert (process.returncode, errors) == (0, "")
    assert (diagnosis["verdict"], diagnosis["blocked"]) == ("stalled", [0, 1, 2, 3, 4, 6, 7])
    assert re.search(r"wait for rank 5 .*train\.py:\d+ in read_shard", before, re.DOTALL)
    assert re.search("started.*stalled.*resumed.*finished", after, re.DOTALL)
    assert running(children) == []
    assert os.listdir(scratch) == []


@pytest.mark.long
def test_both_launchers_outlive_a_kill_and_a_hang_with_the_same_weights(alone, scratch, cores):
    alone.environment |= {"MESHKEEPER_JOB": "mine", "MESHKEEPER_TLS_CA": "absent"}
    with alone.start("demo", "--failures", cwd=scratch) as process:
        try:
            output, errors = process.communicate()
        except BaseException:  # After the test's timeout, show how far the demo has come.
            process.send_signal(signal.SIGINT)
            print(process.communicate())
            raise
    print(output)
    assert (process.returncode, errors) == (0, "")
    assert os.listdir(scratch) == []
    assert re.search(r"because rank 1 on \S+ was killed by SIGKILL", output)
    assert re.search(r"because .*rank 1.* train\.py:\d+ in load_batch", output)

    rows = {what: cells for what, *cells in (re.split("  +", row) for row in output.splitlines())}
    stock, ours = rows["final weights' hash"]
    assert stock == ours
    assert rows["restarts"][1] == "2"
    for fault, least in (("kill", 0), ("hang", 5)):
        stock, ours = (float(cell.split()[0]) for cell in rows[f"from the {fault} to a step"])
        assert min(stock, ours) > least


def test_ctrl_c_ends_the_demo_and_leaves_nothing(alone, scratch):
    with alone.start("demo") as process:
        assert any("importing torch" in line for line in process.stdout)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == ""
    assert (process.returncode, len(children)) == (130, 2)
    assert running(children) == []
    assert os.listdir(scratch) == []


def test_a_torch_that_fails_is_shown(alone, scratch, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('this torch is broken')")
    alone.environment["PYTHONPATH"] = str(tmp_path)
    status, _, errors = alone.run("demo")
    assert status == 1
    assert "the demo's ranks failed:\n  this torch is broken" in errors
    assert os.listdir(scratch) == []
