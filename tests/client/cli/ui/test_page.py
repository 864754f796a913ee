"""The page in Chromium, against a real coordinator."""

import random
import re

import pytest
from playwright.sync_api import expect

from meshkeeper_proto.model.link import LinkDefinition, LinkSide
from meshkeeper_proto.model.mesh import Dim, Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import links
from tests.client.cli.commands import Cli
from tests.client.cli.ui.jobs import RawJob
from tests.support.browser import Ui
from tests.support.servers import Server

MARKUP = "<img src=x onerror=alert(1)>"
# The middle of all pixels in the colour of a culprit, or null if there are none.
FIND_CULPRIT = """canvas => {
  const colour = getComputedStyle(canvas).getPropertyValue("--bad-cell");
  const rgb = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  const { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const [xs, ys] = [[], []];
  for (let at = 0; at < width * height; at++) {
    if (rgb.every((value, i) => data[4 * at + i] === value) && data[4 * at + 3] === 255) {
      xs.push(at % width);
      ys.push(Math.floor(at / width));
    }
  }
  const middle = (values) => (Math.min(...values) + Math.max(...values) + 1) / 2;
  return xs.length ? { x: middle(xs), y: middle(ys) } : null;
}"""


def click_the_culprit(page):
    grid = page.locator("canvas.whole")
    grid.click(position=grid.evaluate(FIND_CULPRIT))


@pytest.mark.slow
def test_a_hang_is_followed_from_the_list_of_jobs_to_its_culprit(cli, server, later, visit):
    later(RawJob(server, "a-small-job", 2, 2)).join()
    later(RawJob(server, "b-late", 2, 2)).arrive([0, 1, 2])
    job = later(RawJob(server, "job-42", 4, 4)).join().build_groups()
    server.apply(Mesh("an-idle-job", (Dim("dp", 2),)))
    page = visit(later(Ui(cli)).url)
    rows = page.locator("#jobs tbody tr")
    expect(rows).to_contain_text([re.compile(t) for t in ("joining", "healthy", "healthy", "idle")])

    job.hang(6)
    expect(rows.first).to_contain_text(re.compile("job-42.*stalled"))
    page.get_by_role("link", name="job-42").click()
    expect(page.locator("#culprits")).to_contain_text(
        re.compile("Rank 6.*node-0, pid 1006.*data.py:31 in read_shard")
    )
    expect(page.locator("#chain li").last).to_contain_text(re.compile("→ rank 6.*all_reduce"))
    expect(page.locator(".legend li")).to_have_text(["!1 culprit", "⋯15 blocked"])
    expect(page.locator("#groups tbody th")).to_have_text(["tp", "dp"])

    click_the_culprit(page)
    expect(page.locator("#rank")).to_contain_text(re.compile("Rank 6.*culprit.*dp 1, tp 2"))
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    picked = re.compile("Rank 9.*blocked.*dp 2, tp 1.*node-1.*1009.*1, 5, 9, 13.*8.11")
    expect(page.locator("#rank")).to_contain_text(picked)
    page.locator("#rank").get_by_role("link", name="tp").click()
    expect(page.locator("#rank tr[aria-current=true]")).to_contain_text("tp")
    assert page.locator("canvas.whole").evaluate(FIND_CULPRIT) is None, "it should be dimmed"

    shared = visit(page.url, width=360, color_scheme="dark")
    expect(shared.locator("#rank")).to_contain_text(picked)
    assert shared.evaluate("document.documentElement.scrollWidth") <= 360

    job.resume()
    expect(page).to_have_title("job-42 · healthy · Meshkeeper")
    expect(page.locator("#timeline h3")).to_contain_text(["resumed", "stalled", "started"])
    expect(page.locator("#culprits")).to_have_count(0)


