import pytest

from tests.deploy.pods import Namespace


@pytest.fixture
def namespace():
    with Namespace() as one:
        yield one
