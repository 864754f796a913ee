import pytest

from tests.server.core.nodes.cluster import Cluster


@pytest.fixture
def cluster():
    return Cluster()