@pytest.mark.slow
def test_text_stays_text_and_an_update_keeps_the_reader_s_place(cli, server, later, visit):
    dims = MARKUP, "__proto__"
    job = later(RawJob(server, "job-42", 4, 2, host=MARKUP, dims=dims, lane=MARKUP))
    server.apply(Mesh("job-42/some", (Dim("", 2), Dim("", 2)), Ranks.of([7, 5, 0, 2])))
    job.join().build_groups().hang(5, [f"{MARKUP}.py:{n} in {MARKUP}" for n in range(30)])
    ui = later(Ui(cli))
    page = visit(f"{ui.url}#job=job-42&rank=5")
    for card in ("mesh", "rank", "culprits", "chain", "groups"):
        expect(page.locator(f"#{card}")).to_contain_text(MARKUP)
    page.get_by_role("link", name="job-42/some").click()
    expect(page.locator("#rank")).to_contain_text("dim0 0, dim1 1")

    page.locator("#culprits summary").click()
    page.locator("#culprits .stack li").last.select_text()
    page.evaluate("scrollTo(0, 200)")
    place = """[getSelection().toString(), document.activeElement.localName,
        document.querySelector("#culprits details").open, scrollY]"""
    before = page.evaluate(place)
    assert before[0] and before[2] and before[3] > 0
    server.apply(Mesh("job-42/new", (Dim("dp", 8),)))
    expect(page.locator(".tabs")).to_contain_text("job-42/new")
    assert page.evaluate(place) == before

    job.resume()
    expect(page).to_have_title("job-42 · healthy · Meshkeeper")
    job.crash(3, f"ValueError: {MARKUP}", [f"train.py:7 in {MARKUP}"])
    job.leave()
    expect(page.locator("#headline")).to_contain_text(re.compile("an exception.*Rank 3.*<img"))
    expect(page.locator("#timeline .stack").first).to_contain_text(MARKUP)
    expect(page).to_have_title("job-42 · failed · Meshkeeper")
    page.get_by_role("link", name="All ranks").click()
    click_the_culprit(page)
    expect(page.locator("#rank")).to_contain_text(re.compile("Rank 3.*failed first"))
    assert page.locator("main img").count() == 0

    page.goto(f"{ui.url}#job=job-42&rank=8&mesh=absent&group=absent")
    expect(page.locator("#rank")).to_contain_text("no such rank")
    page.goto(f"{ui.url}#job={MARKUP}")
    expect(page.locator("#problem")).to_contain_text(f"There is no such job.'{MARKUP}'")


@pytest.mark.slow
def test_an_elastic_job_shows_its_spares_and_that_it_has_shrunk(cli, server, later, visit):
    job = later(RawJob(server, "job-42", 4, 2)).join()
    job.add_spare("idle-node")
    page = visit(f"{later(Ui(cli)).url}#job=job-42&rank=0")
    expect(page.locator("#spares td")).to_have_text(["idle-node", "7"])
    expect(page.locator("#rank dd")).to_have_text(["dp 0, tp 0", "node-0", "1000", "connected"])
    job.go_on_without([6, 7])
    expect(page.locator(".title")).to_contain_text(re.compile("6 / 6.*Shrunk from8.*Spares1"))
    expect(page.locator("#mesh")).to_contain_text(re.compile("dp 3 . tp 2.*6 running"))
    expect(page.locator("#timeline h3")).to_contain_text(["resized", "evicted", "started"])
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs")).to_contain_text("6 / 6, shrunk from 8, 1 spare")


