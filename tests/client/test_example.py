import re
import subprocess
import sys

import pytest

from tests.client.kit import script_environment, torchrun
from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_the_example_trains_under_torchrun_beside_a_private_coordinator(cores):
    local = [sys.executable, "-m", "meshkeeper", "local", "-f", "mesh.yaml", "--"]
    done = subprocess.run(
        [*local, *torchrun(2), "train.py"],
        cwd=EXAMPLES,
        env=script_environment(CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "a mesh of 1 x 2 ranks" in done.stdout
    assert "FSDP2" not in done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 2
