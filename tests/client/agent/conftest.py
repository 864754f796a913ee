import pytest

from tests.client.agent.kit import Cluster


@pytest.fixture
def cluster(cores, tmp_path, request):
    """Starts real agents. If the test also has a `server`, they are given its address."""
    with Cluster(tmp_path, _server_of(request)) as nodes:
        yield nodes


@pytest.fixture
def idle_cluster(tmp_path, request):
    """The same, with workers that form no process group."""
    with Cluster(tmp_path, _server_of(request), script="idle.py") as nodes:
        yield nodes


def _server_of(request):
    return request.getfixturevalue("server") if "server" in request.fixturenames else None
