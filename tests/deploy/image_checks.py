"""The Dockerfile's own steps, run in a folder instead of a container."""

import json
import os
import shutil
import subprocess

import pytest

from tests.deploy.pods import fetch, loopback_address, translate
from tests.support.programs import ROOT


def instructions():
    lines = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


@pytest.mark.timeout(900)
def test_the_image_serves_and_answers_without_torch(tmp_path, namespace):
    venv, source, ip = tmp_path / "venv", tmp_path / "source", loopback_address()
    names = {"/opt/meshkeeper": venv, "/var/lib/meshkeeper": tmp_path, "0.0.0.0": ip}
    steps = instructions()
    first, last = (i for i, (keyword, _) in enumerate(steps) if keyword == "FROM")
    allowed = (ROOT / ".dockerignore").read_text().splitlines()
    source.mkdir()
    for keyword, text in steps[first:last]:
        if keyword == "RUN":
            subprocess.run(["sh", "-c", translate(text, names)], cwd=source, check=True)
        elif keyword == "COPY":
            for name in text.split()[:-1]:
                assert f"!{name}" in allowed
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                    ROOT / name, source / name
                )
    shutil.rmtree(source)
    assert not list(venv.glob("lib/*/site-packages/torch*"))

    final = dict(steps[last:])
    assert int(final["USER"].partition(":")[0]) != 0
    command = json.loads(final["ENTRYPOINT"]) + json.loads(translate(final["CMD"], names))
    server = namespace.run("image", command, {"PATH": f"{venv}/bin{os.pathsep}{os.defpath}"})
    server.await_(lambda: fetch(f"http://{ip}:7471/readyz"))
    (tmp_path / "mesh.yaml").write_text("{name: a, dims: [{name: dp, size: 2}], ranks: [1, 0]}")
    for arguments in (("apply", "-f", tmp_path / "mesh.yaml"), ("describe", "a"), ("get", "jobs")):
        result = server.exec("meshkeeper", *arguments, MESHKEEPER_ADDRESS=f"{ip}:7470")
        assert result.returncode == 0, result.stderr
