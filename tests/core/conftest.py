import pytest

from tests.core.story import Story


@pytest.fixture
def story():
    return Story()
