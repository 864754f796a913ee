import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("seeds", [range(2, 6), pytest.param(range(6, 56), marks=pytest.mark.long)])
def test_every_listed_checkpoint_loads_and_none_at_storage_is_lost(seeds):
    command = [sys.executable, "-m", "tests.client.checkpoint.kills", *map(str, seeds)]
    subprocess.run(command, cwd=ROOT, check=True)
