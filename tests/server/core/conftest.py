import pytest

from tests.server.core.story import Story


@pytest.fixture
def story():
    return Story()
