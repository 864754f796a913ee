from contextlib import ExitStack

import pytest

from tests.support.browser import chromium
from tests.support.servers import Server


@pytest.fixture
def later():
    """Enters a context until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def visit(cores):
    """Opens a link in a fresh profile. No page may raise, break its policy, or go elsewhere."""
    faults = []

    def visit(link, width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 700}, **options)
        page.set_default_timeout(60_000)
        origin = link.partition("#")[0]
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda r: r.url.startswith(origin) or faults.append(r.url))
        page.on("console", lambda m: "Policy" not in m.text or faults.append(m.text))
        page.goto(link)
        return page

    with chromium() as browser:
        yield visit
    assert faults == []


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server", "--stall-after", "1s") as running:
        yield running
