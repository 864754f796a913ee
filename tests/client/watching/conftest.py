import pytest

from tests.client.watching.jobs import QUICK
from tests.client.watching.scripts import Script
from tests.support.servers import Server


@pytest.fixture
def server(request, tmp_path):
    """A module's `SERVER_FLAGS` replace the usual ones."""
    with Server(tmp_path / "server", *getattr(request.module, "SERVER_FLAGS", QUICK)) as running:
        yield running


@pytest.fixture
def script(cores, server, tmp_path):
    script = Script(tmp_path, server.address)
    yield script
    script.kill()
    print(script.output())
