import pytest

from tests.client.agent.kit import Cluster


@pytest.fixture
def cluster(cores, tmp_path, request):
    """Starts real agents. If the test also has a `server`, they are given its address."""
    server = request.getfixturevalue("server") if "server" in request.fixturenames else None
    with Cluster(tmp_path, server) as nodes:
        yield nodes