@pytest.mark.slow
def test_it_says_what_keeps_it_from_updating(tmp_path, later, visit):
    (tmp_path / "tokens").write_text("for-operators operator\nfor-one-job jobs=job-42\n")
    (token := tmp_path / "token").write_text("for-operators")
    server = later(Server(tmp_path / "server", "--token-file", tmp_path / "tokens"))
    cli = Cli(MESHKEEPER_ADDRESS=server.address, MESHKEEPER_TOKEN_FILE=str(token))
    for name in ("job-42", "private"):
        cli.apply(f"name: {name}\ndims: [{{name: dp, size: 2}}]")
    ui = later(Ui(cli, "--host-name", "page.test"))
    page = visit(ui.url)
    problem, names = page.locator("#problem"), page.locator("#jobs tbody th")
    expect(problem).to_contain_text("needs its key")
    page.goto(f"{ui.url}#key={ui.key}")
    expect(names).to_have_text(["job-42", "private"])
    assert ui.key not in page.url
    page.keyboard.press("/")
    page.keyboard.type("PRI")
    expect(names).to_have_text(["private"])
    page.keyboard.press("Escape")

    server.kill()
    expect(problem).to_contain_text(re.compile("coordinator is away.*how things stood"))
    expect(names).to_have_text(["job-42", "private"])
    token.write_text("for-one-job")
    server.start()
    expect(names).to_have_text(["job-42"])
    expect(problem).to_be_empty()
    token.write_text("revoked")
    expect(problem).to_contain_text("refused the token")
    expect(names).to_have_count(0)
    ui.stop()
    expect(problem).to_contain_text("server doesn't answer")


@pytest.mark.long
def test_one_rank_among_131072_can_be_seen_and_picked(cli, server, later, visit):
    job = later(RawJob(server, "huge", 16384, 8)).join()
    job.hang(99_999, ranks=range(99_992, 99_999))
    page = visit(f"{later(Ui(cli)).url}#job=huge")
    legend = page.locator(".legend li")
    expect(legend).to_have_text(["!1 culprit", "⋯7 blocked", "131,064 running"])
    click_the_culprit(page)
    expect(page.locator("#rank")).to_contain_text(re.compile("99999.*dp 12499, tp 7.*node-12499"))
    page.get_by_label("Go to rank").fill("131071")
    expect(page.locator("#rank")).to_contain_text(re.compile("running.*dp 16383, tp 7.*132071"))

    with page.expect_response("**/api/jobs/huge") as update:
        pass
    assert len(update.value.body()) < 10_000
    assert page.locator("*").count() < 500


@pytest.mark.slow
def test_every_rank_of_any_mesh_has_one_cell_inside_the_width(alone, later, visit):
    check = """async ([shapes, widths]) => {
      const { bestLayout } = await import("./static/layout.js");
      return shapes.flatMap((shape) => widths.flatMap((width) => {
        const layout = bestLayout(shape.map((size) => ({ size })), width, 420);
        for (let place = 0; place < layout.size; place++) {
          const [line, column] = layout.cellOf(place);
          const [x, y] = [layout.x(column) + layout.cellWidth, layout.y(line) + layout.cell];
          const isRight = layout.placeAtPoint(x - 0.5, y - 0.5) === place;
          if (!isRight || x > width || y > layout.height) return [[shape, width, place]];
        }
        return [];
      }));
    }"""
    generator = random.Random(1)
    sizes = [1, 2, 3, 7, 8, 24]
    shapes = [generator.choices(sizes, k=generator.randint(1, 4)) for _ in range(100)]
    shapes += [[524_288], [2, 65_536], [65_536, 2], [131_072, 1], [2] * 16, [3, 1001]]
    assert visit(later(Ui(alone)).url).evaluate(check, [shapes, [200, 613, 1100]]) == []


@pytest.mark.slow
def test_a_link_shows_with_its_members_and_what_it_waits_for(cli, server, later, visit):
    job = later(RawJob(server, "job-42", 2, 2)).join()
    sides = LinkSide("job-42", Ranks.of([0])), LinkSide("engine", None)
    asking = links.LinkState(LinkDefinition("weights", sides, "gloo"), 1, links.LinkPhase.ASKING)
    job.send([0], lambda _: {"link": links.write_state(asking)})
    page = visit(later(Ui(cli)).url)
    page.get_by_role("link", name="job-42").click()
    row = re.compile("weights.*job-42: 0, engine: all.*waiting")
    expect(page.locator("#links tbody tr")).to_contain_text(row)
    expect(page.locator("#requests")).to_contain_text("engine is not running")
    expect(page.locator("#links")).to_contain_text("engine is not running")
