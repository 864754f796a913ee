"""A job's bar over time and the list of hosts, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.client.cli.ui.jobs import RawJob
from tests.support.browser import Ui
from tests.support.history import fill_store, simulate
from tests.support.servers import Server

BAD = "gpu-00000.cluster.example"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def server(tmp_path):
    fill_store(tmp_path / "server", simulate("job-42", 0.1, 6, hosts=1))
    with Server(tmp_path / "server", "--stall-after", "1s") as running:
        yield running


@pytest.mark.slow
def test_lost_time_leads_from_a_jobs_bar_to_its_host(cli, server, later, visit, tmp_path):
    job = later(RawJob(server, "job-42", 4, 4, host=MARKUP + "{}")).join()
    page = visit(later(Ui(cli)).url + "#job=job-42")
    job.hang(6)
    expect(page.locator("#goodput rect[data-cause=stalled]")).to_be_attached()
    expect(page.locator("#goodput .causes li")).to_contain_text(["useful", "stalled", "restarting"])
    page.screenshot(path=tmp_path / "job.png", full_page=True)
    widths = page.locator("#goodput rect").evaluate_all(
        "parts => parts.map((part) => part.width.baseVal.valueInSpecifiedUnits)"
    )
    assert sum(widths) == pytest.approx(100, abs=0.01)

    page.locator("#goodput").get_by_role("link", name=BAD).first.click()
    rows = page.locator("#hosts tbody tr")
    expect(rows).to_have_text([re.compile(f"{BAD}.*suspect.*death in job-42")])
    cli.ok("cordon", MARKUP + "1")
    page.keyboard.press("Escape")
    expect(rows).to_contain_text([BAD, f"{MARKUP}1✕cordoned", f"{MARKUP}0✓ok"])
    page.screenshot(path=tmp_path / "hosts.png")
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs tbody tr")).to_have_count(1)
