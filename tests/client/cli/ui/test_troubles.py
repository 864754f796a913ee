"""Each kind of trouble as the page tells it, in Chromium."""

import re
import signal
import sys

import pytest
from playwright.sync_api import expect

from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.v1 import nodes_pb2
from tests.client import kit
from tests.client.cli.commands import Cli
from tests.client.cli.ui.jobs import RawJob
from tests.client.cli.ui.test_page import click_the_culprit
from tests.support.browser import Ui
from tests.support.nodes import RawNode
from tests.support.servers import Server

pytestmark = pytest.mark.slow


def test_a_hang_that_runs_into_its_timeout_keeps_its_culprit(cli, server, ranks, later, visit):
    def read_shard(me):
        me.wait_for("never")

    def on_rank(me):
        kit.join(group_timeout=4)
        kit.total(1)
        if me.rank == 1:
            read_shard(me)
        try:
            kit.total(1)
        except RuntimeError:
            sys.excepthook(*sys.exc_info())  # A forked rank doesn't call it, as a script would.
            raise

    page = visit(f"{later(Ui(cli)).url}#job=job")
    launch = ranks.start(on_rank, 2)
    launch.processes[0].join(30)
    expect(page.locator("#timeline h3")).to_contain_text(["stalled"])
    expect(page.locator("#culprits")).to_contain_text(re.compile("Rank 1.*read_shard"))
    launch.send(1, signal.SIGTERM)  # As a launcher does once a rank has ended.
    expect(page).to_have_title("job · failed · Meshkeeper")
    expect(page.locator("#headline")).to_contain_text(re.compile("ended while stalled.*rank 1"))
    click_the_culprit(page)
    expect(page.locator("#rank")).to_contain_text(re.compile("Rank 1.*culprit"))
    expect(page.locator("#timeline")).not_to_contain_text("resumed")


def test_the_list_names_each_culprit_and_for_how_long(cli, server, later, visit):
    later(RawJob(server, "job-42", 2, 2)).join().hang(3, seconds_ago=200)
    page = visit(later(Ui(cli)).url)
    cells = page.locator("#jobs tbody td")
    expect(cells.nth(0)).to_contain_text(re.compile("stalled.*for 3 min"))
    expect(cells.nth(1)).to_contain_text(re.compile("rank 3.*node-0, data.py:31 in read_shard"))
    expect(cells.last).to_have_text("3 min ago")
    cells.nth(1).get_by_role("link").click()
    expect(page.locator("#rank")).to_contain_text(re.compile("Rank 3.*culprit"))


def test_a_quiet_job_that_is_only_watched_has_its_own_mesh_and_stack(tmp_path, later, visit):
    server = later(Server(tmp_path / "server", "--quiet-after", "2s"))
    job = later(RawJob(server, "job-42", 2, 3, is_applied=False)).join()
    job.show_mesh(Mesh("job-42", (Dim("replicate", 2), Dim("shard", 3)))).fall_quiet()
    page = visit(f"{later(Ui(Cli(MESHKEEPER_ADDRESS=server.address))).url}#job=job-42&rank=4")
    expect(page).to_have_title("job-42 · quiet · Meshkeeper")
    expect(page.locator("#mesh")).to_contain_text(re.compile("replicate 2 . shard 3.*6 quiet"))
    expect(page.locator("#rank")).to_contain_text("replicate 1, shard 1")
    expect(page.locator("#stacks")).to_contain_text(re.compile("ranks 0.5.*data.py:31"))
    expect(page.locator("#culprits")).to_have_count(0)


def test_an_exception_keeps_its_lines_and_the_next_run_does_not_get_the_old_mesh(
    cli, server, later, visit
):
    job = later(RawJob(server, "job-42", 2, 2, is_applied=False)).join().define_mesh()
    page = visit(f"{later(Ui(cli)).url}#job=job-42&rank=3")
    expect(page.locator("#rank")).to_contain_text("dp 1, tp 1")
    lines = ["ValueError: bad shard", "  expected 8 rows", "  found 7"]
    job.crash(3, "\n".join(lines), ["train.py:7 in main"])
    job.leave()
    expect(page).to_have_title("job-42 · failed · Meshkeeper")
    expect(page.locator("#notes pre")).to_contain_text(lines[-1])
    assert page.locator("#notes pre").inner_text().splitlines() == lines
    entry = page.locator("#timeline p", has_text=lines[-1]).last
    assert entry.inner_text().splitlines()[1:] == lines[1:]
    assert "\\n" not in page.locator("main").inner_text()

    later(RawJob(server, "job-42", 2, 2, is_applied=False)).join()
    expect(page).to_have_title("job-42 · healthy · Meshkeeper")
    expect(page.locator("#mesh h2")).to_have_text("Ranks")
    expect(page.locator("#rank")).not_to_contain_text("tp 1")


def test_a_launch_shows_its_nodes_and_what_it_waits_for(cli, server, later, visit):
    a, b = (later(RawNode(server, host=host, nodes=2)) for host in ("a", "<img src=x>"))
    a.start(), b.start()
    spare = later(RawNode(server, host="c", nodes=2))
    spare.hear(nodes_pb2.DUTY_WAIT)
    page = visit(later(Ui(cli)).url)
    expect(page.locator("#jobs")).to_contain_text("0 / 4, 2 nodes and 1 spare")
    b.leave()
    expect(page.locator("#jobs tbody")).to_contain_text("restarting")
    page.get_by_role("link", name="job-42").click()
    expect(page.locator("#headline")).to_contain_text("waits for the workers on a to end")
    rows = [re.compile(row) for row in ("<img src=x>02.*left", "c.2.*spare", "a12.*running")]
    expect(page.locator("#nodes tbody tr")).to_have_text(rows)
    a.stop()
    a.start(2), spare.start(2)
    spare.leave("was drained")
    a.stop()
    expect(page).to_have_title("job-42 · waiting · Meshkeeper")
    expect(page.locator("#headline")).to_contain_text("it has 1 and needs 2")
    expect(page.locator(".title")).to_contain_text(re.compile("Nodes1.*Restarts1"))
    expect(page.locator(".legend li")).to_have_text([re.compile("4 not running")])
    expect(page.locator("#timeline h3")).to_contain_text(["waiting", "restarted", "seated"])
