import fsspec
import pytest

from tests.client.agent.kit import Cluster
from tests.client.checkpoint.kit import Memories, StorageGate


@pytest.fixture
def memories():
    with Memories() as launch:
        yield launch


@pytest.fixture
def gate(monkeypatch):
    yield (gate := StorageGate(monkeypatch))
    gate.open()


@pytest.fixture
def disk():
    return fsspec.filesystem("file")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def cluster(cores, tmp_path, server):
    with Cluster(tmp_path, server) as nodes:
        yield nodes
