"""fsspec's own tests of a file system, outside a launch and with memory in front of storage."""

import fsspec
import pytest
from fsspec.tests import abstract

from meshkeeper.checkpoint import MeshkeeperFileSystem
from tests.client.checkpoint.kit import Memories


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(
        scope="class", params=["storage", pytest.param("memory", marks=pytest.mark.slow)]
    )
    @classmethod
    def fs(cls, request):
        if request.param == "storage":
            yield MeshkeeperFileSystem()
        else:
            with Memories() as memories:
                yield memories.start_round("a")[0]

    @pytest.fixture
    def fs_path(self, tmp_path):
        return str(tmp_path)

    @pytest.fixture
    def local_path(self, tmp_path_factory):
        return str(tmp_path_factory.mktemp("local"))


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


def test_fsspec_finds_it_and_its_path_may_be_any_url(tmp_path):
    files, path = fsspec.url_to_fs(f"meshkeeper://{tmp_path}/run")
    assert (type(files), path, files.has_memory) == (MeshkeeperFileSystem, f"{tmp_path}/run", False)
    with fsspec.open(f"meshkeeper://memory://{tmp_path.name}/run/note", "w") as file:
        file.write("text")
    assert fsspec.filesystem("memory").cat(f"/{tmp_path.name}/run/note") == b"text"
    listed = files.ls(f"meshkeeper://memory://{tmp_path.name}/run", detail=False)
    assert listed == [f"memory://{tmp_path.name}/run/note"]
