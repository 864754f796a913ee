"""The TrainJob example against Kubeflow Trainer's definitions, in the folder $OPERATORS."""

import os
from pathlib import Path

from tests.deploy.chart import example

DEFINITIONS = ("trainer.kubeflow.org_trainingruntimes", "trainer.kubeflow.org_trainjobs")


def definition(name):
    """A checkout's Helm chart has a copy, which may be a template."""
    folder = Path(os.environ["OPERATORS"]).expanduser()
    found = [p for p in folder.rglob(f"{name}.yaml") if "charts" not in p.relative_to(folder).parts]
    assert len(found) == 1, f"{folder} must hold one {name}.yaml, and has {found}"
    return found[0]


def test_the_example_is_accepted_and_a_misspelling_is_not(cluster):
    for path in map(definition, DEFINITIONS):
        cluster.kubectl("create", "-f", path)
    cluster.await_definitions()
    for manifest in example("trainjob.yaml"):
        cluster.create(manifest, "--validate=strict", "--dry-run=server")
        manifest["spec"]["replicaz"] = 1
        refused = cluster.create(manifest, "--validate=strict", "--dry-run=server", check=False)
        assert 'unknown field "spec.replicaz"' in refused.stderr
