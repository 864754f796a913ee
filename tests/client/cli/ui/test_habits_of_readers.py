"""What people do on any page, in Chromium: select, go back, type numbers and open old links."""

import pytest
from playwright.sync_api import expect

from meshkeeper_proto.model.mesh import Dim, Mesh
from tests.client.cli.ui.jobs import RawJob
from tests.support.browser import Ui
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_an_old_key_locks_out_no_tab(cli, server, later, visit):
    server.apply(Mesh("job-42", (Dim("dp", 2),)))
    ui = later(Ui(cli, "--host-name", "page.test"))
    page = visit(f"{ui.url}#key={ui.key}")
    expect(page.locator("#jobs")).to_contain_text("job-42")
    with page.expect_popup() as popup:
        page.evaluate("open('#key=of-an-earlier-start')")
    expect(popup.value.locator("#jobs")).to_contain_text("job-42")
    page.reload()
    expect(page.locator("#jobs")).to_contain_text("job-42")


def test_a_tile_picks_by_health_alone_and_back_finds_the_list_as_it_was(cli, server, later, visit):
    server.apply(*(Mesh(f"retry-joining-{n:02}", (Dim("dp", 2),)) for n in range(60)))
    later(RawJob(server, "late", 2, 2)).arrive([0])
    page = visit(later(Ui(cli)).url)
    names = page.locator("#jobs tbody th")
    tile = page.locator(".tiles a", has_text="joining")
    tile.click()
    expect(names).to_have_text(["late"])
    tile.click()

    link = page.get_by_role("link", name="retry-joining-50")
    link.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    assert position > 1000
    link.click()
    expect(page.locator("h1")).to_have_text("retry-joining-50")
    page.go_back()
    expect(names).to_have_count(61)
    assert page.evaluate("scrollY") == position


def test_a_rank_is_read_as_the_page_prints_it_and_a_spare_is_current(cli, server, later, visit):
    job = later(RawJob(server, "job-42", 350, 8)).join()
    job.add_spare("first-node")
    page = visit(f"{later(Ui(cli)).url}#job=job-42")
    for typed in ("-1", "2,800", "2.741", "27,41", "five"):
        page.get_by_label("Go to rank").fill(typed)
        expect(page.locator("#rank h2")).to_have_text(f"Rank {typed}")
        expect(page.locator("#rank")).to_contain_text("no such rank. Its ranks go from 0 to 2,799.")
    page.get_by_label("Go to rank").fill("2,741")
    expect(page.locator("#rank")).to_contain_text("dp 342, tp 5")

    expect(page.locator("#spares")).to_contain_text("first-node")
    job.add_spare("second-node", number=1)
    job.leave([job.size], died=True)
    # The count of spares is the same, and that must not keep the old list for its minute.
    expect(page.locator("#spares td")).to_have_text(["second-node", "7"], timeout=30_000)


def test_a_selection_outlasts_a_change_of_its_text(cli, server, later, visit):
    later(RawJob(server, "job-42", 2, 2)).join().hang(1)
    page = visit(f"{later(Ui(cli)).url}#job=job-42")
    headline = page.locator("#headline")
    expect(headline).to_contain_text("stalled")
    headline.select_text()
    before = headline.text_content()
    wait_until(lambda: headline.text_content() != before)
    selected, shown = page.evaluate("[getSelection().toString(), headline.textContent]")
    assert selected == shown
