import pytest

from tests.client.watching.jobs import QUICK
from tests.client.watching.scripts import Script
from tests.support.servers import Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server", *QUICK) as running:
        yield running


@pytest.fixture
def impatient_server(tmp_path):
    """It also soon finds a job quiet, and a rank late to start or to exit."""
    flags = ("--quiet-after", "3s", "--start-exit-after", "2s")
    with Server(tmp_path / "server", *QUICK, *flags) as running:
        yield running


@pytest.fixture
def script(cores, impatient_server, tmp_path):
    script = Script(tmp_path, impatient_server.address)
    yield script
    script.kill()
    print(script.output())
