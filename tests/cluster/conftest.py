from contextlib import ExitStack

import pytest

from tests.cluster.kit import Site


@pytest.fixture
def make_site(cores, tmp_path):
    """Takes the arguments of `Network`."""
    with ExitStack() as stack:
        yield lambda **arguments: Site(tmp_path, stack, **arguments)
